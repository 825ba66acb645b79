"""Lets `pocketgraph.nn` and the modules in it be imported by name, as PyTorch's are."""

import sys

from pocketgraph.converter.eager import nn
from pocketgraph.converter.eager.nn import *  # noqa: F403

sys.modules |= {__name__: nn, **{f"{__name__}.{name}": getattr(nn, name) for name in ("functional", "init", "utils")}}
