"""From running code to a graph, for conversion and for `pg.jit`."""
