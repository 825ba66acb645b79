"""The tensors that persist between the calls of one interpreter."""

from collections.abc import Sequence

from pocketgraph.runtime.executable import Executable
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import Array


class States:
    """A call writes new states beside the old ones, which it replaces only if it succeeds."""

    def __init__(self, model: Model) -> None:
        names = tuple(dict.fromkeys([*model.entry().writes, *model.states]))
        self._initial = [model.states[name] for name in names]
        self._places = {name: i for i, name in enumerate(names)}
        self._renews_all = {entry for entry in model.entries if entry.reads == entry.writes == names}
        self._spare: dict[Entry, Sequence[Array]] = {}
        """The arrays that an entry's last call replaced. Its next call writes into them."""
        self.reset()

    def reset(self) -> None:
        self._arrays = [value.elements.copy() for value in self._initial]

    def run(self, executable: Executable, entry: Entry, inputs: list[Array], arena: Array) -> list[Array]:
        """Gives the entry's own outputs."""
        old, spare, count = self._arrays, self._spare.pop(entry, ()), len(entry.output_names)
        if entry in self._renews_all:  # The usual case, and much quicker than the general one.
            outputs = executable.run(inputs + old, arena, None, spare)
            self._arrays, self._spare[entry] = outputs[count:], old
        else:
            outputs = executable.run(inputs + [old[self._places[name]] for name in entry.reads], arena, None, spare)
            new, written = old.copy(), [self._places[name] for name in entry.writes]
            for place, array in zip(written, outputs[count:], strict=True):
                new[place] = array
            self._arrays, self._spare[entry] = new, [old[place] for place in written]
        return outputs[:count]
