"""Lets `pocketgraph.autograd` be imported by name, as PyTorch's is."""

import sys

from pocketgraph.converter.eager.autodiff import autograd
from pocketgraph.converter.eager.autodiff.autograd import *  # noqa: F403

sys.modules[__name__] = autograd
