"""Lets `pocketgraph.optim` be imported by name, as PyTorch's is."""

import sys

from pocketgraph.converter.eager import optim
from pocketgraph.converter.eager.optim import *  # noqa: F403

sys.modules |= {__name__: optim, f"{__name__}.lr_scheduler": optim.lr_scheduler}
