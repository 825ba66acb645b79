#define _DEFAULT_SOURCE

#include "memory.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "layout.h"

/* A sanitizer sees an object's end only if the object is allocated by itself. */
#ifndef PG_CHUNK_BYTES
#define PG_CHUNK_BYTES (32 << 10)
#endif

#define MOST_BYTES (PTRDIFF_MAX / 2)
#define HUGE_PAGE_BYTES (2 << 20)

struct pg_chunk {
    struct pg_chunk *next;
    max_align_t contents[];
};

_Noreturn static void fail_to_allocate(pg_guard *guard, double bytes) {
    pg_fail(guard, PG_STATUS_OUT_OF_MEMORY, "%.0f bytes of memory are needed, and are not free", bytes);
}

/* Where the system has huge pages, a large buffer is quicker to fill and to read in them. */
void *pg_allocate_lines(int64_t bytes) {
    void *memory = NULL;
    const size_t alignment = bytes < HUGE_PAGE_BYTES ? PG_CACHE_LINE : HUGE_PAGE_BYTES;
    if (bytes > MOST_BYTES || posix_memalign(&memory, alignment, (size_t)pg_max(bytes, 1))) return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE_BYTES) madvise(memory, (size_t)(bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES), MADV_HUGEPAGE);
#endif
    return memory;
}

static void *add_chunk(pg_guard *guard, pg_region *region, size_t bytes) {
    struct pg_chunk *chunk = malloc(sizeof *chunk + bytes);
    if (!chunk) fail_to_allocate(guard, (double)bytes);
    chunk->next = region->chunks;
    region->chunks = chunk;
    return chunk->contents;
}

void *pg_allocate(pg_guard *guard, pg_region *region, int64_t count, size_t size) {
    if (count < 0 || count > (int64_t)(MOST_BYTES / size)) fail_to_allocate(guard, (double)count * (double)size);
    const size_t bytes = (size_t)count * size;
    const size_t padded = (size_t)pg_round_up(pg_max((int64_t)bytes, 1), alignof(max_align_t));
    if (padded > PG_CHUNK_BYTES / 4) return memset(add_chunk(guard, region, bytes), 0, bytes);
    if (padded > region->left) {
        region->next = add_chunk(guard, region, PG_CHUNK_BYTES);
        region->left = PG_CHUNK_BYTES;
    }
    char *object = region->next;
    region->next += padded;
    region->left -= padded;
    return memset(object, 0, bytes);
}

void pg_free_region(pg_region *region) {
    while (region->chunks) {
        struct pg_chunk *chunk = region->chunks;
        region->chunks = chunk->next;
        free(chunk);
    }
    region->left = 0;
}

const pg_cached *pg_find_cached(const pg_cache *cache, const pg_key *key) {
    const pg_cached *cached = cache->first;
    while (cached && memcmp(&cached->key, key, sizeof *key)) cached = cached->next;
    return cached;
}

const pg_cached *pg_add_cached(pg_guard *guard, pg_cache *cache, const pg_key *key, int64_t bytes) {
    const int64_t head = pg_aligned(sizeof(pg_cached));
    pg_cached *cached = pg_allocate_lines(head + bytes);
    if (!cached) fail_to_allocate(guard, (double)bytes);
    *cached = (pg_cached){cache->first, *key, bytes, (char *)cached + head};
    cache->first = cached;
    return cached;
}

void pg_free_cache(pg_cache *cache) {
    while (cache->first) {
        pg_cached *cached = cache->first;
        cache->first = cached->next;
        free(cached);
    }
}
