/* Arithmetic, pooling and softmax under `fixed` rounding, in integers alone. */
#ifndef PG_FIXED_H
#define PG_FIXED_H

#include "fixed_point.h"
#include "walk.h"

/* Inputs may have any strides. */
PG_KERNEL(binary_fixed) {
    (void)space;
    const pg_fixed_binary *p = params;
    EACH_ROW(w, p) {
        for (ptrdiff_t i = 0; i < w.count; i++) {
            const int32_t a = element_at(operands[1], p->a.type, w.a + i * LAST_STRIDE(p->walk.a)) - p->a.zero_point;
            const int32_t b = element_at(operands[2], p->b.type, w.b + i * LAST_STRIDE(p->walk.b)) - p->b.zero_point;
            int32_t total;
            if (p->op == PG_MUL) {
                total = saturated((int64_t)a * b);
            } else {
                const int32_t first = scaled_by(a * (1 << p->headroom), p->a_multiplier);
                const int32_t second = scaled_by(b * (1 << p->headroom), p->b_multiplier);
                total = p->op == PG_ADD ? first + second : first - second;
            }
            store_steps(operands[0], &p->result, w.out + i, scaled_by(total, p->multiplier));
        }
    }
    return PG_OK;
}

/* The mean of `count` stored integers with ties away from the integer 0, as steps from the zero point. */
PG_INLINE int32_t stored_mean(int32_t steps, int32_t count, int32_t zero_point) {
    const int32_t sum = steps + count * zero_point;
    return (sum > 0 ? sum + count / 2 : sum - count / 2) / count - zero_point;
}

/* Over [line][pixel][channel]. Sums, means and requantization are pools too, with windows of other shapes. */
PG_KERNEL(pool_fixed) {
    (void)space;
    const pg_fixed_pool *p = params;
    const pg_window *w = &p->window;
    const pg_share share = pg_share_of(&p->split, w->out_height, task);
    const ptrdiff_t image = (ptrdiff_t)share.image * w->height * w->width;
    for (int32_t y = share.first; y < share.first + share.count; y++) {
        const tap_run down = taps_down(w, y, 0);
        for (int32_t x = 0; x < w->out_width; x++) {
            const tap_run across = taps_across(w, x, 0);
            const ptrdiff_t position = (ptrdiff_t)y * w->out_width + x;
            const ptrdiff_t out = ((ptrdiff_t)share.image * w->out_height * w->out_width + position) * p->channels;
            for (ptrdiff_t c = 0; c < p->channels; c++) {
                int32_t total = p->op == PG_MAXIMUM ? p->out.low : 0;
                EACH_TAP_OF(w, down, across) {
                    const int32_t steps =
                        element_at(operands[1], p->input.type, (image + pixel) * p->channels + c) - p->input.zero_point;
                    total = p->op != PG_MAXIMUM ? total + steps : steps > total ? steps : total;
                }
                if (p->op == PG_DIV)
                    total = stored_mean(total, ((const int32_t *)operands[2])[position], p->input.zero_point);
                if (p->op == PG_MUL) total = scaled_by(total, ((const pg_multiplier *)operands[2])[position]);
                store_steps(operands[0], &p->out, out + c, total);
            }
        }
    }
    return PG_OK;
}

/* 1 / (2 * half) of a fraction from 1/2 to 1, by Newton's method from 48/17 - 32/17 * half. It has 29 bits after
 * the point. */
static inline int32_t fixed_reciprocal(int32_t half) {
    int32_t estimate = 1515870810 + high_product(half, -1010580540);
    for (int i = 0; i < 3; i++) estimate += 4 * high_product(estimate, (1 << 29) - high_product(half, estimate));
    return saturated(2 * (int64_t)estimate);
}

/* Int8 to 256ths. The table holds each power as a fraction of 31 bits; they are added with 12 bits before the point. */
PG_KERNEL(softmax_fixed) {
    (void)space;
    const pg_fixed_softmax *p = params;
    const int32_t *powers = operands[2];
    EACH_SHARED(row, p->rows, p->share) {
        const int8_t *in = (const int8_t *)operands[1] + row * p->length;
        int8_t *out = (int8_t *)operands[0] + row * p->length;
        int32_t most = INT8_MIN, sum = 0, bits = 0;
        for (int32_t i = 0; i < p->length; i++) most = in[i] > most ? in[i] : most;
        for (int32_t i = 0; i < p->length; i++) sum += rounding_shift(powers[most - in[i]], 12);
        while (sum >> bits) bits++;
        const int32_t inverse = fixed_reciprocal(sum << (31 - bits));
        for (int32_t i = 0; i < p->length; i++) {
            const int32_t steps =
                bits + 3 > 31 ? 0 : rounding_shift(high_product(powers[most - in[i]], inverse), bits + 3);
            out[i] = (int8_t)(clamp_i32(steps, 0, 255) - 128);
        }
    }
    return PG_OK;
}

#endif
