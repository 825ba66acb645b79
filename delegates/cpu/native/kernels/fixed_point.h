/* What `fixed.h` and `direct.h` share: the arithmetic of `schema/fixed_point.py`, and the taps of a window. */
#ifndef PG_FIXED_POINT_H
#define PG_FIXED_POINT_H

#include "common.h"

PG_INLINE int32_t clamp_i32(int32_t x, int32_t low, int32_t high) { return x < low ? low : x > high ? high : x; }
PG_INLINE int32_t saturated(int64_t x) { return (int32_t)pg_clamp(x, INT32_MIN, INT32_MAX); }

/* a * b / 2^31, with ties upwards. One of the two is not negative. */
PG_INLINE int32_t high_product(int32_t a, int32_t b) { return (int32_t)(((int64_t)a * b + (1 << 30)) >> 31); }

/* x / 2^bits, with ties away from zero. `x` is above INT32_MIN, and `bits` below 32. */
PG_INLINE int32_t rounding_shift(int32_t x, int32_t bits) {
    const int32_t size = (int32_t)(((uint32_t)(x < 0 ? -x : x) + (UINT32_C(1) << bits >> 1)) >> bits);
    return x < 0 ? -size : size;
}

PG_INLINE int32_t scaled_by(int32_t x, pg_multiplier m) {
    if (m.shift > 0) return high_product(saturated(x * ((int64_t)1 << m.shift)), m.significand);
    return rounding_shift(high_product(x, m.significand), -m.shift);
}

/* An element of type PG_I8, PG_U8 or PG_I16. */
PG_INLINE int32_t element_at(const void *p, int type, ptrdiff_t i) {
    return type == PG_I8 ? ((const int8_t *)p)[i] : type == PG_U8 ? ((const uint8_t *)p)[i] : ((const int16_t *)p)[i];
}

/* Stores a number of steps from the zero point. */
PG_INLINE void store_steps(void *p, const pg_stored *how, ptrdiff_t i, int32_t steps) {
    const int32_t stored = clamp_i32(steps, how->low, how->high) + how->zero_point;
    if (how->type == PG_I16) ((int16_t *)p)[i] = (int16_t)stored;
    else ((uint8_t *)p)[i] = (uint8_t)stored;
}

/* Along one axis, the taps of an output that meet the input and not its padding, and the inputs that they meet. */
typedef struct {
    int32_t count, tap, tap_step, input, input_step;
} tap_run;

PG_SHARED tap_run taps_of(int32_t output, int32_t size, int32_t taps, int32_t stride, int32_t dilation, int32_t padding,
                          int transposed) {
    tap_run run = {0, 0, 0, 0, 0};
    for (int32_t tap = 0; tap < taps; tap++) {
        const int64_t reach = (int64_t)tap * dilation - padding;
        const int64_t position = transposed ? output - reach : (int64_t)output * stride + reach;
        if (position < 0 || position > INT32_MAX || (transposed && (int32_t)position % stride)) continue;
        const int32_t input = transposed ? (int32_t)position / stride : (int32_t)position;
        if (input >= size) continue;
        if (run.count == 0) run.tap = tap, run.input = input;
        if (run.count++ == 1) run.tap_step = tap - run.tap, run.input_step = input - run.input;
    }
    return run;
}

PG_INLINE tap_run taps_down(const pg_window *w, int32_t y, int transposed) {
    return taps_of(y, w->height, w->kernel_y, w->stride_y, w->dilation_y, w->pad_top, transposed);
}

PG_INLINE tap_run taps_across(const pg_window *w, int32_t x, int transposed) {
    return taps_of(x, w->width, w->kernel_x, w->stride_x, w->dilation_x, w->pad_left, transposed);
}

/* Runs the statement that follows for each `tap` of the window and the input `pixel` under it. */
#define EACH_TAP_OF(w, down, across)                                                                                   \
    for (ptrdiff_t row_ = 0; row_ < (down).count; row_++)                                                              \
        for (ptrdiff_t left_ = (across).count,                                                                         \
                       tap = ((down).tap + row_ * (down).tap_step) * (w)->kernel_x + (across).tap,                     \
                       pixel = ((down).input + row_ * (down).input_step) * (w)->width + (across).input;                \
             left_ > 0; left_--, tap += (across).tap_step, pixel += (across).input_step)

#endif
