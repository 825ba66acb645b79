"""Optimizers, as in `torch.optim`."""

from pocketgraph.converter.eager.optim import lr_scheduler
from pocketgraph.converter.eager.optim.base import Optimizer
from pocketgraph.converter.eager.optim.rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
