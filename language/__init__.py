"""Text and speech on top of the interpreter. Generating text needs only numpy and the C library."""
