/* Memory that is freed all at once. */
#ifndef PG_MEMORY_H
#define PG_MEMORY_H

#include "failure.h"

/* Aligned to a cache line, and not cleared. NULL if memory is short. `free` takes it back. */
void *pg_allocate_lines(int64_t bytes);

/* Many small objects with one lifetime. All zeros is an empty region. */
typedef struct {
    struct pg_chunk *chunks;
    char *next;
    size_t left;
} pg_region;

/* Cleared, and aligned for any type. */
void *pg_allocate(pg_guard *, pg_region *, int64_t count, size_t size);
#define PG_NEW(guard, region, count, type) ((type *)pg_allocate(guard, region, count, sizeof(type)))
void pg_free_region(pg_region *);

/* What has been made of a constant or for a node, such as packed weights. It serves every size and every session.
 * A key lists all that the contents depend on, with zeros after that. */
typedef struct {
    int32_t numbers[20];
} pg_key;

typedef struct pg_cached {
    struct pg_cached *next;
    pg_key key;
    int64_t bytes;
    void *data;
} pg_cached;

typedef struct {
    pg_cached *first;
} pg_cache;

/* NULL if it has not been made. */
const pg_cached *pg_find_cached(const pg_cache *, const pg_key *);

/* The caller fills the data, which is not cleared, before it does anything that can fail. */
const pg_cached *pg_add_cached(pg_guard *, pg_cache *, const pg_key *, int64_t bytes);
void pg_free_cache(pg_cache *);

#endif
