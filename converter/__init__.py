"""Everything that turns a source model into a file. Running a model never imports it."""
