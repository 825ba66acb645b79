"""Readers of other formats. Each gives a `Model` or one error that lists all that it cannot take."""
