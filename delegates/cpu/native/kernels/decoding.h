/* The steps of a decoder around its linear layers. schema/ops/decoding.py gives the layout of the caches.
 *
 * In both of attention's products, a tile of the cache is a row-major matrix of halves, and a few rows of floats
 * multiply it. Those rows are queries of the heads that share the cache's head, so a step reads the cache once. */
#ifndef PG_DECODING_H
#define PG_DECODING_H

#include "rows.h"

PG_KERNEL(rotary) {
    (void)space;
    const pg_rotary p = *(const pg_rotary *)params;
    EACH_SHARED(position, p.positions, p.share) {
        const float *cosines = (const float *)operands[2] + position * p.pairs;
        const float *sines = (const float *)operands[3] + position * p.pairs;
        for (ptrdiff_t row = position * p.heads; row < (position + 1) * p.heads; row++) {
            const float *in = (const float *)operands[1] + row * p.features;
            float *out = (float *)operands[0] + row * p.features;
            EACH_VECTOR(p.pairs, {
                const vf first = vf_read(in + i, n), second = vf_read(in + p.pairs + i, n);
                const vf cosine = vf_read(cosines + i, n), sine = vf_read(sines + i, n);
                vf_write(out + i, first * cosine - second * sine, n);
                vf_write(out + p.pairs + i, second * cosine + first * sine, n);
            });
            for (ptrdiff_t i = 2 * p.pairs; i < p.features; i++) out[i] = in[i];
        }
    }
    return PG_OK;
}

PG_KERNEL(gated) {
    (void)space;
    const pg_gated *p = params;
    const ptrdiff_t end = (ptrdiff_t)pg_min((task + 1LL) * p->share, p->count);
    float gates[256];
    for (ptrdiff_t first = (ptrdiff_t)task * p->share; first < end; first += 256) {
        const ptrdiff_t count = (ptrdiff_t)pg_min(256, end - first);
        const float *x = (const float *)operands[2] + first;
        apply_activation(&p->function, (char *)gates, (const char *)operands[1] + 4 * first, count);
        EACH_VECTOR(count, vf_write((float *)operands[0] + first + i, vf_read(gates + i, n) * vf_read(x + i, n), n));
    }
    return PG_OK;
}

PG_KERNEL(cache_write) {
    (void)space;
    const pg_cache_write p = *(const pg_cache_write *)params;
    const int64_t start = load_i32(operands[2]), head = task;
    if (start < 0 || start + p.positions > (int64_t)p.cache.tiles * PG_CACHE_TILE) return PG_OUTSIDE_CACHE;
    const ptrdiff_t features = p.cache.features;
    const ptrdiff_t along = p.transposed ? 1 : features, across = p.transposed ? PG_CACHE_TILE : 1;
    for (ptrdiff_t row = 0; row < p.positions; row++) {
        const float *in = (const float *)operands[1] + (row * p.cache.heads + head) * features;
        const int64_t position = start + row, tile = head * p.cache.tiles + position / PG_CACHE_TILE;
        uint16_t *out = (uint16_t *)operands[0] + tile * PG_CACHE_TILE * features + position % PG_CACHE_TILE * along;
        EACH_VECTOR(features, {
            uint16_t halves[PG_LANES];
            vf_store_f16(halves, vf_read(in + i, n));
            for (int lane = 0; lane < n; lane++) out[(i + lane) * across] = halves[lane];
        });
    }
    return PG_OK;
}

/* out += a * b, for `b` of `depth` rows of `width` halves. */
typedef struct {
    float *out;
    const float *a;
    const uint16_t *b;
    ptrdiff_t out_row, a_row, depth, width;
} half_product;

/* Meanwhile it asks for as many bytes of the next tile as it reads of this one. */
PG_INLINE void multiply_halves(const half_product *p, ptrdiff_t column, const int rows, const int vectors) {
    uintptr_t ahead = (uintptr_t)p->b + (uintptr_t)(2 * (p->width + column) * p->depth);
    float *const out = p->out + column;
    vf sums[PG_ROWS][PG_PANEL];
    PG_UNROLL for (int r = 0; r < rows; r++)
        PG_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = vf_load(out + r * p->out_row + v * PG_LANES);
    const uint16_t *b = p->b + column;
    for (ptrdiff_t k = 0; k < p->depth; k++, b += p->width, ahead += 2 * vectors * PG_LANES) {
        vf columns[PG_PANEL];
        PG_UNROLL for (int line = 0; line < 2 * vectors * PG_LANES; line += PG_CACHE_LINE) PG_PREFETCH(ahead + line);
        PG_UNROLL for (int v = 0; v < vectors; v++) columns[v] = vf_load_f16(b + v * PG_LANES);
        PG_UNROLL for (int r = 0; r < rows; r++) {
            const vf factor = vf_set(p->a[r * p->a_row + k]);
            PG_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = vf_fma(factor, columns[v], sums[r][v]);
        }
    }
    PG_UNROLL for (int r = 0; r < rows; r++)
        PG_UNROLL for (int v = 0; v < vectors; v++) vf_store(out + r * p->out_row + v * PG_LANES, sums[r][v]);
}

/* At least the first `columns`. */
PG_SHARED void multiply_cache_tile(half_product p, int rows, ptrdiff_t columns) {
    ptrdiff_t column = 0;
    for (; column < columns && column + PG_PANEL * PG_LANES <= p.width; column += PG_PANEL * PG_LANES) {
        PG_UNROLL for (int height = 1; height <= PG_ROWS; height++)
            if (height == rows) multiply_halves(&p, column, height, PG_PANEL);
    }
    for (int r = 0; r < rows && column < columns; r++) {
        half_product one = p;
        one.out += r * p.out_row;
        one.a += r * p.a_row;
        ptrdiff_t rest = column;
        for (; rest + PG_LANES <= columns; rest += PG_LANES) multiply_halves(&one, rest, 1, 1);
        for (; rest < columns; rest++)
            for (ptrdiff_t k = 0; k < p.depth; k++) one.out[rest] += one.a[k] * half_to_float(p.b[k * p.width + rest]);
    }
}

/* For `count` of the rows that one head of the cache serves, which are numbered [position][head of the group]. */
PG_INLINE void attend(const pg_cached_attention *p, void *const *operands, float *space, int32_t head, int32_t first,
                      int count, ptrdiff_t length) {
    const ptrdiff_t features = p->cache.features, row = (ptrdiff_t)pg_scores_row(&p->cache);
    const ptrdiff_t cache_start = (ptrdiff_t)head * p->cache.tiles * PG_CACHE_TILE * features;
    const uint16_t *keys = (const uint16_t *)operands[2] + cache_start;
    const uint16_t *values = (const uint16_t *)operands[3] + cache_start;
    float *scores = space, *vectors = space + PG_ROWS * row, inverses[PG_ROWS];
    ptrdiff_t places[PG_ROWS], seen[PG_ROWS], longest = 0;
    for (int r = 0; r < count; r++) {
        const ptrdiff_t position = (first + r) / p->group;
        places[r] = ((position * p->cache.heads + head) * p->group + (first + r) % p->group) * features;
        longest = seen[r] = p->causal ? length - p->positions + position + 1 : length;
        const float *query = (const float *)operands[1] + places[r];
        EACH_VECTOR(features, vf_write(vectors + r * features + i, vf_read(query + i, n) * p->scale, n));
        memset(scores + r * row, 0, (size_t)pg_round_up(length, PG_CACHE_TILE) * sizeof *scores);
    }
    for (ptrdiff_t at = 0; at < longest; at += PG_CACHE_TILE) {
        const uint16_t *tile = keys + at * features;
        const half_product product = {scores + at, vectors, tile, row, features, features, PG_CACHE_TILE};
        multiply_cache_tile(product, count, (ptrdiff_t)pg_min(longest - at, PG_CACHE_TILE));
    }
    for (int r = 0; r < count; r++) {
        float *own = scores + r * row;
        inverses[r] = 1 / sum_of_powers(own, own, seen[r], largest_of(own, seen[r]));
        memset(own + seen[r], 0, (size_t)(longest - seen[r]) * sizeof *own);
    }
    memset(vectors, 0, (size_t)(count * features) * sizeof *vectors);
    for (ptrdiff_t at = 0; at < longest; at += PG_CACHE_TILE) {
        const ptrdiff_t depth = (ptrdiff_t)pg_min(longest - at, PG_CACHE_TILE);
        const half_product product = {vectors, scores + at, values + at * features, features, row, depth, features};
        multiply_cache_tile(product, count, features);
    }
    for (int r = 0; r < count; r++) {
        float *out = (float *)operands[0] + places[r];
        EACH_VECTOR(features, vf_write(out + i, vf_read(vectors + r * features + i, n) * inverses[r], n));
    }
}

PG_KERNEL(cached_attention) {
    _Static_assert(PG_ROWS <= PG_MOST_CACHED_ROWS, "the working space is for so many rows");
    const pg_cached_attention *p = params;
    const int32_t length = load_i32(operands[4]);
    const int64_t capacity = (int64_t)p->cache.tiles * PG_CACHE_TILE;
    if (length < (p->causal ? p->positions : 1) || length > capacity) return PG_OUTSIDE_CACHE;
    const pg_share share = pg_share_of(&p->split, p->positions * p->group, task);
    for (int32_t done = 0; done < share.count; done += PG_ROWS) {
        const int count = (int)pg_min(PG_ROWS, share.count - done);
        attend(p, operands, (float *)space, share.image, share.first + done, count, length);
    }
    return PG_OK;
}

#endif
