"""Optimizers, as in `torch.optim`."""

from pocketgraph.converter.eager.optim import lr_scheduler
from pocketgraph.converter.eager.optim.base import Optimizer
from pocketgraph.converter.eager.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
