"""The ways in which an app's build finds the library, each as the manual shows it."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests import small_models
from tests.library.builds import ROOT, output_of
from tests.small_models import floats
from tests.support import need_program

README, MANUAL = (ROOT / "README.md").read_text(), (ROOT / "docs/apps.md").read_text()


def block(page, language, word):
    """The one block of code that holds the word."""
    (found,) = (code for code in re.findall(rf"^```{language}\n(.*?)^```", page, re.S | re.M) if word in code)
    return found


@pytest.fixture
def app(tmp_path, saved):
    """A folder with the README's app.c, and a model of its shapes whose first score is 2.5 for a black picture."""
    b = Builder()
    colours = b.reduce("mean", b.input("image", (1, 3, 224, 224)), (2, 3), keep_dims=False)
    scores = b(
        ops.Linear(), colours, b.constant(floats(0, 1000, 3)), b.constant(np.arange(2.5, 1002, dtype=np.float32))
    )
    saved(Model.of(b.graph(scores)))
    (tmp_path / "app.c").write_text(block(README, "c", "pg_model_open"))
    return tmp_path


@pytest.fixture
def shell(installed, tmp_path):
    """Runs a line where the installed copy is found, as it would be under /usr/local."""
    need_program("pkg-config")
    paths = {"PKG_CONFIG_PATH": f"{installed}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{installed}/lib"}
    return lambda line: output_of("sh", "-c", line, cwd=tmp_path, env=os.environ | paths)


def test_the_readmes_app_builds_and_runs(app, shell):
    commands = block(README, "sh", "pkg-config").splitlines()
    assert len(commands) + len((app / "app.c").read_text().splitlines()) < 20
    assert shell(commands[-1]) == "class 0 scores 2.5\n"
    assert shell("pkg-config --modversion pocketgraph").strip() == pg.__version__


def test_the_manuals_picture_example_runs(shell, saved, tmp_path):
    model = small_models.classifier()
    saved(model)
    main = """
        #include <stdio.h>
        int main(void) {
            static uint8_t rgba[20][32][4];
            pg_model *model;
            pg_session *session;
            pg_error error;
            if (pg_model_open("model.pocket", NULL, &model, NULL)) return 1;
            if (pg_session_open(model, NULL, &session, NULL)) return 1;
            const pg_picture picture = {&rgba[0][0][0], 30, 20, 4, sizeof rgba[0]};
            return puts(classify(model, session, &picture, &error)) < 0;
        }
    """
    (tmp_path / "app.c").write_text(block(MANUAL, "c", "classify") + main)
    scores = pg.Interpreter(model, ["reference"]).run(np.full((1, 3, 8, 8), -2, np.float32))["scores"]
    found = shell("cc -Wall -Wextra -Werror app.c $(pkg-config --cflags --libs pocketgraph) -o app && ./app")
    assert found == model.labels[scores.argmax()] + "\n"


@pytest.mark.parametrize("target", ["pocketgraph::pocketgraph", "pocketgraph::static"])
def test_cmake_finds_an_installed_copy(app, installed, target):
    lines = block(MANUAL, "cmake", "find_package").replace("pocketgraph::pocketgraph", target)
    (app / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.21)\nproject(app C)\n{lines}")
    output_of("cmake", "-S", app, "-B", app / "build", f"-DCMAKE_PREFIX_PATH={installed}")
    output_of("cmake", "--build", app / "build")
    assert output_of(app / "build/app", cwd=app) == "class 0 scores 2.5\n"
    (app / "model.pocket").unlink()
    failed = subprocess.run([app / "build/app"], cwd=app, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "model.pocket" in failed.stderr


def test_as_a_part_of_an_android_project_it_links_for_large_pages(tmp_path):
    """There is no NDK here, so this only configures, with the variable that the NDK's toolchain file sets."""
    (tmp_path / "pocketgraph").symlink_to(ROOT)
    lines = block(MANUAL, "cmake", "add_subdirectory")
    (tmp_path / "CMakeLists.txt").write_text(lines)
    settings = "-DANDROID=1", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-GUnix Makefiles"
    output_of(need_program("cmake"), "-S", tmp_path, "-B", tmp_path / "build", *settings)
    links = {path.parent.stem: path.read_text() for path in (tmp_path / "build").rglob("link.txt")}
    assert set(links) == {"pocketgraph", "pocketgraph_static", "pocketgraph_jni"}
    assert "max-page-size=16384" in links["pocketgraph"]
    assert "max-page-size=16384" in links["pocketgraph_jni"]
    commands = json.loads((tmp_path / "build/compile_commands.json").read_text())
    assert [" -O2 " in each["command"] for each in commands if each["file"].endswith("neon.c")] == [True]


def test_the_module_map_imports(installed, tmp_path):
    """Swift reads C headers through Clang's modules."""
    (tmp_path / "app.m").write_text("@import pocketgraph;\nconst char *version(void) { return pg_version(); }\n")
    flags = "-fmodules", f"-fmodules-cache-path={tmp_path}", "-fsyntax-only", "-Werror", "-I", installed / "include"
    assert output_of(need_program("clang-19"), *flags, tmp_path / "app.m") == ""
