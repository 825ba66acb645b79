"""The manual is held to the product. `python` blocks are run; a fragment that cannot stand alone is fenced as `py`."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from pocketgraph.tools import arguments
from tests.support import need

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::pocketgraph.schema.errors.Notice")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: str(page.relative_to(ROOT))
)
def test_python_examples_run(cli, page):
    """In order and in one namespace, in the folder of the `cli` fixture."""
    shutil.copy("small.pocket", "model.pocket")
    code = "\n".join(blocks(page, "python"))
    for module in {"torch", "onnx", "sklearn", "safetensors"}.intersection(re.findall(r"\w+", code)):
        need(module)
    Path("example.py").write_text(code, encoding="utf-8")
    runpy.run_path("example.py", run_name="__main__")


@each_page
def test_commands_have_the_flags_that_are_shown(page):
    for line in "".join(blocks(page, "sh|console")).replace("\\\n", " ").splitlines():
        if found := re.match(r"(?:\$ )?(?:pocketgraph |(?=convert ))([^|>&;]*)", line):
            arguments.parser().parse_args(shlex.split(found[1], comments=True))


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_flag_is_in_the_reference():
    reference = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    flags = re.findall(r'"(--[a-z-]+)"', Path(arguments.__file__).read_text(encoding="utf-8"))
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", reference)] == []


def test_the_table_of_ops_is_current():
    for module in "torch", "onnx", "tflite", "coremltools":
        need(module)
    script = runpy.run_path(str(ROOT / "docs/ops.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run python docs/ops.py"
