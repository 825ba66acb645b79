/* NumPy's .npy files. */
#ifndef NPY_H
#define NPY_H

#include <pocketgraph.h>
#include <stdio.h>

/* Takes format versions 1 to 3, in either order of axes and of bytes. The caller frees the tensor's data. */
pg_tensor read_npy(const char *path);

/* The stream's error flag tells whether it worked. */
void write_npy(FILE *file, const pg_tensor *tensor);

#endif
