"""`inspect --html`, in a real browser."""

from dataclasses import replace
from pathlib import Path

import pytest

from pocketgraph.schema import ops, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests import small_models
from tests.support import need, need_program

PAINTED = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(70, 12, canvas.width - 80, canvas.height - 40).data;
    return new Set(new Uint32Array(pixels.buffer)).size > 1;
}"""


@pytest.fixture(scope="module")
def browser():
    path = need_program("chromium")
    with need("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def report(cli, browser):
    """Opens a model's page. Afterwards, it must have raised no error, shown no dialog and asked for no other file."""
    page, events = browser.new_context(offline=True).new_page(), []
    for event in "pageerror", "console", "dialog":
        page.on(event, lambda happened: events.append(happened))
    page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request))

    def opened(model):
        if isinstance(model, Model):
            writer.save(model, "model.pocket")
        cli("inspect model.pocket --html report.html")
        page.goto(Path("report.html").resolve().as_uri())
        return page

    yield opened
    page.close()
    assert not events


def test_a_placed_model_shows_its_reasons_maps_and_timeline(cli, report):
    nodes = cli("convert model --quantize int8 --calibration samples.npy --device microcontroller --json").json["nodes"]
    page = report(None)
    for row, node in zip(page.locator("#rows .row").all(), nodes, strict=True):
        row.click()
        assert f"Why on {node['delegate']}\n{node['reason']}" in page.inner_text("#details")
    colours = page.eval_on_selector_all("circle", "dots => dots.map(dot => getComputedStyle(dot).fill)")
    assert len(set(colours)) == len({*zip(colours, (node["delegate"] for node in nodes), strict=True)}) == 2
    assert [canvas.evaluate(PAINTED) for canvas in page.locator("canvas").all()] == [True] * 4
    assert all(title in page.inner_text("#columns") for title in ("Weights", "MACs", "Est. time", "Noise"))


def test_it_follows_the_system_s_theme_until_told_otherwise(report):
    page, seen = report(small_models.classifier()), []
    for change in lambda: None, lambda: page.emulate_media(color_scheme="dark"), lambda: page.click("#theme"):
        change()
        seen.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert seen[0] == seen[2] == "rgb(255, 255, 255)" != seen[1]


def test_a_thousand_nodes_can_be_filtered_sorted_and_walked(report):
    b = Builder()
    x = skip = b.input("x", (1, 8))
    for i in range(500):
        with b.named(f"block{i}.dense"):
            x = b(
                ops.Linear(),
                x,
                b.constant(small_models.floats(i, 8, 8)),
                *[b.constant(small_models.floats(0, 8))] * (i == 321),
            )
        with b.named(f"block{i}.add"):
            x, skip = b(ops.ADD, x, skip), x
    page = report(Model.of(b.graph(x)))
    assert page.locator("circle").count() == 1000
    page.click("#columns >> text=Weights")
    assert page.locator("#rows .row").first.inner_text().startswith("block321.dense")
    page.fill("#filter", "BLOCK499")
    page.locator("#rows .row").first.click()
    page.keyboard.press("ArrowDown")
    assert (page.locator("#rows .row").count(), page.inner_text("#details h3")) == (2, "block499.add")


@pytest.mark.parametrize("make", [small_models.collatz, small_models.counter, small_models.embedder])
def test_control_flow_state_and_free_sizes_are_shown(report, make):
    assert report(make()).locator("#rows .row").count() == len(list(make().graph.walk()))


def test_text_from_a_model_stays_text(report):
    name, model = '<script>alert(1)</script><!--<img src=x onerror=alert(2)>*/ " $script', small_models.classifier()
    graph = replace(model.graph, nodes=tuple(replace(node, name=name) for node in model.graph.nodes))
    entry = replace(model.entry(), graph=graph, input_names=(name,))
    metadata = {"sqnr_db": name, "checked_on": name, "noise_by_layer": name}
    page = report(replace(model, entries=(entry,), metadata=metadata))
    assert all(name in page.inner_text(part) for part in ("#details h3", "#signature", "#figures", "#rows"))
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
