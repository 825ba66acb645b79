"""Lets `pocketgraph.utils` be imported by name, as PyTorch's is."""

import sys

from pocketgraph.converter.eager import utils
from pocketgraph.converter.eager.utils import *  # noqa: F403

sys.modules |= {__name__: utils, f"{__name__}.data": utils.data}
