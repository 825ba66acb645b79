/* The extents of kernels/blocks.h and kernels/decoding.h. */
#ifndef PG_EXTENTS_DECODING_H
#define PG_EXTENTS_DECODING_H

#include "common.h"

/* 0 if the sizes make no sense. */
static int64_t packed_blocks_bytes(const pg_block_weights *w, int32_t width) {
    REQUIRE(POSITIVE(w->columns, w->blocks, width) && width <= 64 && (w->bits == 4 || w->bits == 8));
    return TIMES(pg_divide_up(w->columns, width), pg_block_panel_bytes(w, width));
}

static int64_t cache_bytes(const pg_cache_sizes *cache) {
    REQUIRE(POSITIVE(cache->heads, cache->tiles, cache->features));
    return TIMES(2, cache->heads, cache->tiles, PG_CACHE_TILE, cache->features);
}

EXTENTS(pg_quantize_blocks) {
    (void)t, (void)kernel;
    e->operands[0] = TIMES(p->count, sizeof(pg_quantized_block));
    e->operands[1] = TIMES(p->count, PG_BLOCK, 4);
    return shared_tasks(p->count, p->share, e);
}

EXTENTS(pg_linear_blocks) {
    (void)kernel;
    const pg_block_weights *w = &p->weights;
    const int32_t width = t.lanes * t.panel;
    e->operands[2] = packed_blocks_bytes(w, width);
    REQUIRE(e->operands[2] && p->split.images == 1 && p->split.parts <= pg_divide_up(w->columns, width));
    e->operands[0] = TIMES(4, p->rows, w->columns);
    e->operands[1] = TIMES(p->rows, w->blocks, sizeof(pg_quantized_block));
    e->operands[3] = p->has_bias ? 4LL * w->columns : 0;
    e->operands[4] = p->epilogue.has_residual ? e->operands[0] : 0;
    /* For each plane of nibbles and each column, a block's bytes and two floats. */
    e->space = p->split.lines > 1 ? TIMES(w->blocks, w->bits / 4, width, PG_BLOCK + 8) : 0;
    e->multiplies = 1;
    return split_tasks(&p->split, p->rows, e);
}

EXTENTS(pg_gather_blocks) {
    (void)t, (void)kernel;
    e->operands[0] = TIMES(4, p->count, p->weights.blocks, PG_BLOCK);
    e->operands[1] = packed_blocks_bytes(&p->weights, p->panel_columns);
    e->operands[2] = TIMES(p->count, p->index_type == PG_I32 ? 4 : 8);
    return e->operands[1] && shared_tasks(p->count, p->share, e);
}

EXTENTS(pg_cache_write) {
    (void)t, (void)kernel;
    e->operands[0] = cache_bytes(&p->cache);
    e->operands[1] = TIMES(4, p->positions, p->cache.heads, p->cache.features);
    e->operands[2] = 4;
    e->tasks = p->cache.heads;
    return e->operands[0] && p->positions > 0;
}

EXTENTS(pg_cached_attention) {
    (void)t, (void)kernel;
    e->operands[2] = e->operands[3] = cache_bytes(&p->cache);
    REQUIRE(e->operands[2] && POSITIVE(p->positions, p->group) && p->split.images == p->cache.heads);
    REQUIRE(TIMES(p->positions, p->group) <= INT32_MAX && p->split.parts == 1);
    e->operands[0] = e->operands[1] = TIMES(4, p->positions, p->cache.heads, p->group, p->cache.features);
    e->operands[4] = 4;
    e->space = TIMES(4, PG_MOST_CACHED_ROWS, pg_scores_row(&p->cache) + p->cache.features);
    e->multiplies = 1;
    return split_tasks(&p->split, (int64_t)p->positions * p->group, e);
}

EXTENTS(pg_rotary) {
    (void)t, (void)kernel;
    REQUIRE(POSITIVE(p->heads, p->features, p->pairs) && p->pairs <= p->features / 2);
    e->operands[0] = e->operands[1] = TIMES(4, p->positions, p->heads, p->features);
    e->operands[2] = e->operands[3] = TIMES(4, p->positions, p->pairs);
    return shared_tasks(p->positions, p->share, e);
}

EXTENTS(pg_gated) {
    (void)t, (void)kernel;
    e->operands[0] = e->operands[1] = e->operands[2] = TIMES(4, p->count);
    return shared_tasks(p->count, p->share, e);
}

#endif
