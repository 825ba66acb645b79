"""The release. It stands here so that every folder may import it."""

__version__ = "0.3.0"
