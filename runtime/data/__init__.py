"""What goes into a model and comes out: samples from pictures and arrays, classes, and measures of agreement."""
