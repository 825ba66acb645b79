"""The partitioner: decides which processor runs each node, says why, and stores that in the model as an overlay."""

from pocketgraph.converter.partition.placement import place

__all__ = ["place"]
