/* Calls of any model's entries on seeded inputs, for the programs here and for the fuzzer. */
#ifndef CALLS_H
#define CALLS_H

#include <pocketgraph.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition)                                                                                              \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition), abort()))

/* Tensors of more bytes than this are not made, and the call gives PG_STATUS_OVER_LIMIT. */
#define MOST_TENSOR_BYTES (4 << 20)

typedef struct inputs {
    int64_t free_size; /* What each free size takes, or the nearest within its bounds. */
    uint32_t seed;
    bool extreme; /* Whether some elements are NaN, infinite, or the ends of their type's range. */
} inputs;

/* Prepares and runs, with each tensor in memory of exactly its size. On success it mixes the outputs into `digest`. */
pg_status call_entry(const pg_model *, pg_session *, size_t entry, inputs, uint64_t *digest, pg_error *);

/* Likewise for a seeded picture, and the first input of the first entry. */
pg_status call_preprocess(const pg_model *, int32_t width, int32_t height, uint64_t *digest, pg_error *);

static inline uint32_t next_random(uint32_t *state) {
    *state = *state * 747796405u + 2891336453u;
    const uint32_t word = (*state >> ((*state >> 28) + 4) ^ *state) * 277803737u;
    return word >> 22 ^ word;
}

#endif
