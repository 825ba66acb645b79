from argparse import Namespace
from collections import Counter
from typing import Any

from pocketgraph.converter import arithmetic, naming, passes
from pocketgraph.converter.sources import open_source
from pocketgraph.schema.errors import quoted
from pocketgraph.schema.files import check_destination
from pocketgraph.tools import npu, terminal
from pocketgraph.tools.describe import (
    arithmetic_fields,
    describe,
    npu_fields,
    placement_fields,
    stored_accuracy,
    stored_noise,
)
from pocketgraph.tools.models import find_model

_NOISIEST_LAYERS = 3


def run(arguments: Namespace) -> int:
    location = find_model(arguments.model)
    model = open_source(location).model
    if location.suffix != ".pocket":
        model = naming.with_unique_names(passes.optimize(model))
    stored = location.repository.weight_files() if location.repository else [location.path]
    size = sum(path.stat().st_size for path in stored)
    described = {"model": str(location.path), "size_bytes": size, **describe(model)}
    described["accuracy"] = stored_accuracy(model)
    described["arithmetic_sqnr_db"] = model.metadata.get(arithmetic.FIGURE)
    described["noise_by_layer"] = stored_noise(model)
    texts = {}
    if arguments.graph:
        texts["graph"] = "\n".join(
            f"entry {quoted(entry.name)}\n{entry.graph.text(source_names=True)}" for entry in model.entries
        )
    if arguments.npu_listing:
        texts["npu_listing"] = npu.listing(model)
    if arguments.html:
        from pocketgraph.tools import report

        check_destination(arguments.html, location.path)
        report.save(model, described, arguments.html)
        terminal.say("note", f"wrote {quoted(arguments.html)}")

    if arguments.json:
        terminal.print_json(described | texts)
    elif texts:
        for text in "\n".join(texts.values()).split("\n"):
            terminal.line(text)
    else:
        _print(described)
    return 0


def _print(described: dict[str, Any]) -> None:
    terminal.line(f"{described['model']} ({terminal.size(described['size_bytes'])})")
    rows = []
    for entry in described["entries"]:
        rows += [("entry", entry["name"])] * (len(described["entries"]) > 1)
        rows += [(kind, _tensor(tensor)) for kind in ("input", "output") for tensor in entry[f"{kind}s"]]
        rows += [("size", f"{name}: {low} to {high}") for name, (low, high) in entry["symbols"].items()]
    rows += [("state", _tensor(tensor)) for tensor in described["states"]]
    if steps := described["preprocessing"]:
        resize = f"shorter side to {steps['resize']}, " if steps["resize"] else ""
        rows.append(("pictures", f"{resize}centre crop, mean {steps['mean']}, std {steps['std']}"))
    rows += [("labels", str(described["labels"]))] * bool(described["labels"])
    if (accuracy := described["accuracy"])["sqnr_db"]:
        caveat = f" ({accuracy['caveat']})" if accuracy["caveat"] else ""
        rows.append(("signal to noise", f"{accuracy['sqnr_db']} dB on {accuracy['checked_on']}{caveat}"))
    rows += arithmetic_fields(described)
    if figure := described["arithmetic_sqnr_db"]:
        rows.append(("", f"  {figure} dB in fp16 arithmetic, emulated on the same inputs"))
    if noisiest := Counter(described["noise_by_layer"]).most_common(_NOISIEST_LAYERS):
        rows.append(("most noise from", ", ".join(f"{quoted(name)} {share:.0%}" for name, share in noisiest)))
    at = ", ".join(f"{name} = {size}" for name, size in described["sizes"].items())
    rows += [
        ("weights", terminal.size(described["weight_bytes"])),
        ("arena", terminal.size(described["arena_bytes"]) + f" at {at}" * bool(at)),
        ("work", f"{described['macs']:,} multiply-accumulates"),
    ]
    terminal.fields([*rows, *placement_fields(described), *npu_fields(described)])
    terminal.line()
    terminal.table(
        ["node", "op", "output", ">weights", ">MMAC", "delegate", "reason"],
        (
            [
                terminal.elided(node["name"]),
                node["op"],
                _type(node),
                terminal.size(node["weight_bytes"]) if node["weight_bytes"] else "",
                f"{node['macs'] / 1e6:.2f}" if node["macs"] else "",
                node["delegate"],
                node["reason"],
            ]
            for node in described["nodes"]
        ),
    )


def _type(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"


def _tensor(tensor: dict[str, Any]) -> str:
    scaling = f", scale {tensor['scale']:.6g}, zero point {tensor['zero_point']}" if "scale" in tensor else ""
    return f"{tensor['name']}: {_type(tensor)}{scaling}"
