/* What a call touches, worked out from its parameters alone, so that it can be checked before it ever runs. */
#ifndef PG_EXTENTS_H
#define PG_EXTENTS_H

#include "layout.h"

typedef struct {
    int64_t tasks, space;              /* The space is one task's, in bytes. */
    int64_t operands[PG_MAX_OPERANDS]; /* Bytes from each pointer. */
    unsigned written;                  /* A bit for each operand. */
    int multiplies;                    /* Whether it is a matrix product, which runs with subnormal numbers as zero. */
} pg_extents;

size_t pg_params_bytes(int kernel);

/* Gives 0 if the parameters make no sense. */
int pg_find_extents(int kernel, const void *params, pg_tiling, pg_extents *);

#endif
