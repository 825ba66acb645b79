"""The release. It stands here so that every folder may import it."""

__version__ = "0.2.0"
