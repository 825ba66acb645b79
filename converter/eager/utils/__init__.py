"""As `torch.utils`."""

from pocketgraph.converter.eager.utils import data

__all__ = ["data"]
