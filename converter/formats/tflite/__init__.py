"""TFLite: `reader` takes a file in, `writer` writes one, and `runner` runs one on LiteRT."""
