/* The command line of pocketgraph-run. */
#ifndef ARGUMENTS_H
#define ARGUMENTS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct arguments {
    const char *model;
    char **inputs;
    size_t input_count;
    const char *folder;
    const char *entry; /* NULL for the model's default. */
    int threads;
    int repeat;
    int seed; /* -1 for none. */
    bool prefer_memory;
} arguments;

/* It ends the program on a mistake, and after --help. */
arguments parse_arguments(int count, char **words);

#endif
