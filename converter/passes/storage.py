"""Other names for those of `schema.storage`."""

from pocketgraph.schema.storage import reshaped, sliced, transposed

__all__ = ["reshaped", "sliced", "transposed"]
