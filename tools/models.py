"""Finding the model that a command line names."""

from collections.abc import Sequence

from pocketgraph.converter.sources import SUFFIXES, Location, locate
from pocketgraph.schema.errors import quoted
from pocketgraph.tools import terminal


def find_model(name: str, suffixes: Sequence[str] = SUFFIXES) -> Location:
    location = locate(name, suffixes)
    if location.suffix not in name.lower():
        terminal.say("note", f"reading {quoted(location.path)}")
    return location
