/* One row times some panels, as in a classifier, a recurrent step or the decoding of a token.
 *
 * Each weight is used once, so it is widened in a register from the form in which it is stored. Even and odd steps
 * have sums of their own, to hide the latency of the multiplier. */
#ifndef PG_ONE_ROW_H
#define PG_ONE_ROW_H

#include "tile.h"

typedef struct {
    const left_matrix *left;
    const pg_layer *layer;
    const char *panel, *scales, *channels;
    int vectors;
    char *sums;                           /* One vector after another. */
    ptrdiff_t vector_bytes, scales_bytes; /* Of the weights, and of their scales, of one vector of columns. */
} row_product;

typedef void (*row_function)(const row_product *);

#define EACH_COLUMN PG_UNROLL for (int v = 0; v < vectors; v++)
#define EACH_RUN(left)                                                                                                 \
    for (ptrdiff_t down = 0; down < (left)->runs_down; down++)                                                         \
        for (ptrdiff_t across = 0; across < (left)->runs_across; across++)

PG_INLINE ptrdiff_t run_offset(const left_matrix *left, ptrdiff_t down, ptrdiff_t across) {
    return down * left->run_pitch.line + across * left->run_pitch.step;
}

PG_INLINE vf real_weights(const char *p, const int weights) {
    return weights == PG_AS_READ ? vf_load(p) : weights == PG_HALVES ? vf_load_f16(p) : vf_from_int(vi_load_i8(p));
}

/* Adds `count` steps to `total`, and gives the weights that follow. A step of the panel is `stride` bytes. */
PG_INLINE const char *add_real_steps(vf *total, const char *in, const char *w, ptrdiff_t stride, ptrdiff_t count,
                                     const char *scales, const int weights, const int vectors) {
    const int nibbles = weights == PG_SCALED_NIBBLES;
    const int size = nibbles ? PG_LANES : (int)pg_weight_bytes(weights, PG_LANES);
    vf even[PG_PANEL], odd[PG_PANEL];
    EACH_COLUMN even[v] = odd[v] = vf_set(0);
    for (; count >= 2; count -= 2, in += 2 * STEP_BYTES, w += nibbles ? stride : 2 * stride) {
        const vf first = vf_set(load_f32(in)), second = vf_set(load_f32(in + STEP_BYTES));
        EACH_COLUMN {
            const char *p = w + v * size;
            even[v] =
                vf_fma(first, nibbles ? vf_from_int(low_nibbles(vi_load_i8(p))) : real_weights(p, weights), even[v]);
            odd[v] =
                vf_fma(second, nibbles ? vf_from_int(vi_load_i8(p) >> 4) : real_weights(p + stride, weights), odd[v]);
        }
    }
    if (count) EACH_COLUMN even[v] = vf_fma(vf_set(load_f32(in)), real_weights(w + v * size, weights), even[v]);
    EACH_COLUMN total[v] +=
        weights >= PG_SCALED_BYTES ? (even[v] + odd[v]) * vf_load(scales + v * VECTOR_BYTES) : even[v] + odd[v];
    return w + count * stride;
}

/* `vectors` vectors of columns from the `first` on. Scaled weights have no zero points here. */
PG_INLINE void float_row(const row_product *p, int first, const int weights, const int vectors) {
    const int has_scales = weights >= PG_SCALED_BYTES;
    const ptrdiff_t size = has_scales ? PG_LANES : (ptrdiff_t)pg_weight_bytes(weights, PG_LANES);
    const ptrdiff_t steps = p->left->steps;
    const char *w = p->panel + first * size;
    const char *scales = has_scales ? p->scales + first * VECTOR_BYTES : NULL;
    ptrdiff_t unscaled = p->layer->block; /* Steps that are left of this block. */
    vf total[PG_PANEL];
    EACH_COLUMN total[v] = vf_load(channel_field(p->channels, first + v, BIAS));
    EACH_RUN(p->left) {
        const char *in = p->left->data + run_offset(p->left, down, across);
        for (ptrdiff_t done = 0, count; done < steps; done += count) {
            if (has_scales && !unscaled) {
                unscaled = p->layer->block;
                scales += p->vectors * VECTOR_BYTES;
            }
            count = has_scales ? (ptrdiff_t)pg_min(steps - done, unscaled) : steps;
            w = add_real_steps(total, in + done * STEP_BYTES, w, p->vectors * size, count, scales, weights, vectors);
            unscaled -= count;
        }
    }
    EACH_COLUMN vf_store(p->sums + (first + v) * VECTOR_BYTES, total[v]);
}

PG_INLINE vi add_integer_step(vi sum, const char *in, const char *w, const int weights) {
    const vi value = vi_set(load_i32(in));
#if PG_DOT
    if (weights == PG_AS_READ) return vi_dot_bytes(sum, value, vi_load(w));
#endif
    (void)weights;
    return vi_dot_pairs(sum, value, vi_load_i8_pairs(w));
}

/* Of int8 weights: as pairs, or as read for bytes. */
PG_INLINE void integer_row(const row_product *p, int first, const int weights, const int vectors) {
    const ptrdiff_t size = (ptrdiff_t)pg_weight_bytes(weights, PG_LANES), stride = p->vectors * size;
    const char *w = p->panel + first * size;
    vi even[PG_PANEL], odd[PG_PANEL];
    EACH_COLUMN {
        even[v] = vi_load(channel_field(p->channels, first + v, BIAS));
        odd[v] = vi_set(0);
    }
    EACH_RUN(p->left) {
        const char *in = p->left->data + run_offset(p->left, down, across);
        int32_t count = p->left->steps;
        for (; count >= 2; count -= 2, in += 2 * STEP_BYTES, w += 2 * stride) EACH_COLUMN {
            even[v] = add_integer_step(even[v], in, w + v * size, weights);
            odd[v] = add_integer_step(odd[v], in + STEP_BYTES, w + stride + v * size, weights);
        }
        if (count) EACH_COLUMN even[v] = add_integer_step(even[v], in, w + v * size, weights);
        w += count * stride;
    }
    EACH_COLUMN {
        PG_KEEP_IN_REGISTER(even[v]);
        PG_KEEP_IN_REGISTER(odd[v]);
        vi_store(p->sums + (first + v) * VECTOR_BYTES, (vi)((vu)even[v] + (vu)odd[v]));
    }
}

PG_INLINE void next_panel(row_product *p) {
    p->panel += PG_PANEL * p->vector_bytes;
    p->scales = advanced(p->scales, PG_PANEL * p->scales_bytes);
    p->channels = channel_field(p->channels, PG_PANEL, BIAS);
    p->sums += PG_PANEL * VECTOR_BYTES;
}

/* The bodies above take one panel, whose width is in `p.vectors`. */
#define DEFINE_ROW(name, body, weights)                                                                                \
    static inline void name(const row_product *given) {                                                                \
        const left_matrix left = *given->left;                                                                         \
        row_product p = *given;                                                                                        \
        p.left = &left;                                                                                                \
        p.vectors = PG_PANEL;                                                                                          \
        for (int count = given->vectors / PG_PANEL; count > 0; count--, next_panel(&p))                                \
            body(&p, 0, weights, PG_PANEL);                                                                            \
        p.vectors = given->vectors % PG_PANEL;                                                                         \
        for (int first = 0; first < p.vectors; first++) body(&p, first, weights, 1);                                   \
    }
DEFINE_ROW(row_of_floats, float_row, PG_AS_READ)
DEFINE_ROW(row_of_halves, float_row, PG_HALVES)
DEFINE_ROW(row_of_scaled_bytes, float_row, PG_SCALED_BYTES)
DEFINE_ROW(row_of_nibbles, float_row, PG_SCALED_NIBBLES)
DEFINE_ROW(row_of_pairs, integer_row, PG_NARROW_PAIRS)
#if PG_DOT == 4
DEFINE_ROW(row_of_bytes, integer_row, PG_AS_READ)
#endif

/* These two give NULL where a tile has to do it. */
static row_function float_row_for(const pg_layer *layer) {
    static const row_function rows[] = {[PG_AS_READ] = row_of_floats, [PG_HALVES] = row_of_halves,
                                        [PG_SCALED_BYTES] = row_of_scaled_bytes, [PG_SCALED_NIBBLES] = row_of_nibbles};
    return layer->has_zero_points ? NULL : rows[layer->weights];
}

static row_function integer_row_for(const pg_layer *layer) {
#if PG_DOT == 4
    if (layer->arithmetic == PG_BYTES) return row_of_bytes;
#endif
    return layer->weights == PG_NARROW_PAIRS ? row_of_pairs : NULL;
}

#endif
