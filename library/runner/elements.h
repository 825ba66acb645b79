/* The types of elements, and casts between them. A cast that could change the meaning is refused, as in Python. */
#ifndef ELEMENTS_H
#define ELEMENTS_H

#include <pocketgraph.h>

typedef struct element_type {
    pg_type type;
    const char *name;
    char kind; /* NumPy's letter: f for floats, i for signed and u for unsigned integers, and b for booleans. */
    size_t bytes;
} element_type;

const element_type *describe_type(pg_type type);

/* NULL if there is none. */
const element_type *find_type(char kind, size_t bytes);

/* Gives `tensor`, which was read from `path`, the input's type. Floats of any width serve, as do integers that fit. */
void cast_to_input(pg_tensor *tensor, const pg_tensor_info *input, const char *path);

#endif
