"""`inspect --html`: one page that needs nothing else. Python gathers the facts, and the page's script draws them."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files as package_files
from string import Template
from typing import Any

from pocketgraph.schema import files
from pocketgraph.schema.model import Model
from pocketgraph.tools.report.facts import gather


def save(model: Model, described: Mapping[str, Any], path: files.PathLike) -> None:
    """Text from the model reaches the page only as JSON, and the policy lets no script run but ours."""

    def asset(name: str) -> str:
        return (package_files(__name__) / name).read_text(encoding="utf-8")

    script = "".join(map(asset, ("elements.js", "charts.js", "layers.js", "page.js")))
    page = Template(asset("page.html")).substitute(
        style=asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        facts=json.dumps(gather(model, described), separators=(",", ":")).replace("<", "\\u003c"),
    )
    files.write_bytes(path, page.encode())
