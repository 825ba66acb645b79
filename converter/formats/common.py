"""What all importers share: the one error for unsupported ops, and the shapes that the user asked for."""

from collections import Counter
from collections.abc import Iterable, Mapping

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, printable, quoted
from pocketgraph.schema.model import InputShapes


class Unsupported:
    """Collects the ops that an importer cannot take, so that the user learns of all of them at once."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, op: str, source: str) -> None:
        """Note one use of `op`, which may name a variant, as in `Resize with antialias`, by the layer `source`."""
        self._counts[op] += 1
        self._examples.setdefault(op, source)

    def check(self) -> None:
        """Raise the error, if any op was noted."""
        if self._counts:
            listing = ", ".join(
                f"{printable(op)} ({count}x, {'first ' * (count > 1)}at {quoted(self._examples[op])})"
                for op, count in self._counts.most_common()
            )
            raise Error(f"unsupported ops: {listing}; replace them in the source model, or cut it before them")


def check_input_names(shapes: InputShapes, names: Iterable[str]) -> None:
    """Refuse a shape that is asked for an input that the model does not have."""
    known = list(dict.fromkeys(names))
    for name in shapes:
        if name not in known:
            choices = ", ".join(map(quoted, known)) or "none"
            raise Error(f"--input-shape names {quoted(name)}, but the model's inputs are: {choices}")


def input_shapes(declared: Mapping[str, Shape | None], asked: InputShapes) -> dict[str, Shape]:
    """The shape of each input: the one asked for, or else the source's, which is None if its rank is unknown.

    A free size of the source that an asked shape replaces is replaced in the other inputs too, so that
    `ids=1,16` also fixes a mask that shares both symbols with `ids`.
    """
    check_input_names(asked, declared)
    sizes: dict[str, dims.Dim] = {}
    for name, shape in asked.items():
        if (source := declared[name]) is None:
            continue
        if len(source) != len(shape):
            raise Error(f"--input-shape gives {quoted(name)} the shape {shape}, but it needs the rank of {source}")
        for old, new in zip(source, shape, strict=True):
            if (free := dims.as_symbol(old)) is not None:
                sizes.setdefault(free.name, new)
    for free in dims.symbols(size for shape in asked.values() for size in shape):
        sizes.setdefault(free.name, dims.symbol(free.name, free.low, free.high))

    def choose(name: str, source: Shape | None) -> Shape:
        if name in asked:
            return tuple(asked[name])
        if source is None:
            raise Error(f"the model does not give the shape of input {quoted(name)}; give it with --input-shape")
        return tuple(dims.substitute(size, sizes) for size in source)

    return {name: choose(name, source) for name, source in declared.items()}
