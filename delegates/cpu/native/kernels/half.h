/* Convolutions and fully connected layers in half-precision arithmetic, on tensors that stay float32.
 *
 * A task's left matrix is copied as halves, times a power of two that `half_scale.h` chooses so that no sum can
 * overflow. The weights are halves as [panel][step][column], as for `conv_float`. A tile sums PG_HALF_STEPS steps of a
 * filter in halves, and adds that to totals in float32, so the error does not grow with the depth.
 *
 * Only Arm has the instructions. Elsewhere the same roundings are `emulated`, slowly, so that the converter can measure
 * what a model loses by them. */
#ifndef PG_HALF_H
#define PG_HALF_H

#include "depthwise.h"
#include "half_scale.h"
#include "half_tile.h"
#include "winograd.h"

/* It serves one left matrix, which it copies to working space when it first meets it. */
typedef struct {
    engine common;
    const char *origin; /* The float that the first half stands for; NULL before the copy. */
    float scale;        /* From a sum of halves to the true one. */
} half_engine;

/* How many floats lie from the first that a product reads to the last, over all groups. */
static inline ptrdiff_t values_under(const left_matrix *left, const pg_layer *layer) {
    const int32_t last = left->count - 1;
    const ptrdiff_t last_row = last / left->width * left->pitch.line + last % left->width * left->pitch.step;
    const ptrdiff_t last_run =
        (left->runs_down - 1) * left->run_pitch.line + (left->runs_across - 1) * left->run_pitch.step;
    return (last_row + last_run) / 4 + left->steps + (ptrdiff_t)(layer->groups - 1) * layer->in_channels;
}

/* `left` is that of the group which the weights' vector `first_vector` belongs to. */
static inline void halve_left(half_engine *e, const left_matrix *left, const right_matrix *right,
                              ptrdiff_t first_vector) {
    const pg_layer *layer = right->layer;
    const ptrdiff_t group = first_vector / (ptrdiff_t)pg_divide_up(layer->out_channels, PG_LANES);
    e->origin = left->data - 4 * group * layer->in_channels;
    e->scale =
        store_scaled_halves(right->expanded, e->origin, values_under(left, layer), layer->halves.weight_exponent);
}

PG_INLINE pixel_pitch halved(pixel_pitch pitch) { return (pixel_pitch){pitch.line / 2, pitch.step / 2}; }

/* For a left matrix whose copy lies at `halves`. It has no biases or bounds yet, and nowhere to store. */
static inline half_sweep half_sweep_of(const left_matrix *left, const char *halves, float scale, const char *panel,
                                       int vectors) {
    const ptrdiff_t step_bytes = 2 * PG_LANES * vectors;
    half_sweep s = {*left, panel, vectors, .scale = scale, .low = -INFINITY, .high = INFINITY};
    s.left.data = halves;
    s.left.pitch = halved(left->pitch);
    s.left.run_pitch = halved(left->run_pitch);
    s.ahead = (uintptr_t)panel + (uintptr_t)(step_bytes * left->runs_down * left->runs_across * left->steps);
    s.ahead_step = (size_t)pg_min(PG_CACHE_LINE, HALF_ROWS * STEPS_AT_ONCE * step_bytes / left->count + 1);
    return s;
}

/* Whether a clamp is all that the results need, which a tile does by itself. */
PG_INLINE int is_only_clamped(const sink *out, int vectors) {
    return out->how->activation.op == PG_IDENTITY && !out->residual && out->columns >= vectors * PG_LANES;
}

/* Like `multiply_panel`, for an engine that is part of a `half_engine`. */
static void multiply_in_halves(const engine *common, const left_matrix *left, const right_matrix *right,
                               ptrdiff_t first_vector, int vectors, const sink *out) {
    const pg_layer *layer = right->layer;
    const ptrdiff_t vector_bytes = (ptrdiff_t)left->runs_down * left->runs_across * left->steps * 2 * PG_LANES;
    half_engine *e = (half_engine *)common;
    if (!e->origin) halve_left(e, left, right, first_vector);

    half_sweep s = half_sweep_of(left, right->expanded + (left->data - e->origin) / 2, e->scale,
                                 right->weights + first_vector * vector_bytes, vectors);
    for (int v = 0; v < vectors; v++) s.biases[v] = vf_load(channel_field(out->channels, v, BIAS));

    if (is_only_clamped(out, vectors)) {
        s.low = out->how->low;
        s.high = out->how->high;
        s.out = out->data;
        s.out_pitch = out->pitch;
        s.out_vector = out->vector;
        sweep_halves(&s, layer->halves.emulated, 0, left->count);
        return;
    }
    s.out = right->sums;
    s.out_vector = (layer->block_rows + 1) * VECTOR_BYTES;
    s.out_pitch = (pixel_pitch){(ptrdiff_t)left->width * VECTOR_BYTES, VECTOR_BYTES};
    for (int32_t first = 0; first < left->count; first += layer->block_rows) {
        const int32_t count = (int32_t)pg_min(layer->block_rows, left->count - first);
        s.out_origin = -(ptrdiff_t)first * VECTOR_BYTES;
        sweep_halves(&s, layer->halves.emulated, first, count);
        finish_pixels(finish_floats, out, right->sums, s.out_vector, vectors, left->width, first, count);
    }
}

PG_KERNEL(conv_half) {
    half_engine e = {.common = {.finish = finish_floats}};
    convolve(multiply_in_halves, &e.common, params, operands, space, task);
    return PG_OK;
}

/* The depthwise layer is in float32, and so is a layer beside it that would gain too little. */
PG_KERNEL(block_half) {
    const pg_block *p = params;
    const engine floats = float_engine();
    half_engine before = {.common = {.multiply = multiply_in_halves}}, after = before;
    return run_block(p->expand.halves.lines ? &before.common : &floats, finish_floats,
                     p->project.halves.lines ? &after.common : &floats, p, operands, space, task);
}

/* ---- Winograd's F(2x2, 3x3). The transforms are in float32; F(4x4, 3x3) would magnify the error of halves. ---- */

#define HALF_POINTS 16

typedef struct {
    engine common;
    float scales[HALF_POINTS]; /* Of each point's inputs, which become halves where they lie; 0 before that. */
} half_point_engine;

static void multiply_point_in_halves(const engine *common, const right_matrix *right, sweep *floats,
                                     ptrdiff_t first_vector, int vectors, int32_t point, int32_t points) {
    const left_matrix *left = &floats->left;
    float *scale = &((half_point_engine *)common)->scales[point];
    if (!*scale)
        *scale = store_scaled_halves((char *)left->data, left->data, (ptrdiff_t)left->count * left->steps,
                                     right->layer->halves.weight_exponent);
    const char *panel = right->weights + (first_vector * points + point * vectors) * left->steps * 2 * PG_LANES;
    half_sweep s = half_sweep_of(left, left->data, *scale, panel, vectors);
    s.out = floats->out;
    s.out_pitch = floats->out_pitch;
    s.out_vector = floats->out_vector;
    sweep_halves(&s, right->layer->halves.emulated, 0, left->count);
}

PG_KERNEL(winograd_half) {
    half_point_engine e = {.common = {.finish = finish_floats}};
    const transforms tiles = {spread_real_2, collect_real_2};
    winograd(multiply_point_in_halves, &e.common, tiles, params, operands, space, task);
    return PG_OK;
}

#endif
