/* The folder of outputs. */
#ifndef OUTPUTS_H
#define OUTPUTS_H

#include <pocketgraph.h>

#include "arguments.h"

/* Writes 0.npy, 1.npy and so on, making the folder if need be. No file is replaced until all have been written. */
void save_outputs(const arguments *command, const pg_tensor *outputs, size_t count);

#endif
