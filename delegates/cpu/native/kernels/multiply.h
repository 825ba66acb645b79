/* A left matrix times one panel of weights, through the epilogue.
 *
 * A deep panel is taken in chunks that fit the cache, and the next chunk is fetched while one is multiplied. Weights
 * that are stored smaller than a tile reads them are expanded a chunk at a time, so they stay small in memory. */
#ifndef PG_MULTIPLY_H
#define PG_MULTIPLY_H

#include "epilogue.h"
#include "one_row.h"

/* Expands steps `first` to `first + steps` of a panel. `extra` is the operand that goes with the weights. */
typedef void (*expand_function)(const pg_layer *, char *to, const char *panel, const char *extra, int vectors,
                                int32_t first, int32_t steps);

typedef struct {
    const pg_layer *layer;
    const char *weights, *extra;
    char *sums, *expanded; /* Working space: see `pg_product_space`. */
} right_matrix;

typedef struct engine engine;
typedef void (*multiply_function)(const engine *, const left_matrix *, const right_matrix *, ptrdiff_t first_vector,
                                  int vectors, const sink *);

/* What differs between the kinds of layer. A model links only the engines that it names. */
struct engine {
    const sweep_function (*sweeps)[2];
    finish_function finish;
    expand_function expand;
    row_function (*row_for)(const pg_layer *); /* May be NULL. */
    multiply_function multiply;                /* What a block takes for `multiply_panel`, if anything. */
};

PG_INLINE right_matrix right_matrix_of(const pg_layer *layer, const void *weights, const void *extra, char *space) {
    return (right_matrix){layer, weights, extra, space, space + pg_sums_bytes(layer, TILING)};
}

static const char no_bias[PANEL_CHANNEL_BYTES] = {0};

/* The epilogue that a tile of whole vectors can do by itself, if any. */
PG_INLINE register_epilogue tile_epilogue(const pg_layer *layer, const sink *out) {
    const int gives_floats = out->form == PG_F32 && (PG_LANES > 1 || layer->arithmetic == PG_FLOAT);
    const int possible = !out->ranges && (gives_floats || out->form == PG_I8 || out->form == CENTERED);
    return possible ? register_epilogue_for(out) : (register_epilogue){.kind = KEEP_SUMS};
}

/* Finishes pixels `first` to `first + count`, whose sums lie as [vector][pixel], `next` bytes to a vector. */
static inline void finish_pixels(finish_function finish, const sink *out, char *sums, ptrdiff_t next, int vectors,
                                 int32_t width, int32_t first, int32_t count) {
    const int unbroken = out->pitch.line == width * out->pitch.step;
    for (int v = 0; v < vectors; v++) {
        const sink column = sink_from(*out, v);
        int32_t y = unbroken ? 0 : first / width, x = first - y * width;
        for (int32_t done = 0, run; done < count; done += run, x = 0, y++) {
            run = unbroken ? count : (int32_t)pg_min(count - done, width - x);
            finish(&column, sums + v * next + done * VECTOR_BYTES, run, y * out->pitch.line + x * out->pitch.step,
                   first + done);
        }
    }
}

/* Ends `vectors` whole vectors of the only pixel in registers, from vector `first` on. */
PG_INLINE void end_row(const register_epilogue *end, const pg_layer *layer, const sink *out, const char *sums,
                       int first, const int vectors) {
    const char *channels = channel_field(out->channels, first, BIAS);
    char *const to = out->data + first * out->vector;
    vf x[1][PG_PANEL];
    EACH_COLUMN {
        const char *sum = sums + (first + v) * VECTOR_BYTES;
        x[0][v] = layer->arithmetic == PG_FLOAT ? vf_load(sum) : scaled(vi_load(sum), channel_field(channels, v, BIAS));
    }
    if (end->kind == STORE_FLOATS) end_floats(end, x, &to, out->vector, 1, vectors);
    else end_steps(end, x, channels, &to, out->vector, 0, 1, vectors);
}

/* Finishes the only pixel, whose sums lie together. */
static inline void finish_row(const engine *e, const pg_layer *layer, const sink *out, char *sums, int vectors) {
    const register_epilogue end = tile_epilogue(layer, out);
    const int whole_vectors = end.kind == KEEP_SUMS ? 0 : (int)pg_min(vectors, out->columns / PG_LANES);
    int first = 0;
    for (; PG_LANES > 1 && first + PG_PANEL <= whole_vectors; first += PG_PANEL)
        end_row(&end, layer, out, sums, first, PG_PANEL);
    for (; first < whole_vectors; first++) end_row(&end, layer, out, sums, first, 1);
    for (int v = whole_vectors; v < vectors; v++) {
        const sink column = sink_from(*out, v);
        e->finish(&column, sums + v * VECTOR_BYTES, 1, 0, 0);
    }
}

/* Vectors of one row that are summed before they are finished: a multiple of PG_PANEL. */
#define ROW_VECTORS 32

/* Multiplies a left matrix of one row by any number of panels, from vector `first_vector` of the weights on. Says
 * whether it has, for some forms of weights need a tile. It is inlined because a small layer would wait for the copies
 * of its arguments. */
PG_INLINE int multiply_one_row(const engine *e, const left_matrix *left, const right_matrix *right,
                               ptrdiff_t first_vector, int32_t vectors, const sink *out) {
    const pg_layer *layer = right->layer;
    const row_function multiply = e->row_for ? e->row_for(layer) : NULL;
    if (!multiply) return 0;
    const int32_t depth = left->runs_down * left->runs_across * left->steps;
    char sums[ROW_VECTORS * VECTOR_BYTES];
    row_product p = {.left = left, .layer = layer, .sums = sums};
    p.vector_bytes = (ptrdiff_t)pg_weight_bytes(layer->weights, (int64_t)PG_LANES * depth);
    p.scales_bytes = layer->block ? (ptrdiff_t)pg_scales_bytes(layer, TILING) : 0;
    for (int32_t done = 0; done < vectors; done += ROW_VECTORS) {
        const sink to = sink_from(*out, done);
        p.panel = right->weights + (first_vector + done) * p.vector_bytes;
        p.scales = layer->block ? right->extra + (first_vector + done) * p.scales_bytes : NULL;
        p.channels = to.channels;
        p.vectors = (int)pg_min(ROW_VECTORS, vectors - done);
        multiply(&p);
        finish_row(e, layer, &to, sums, p.vectors);
    }
    return 1;
}

/* The left matrix from step `first` on, for at most `most` steps and no further than the end of that run. */
static inline left_matrix part_of_run(const left_matrix *left, int32_t first, int32_t most) {
    const int32_t run = first / left->steps, step = first % left->steps;
    left_matrix part = *left;
    part.data += run / left->runs_across * left->run_pitch.line + run % left->runs_across * left->run_pitch.step;
    part.data += (ptrdiff_t)step * STEP_BYTES;
    part.runs_down = part.runs_across = 1;
    part.steps = (int32_t)pg_min(most, left->steps - step);
    return part;
}

/* Points a sweep at steps `first` to `first + steps` of the panel, and at the weights that follow them. */
static inline void take_chunk(const engine *e, const right_matrix *right, const char *panel, const char *extra,
                              sweep *s, int vectors, int32_t first, int32_t steps, int32_t rows) {
    const int weights = right->layer->weights;
    const int32_t columns = vectors * PG_LANES;
    const int32_t tile_bytes = (int32_t)pg_weight_bytes(weights, columns * TILE_ROWS(vectors));
    s->right = panel + pg_weight_bytes(weights, (int64_t)first * columns);
    s->ahead = (uintptr_t)s->right + (uintptr_t)pg_weight_bytes(weights, (int64_t)steps * columns);
    s->ahead_step = (size_t)pg_min(PG_CACHE_LINE, tile_bytes / rows + 1);
    if (weights == PG_AS_READ) return;
    e->expand(right->layer, right->expanded, panel, extra, vectors, first, steps);
    s->right = right->expanded;
}

/* Multiplies by the panel that starts at vector `first_vector` of the weights. `out` stands at its first channel. */
PG_SHARED void multiply_panel(const engine *e, const left_matrix *left, const right_matrix *right,
                              ptrdiff_t first_vector, int vectors, const sink *out) {
    if (left->count == 1 && multiply_one_row(e, left, right, first_vector, vectors, out)) return;
    const pg_layer *layer = right->layer;
    const int32_t depth = left->runs_down * left->runs_across * left->steps;
    const char *panel = right->weights + pg_weight_bytes(layer->weights, (int64_t)first_vector * PG_LANES * depth);
    const char *extra = layer->block ? right->extra + first_vector * pg_scales_bytes(layer, TILING) : NULL;
    const int at_once = depth <= layer->chunk;
    const int dequantizes = PG_LANES > 1 && at_once && out->ranges && out->how->range_for_each_pixel;

    prefetch_bytes(out->channels, PANEL_CHANNEL_BYTES, PANEL_CHANNEL_BYTES);
    sweep s;
    s.left = *left;
    s.channels = out->channels;
    s.ranges = dequantizes ? out->ranges : NULL;
    s.out_origin = 0;
    s.end = (register_epilogue){.kind = KEEP_SUMS};
    if (at_once) {
        if (out->columns >= vectors * PG_LANES)
            s.end = dequantizes && out->form == PG_F32 ? register_epilogue_for(out) : tile_epilogue(layer, out);
        take_chunk(e, right, panel, extra, &s, vectors, 0, depth, left->count);
    }
    if (s.end.kind != KEEP_SUMS) {
        s.out = out->data;
        s.out_pitch = out->pitch;
        s.out_vector = out->vector;
        sweep_rows(e->sweeps, &s, vectors, 0, left->count);
        return;
    }

    if (dequantizes) s.end.kind = STORE_FLOATS;
    const finish_function finish = dequantizes ? finish_floats : e->finish;
    const int32_t block = layer->block_rows;
    s.out = right->sums;
    s.out_vector = (block + 1) * VECTOR_BYTES;
    s.out_pitch = (pixel_pitch){(ptrdiff_t)left->width * VECTOR_BYTES, VECTOR_BYTES};
    for (int32_t first = 0; first < left->count; first += block) {
        const int32_t count = (int32_t)pg_min(block, left->count - first);
        s.out_origin = -(ptrdiff_t)first * VECTOR_BYTES;
        if (at_once) {
            sweep_rows(e->sweeps, &s, vectors, first, count);
        } else {
            s.channels = out->channels;
            for (int32_t k = 0; k < depth; k += s.left.steps, s.channels = NULL) {
                s.left = part_of_run(left, k, layer->chunk);
                take_chunk(e, right, panel, extra, &s, vectors, k, s.left.steps, count);
                sweep_rows(e->sweeps, &s, vectors, first, count);
            }
        }
        finish_pixels(finish, out, right->sums, s.out_vector, vectors, left->width, first, count);
    }
}

#endif
