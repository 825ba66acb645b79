"""The graph language that every other part reads or writes, and its file format."""
