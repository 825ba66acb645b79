/* Arithmetic in steps of a quantized tensor, which epilogues and elementwise kernels share. */
#ifndef PG_STEPS_H
#define PG_STEPS_H

#include "common.h"

/* The sum of `a` and `b` before its zero point and its clamp. */
PG_INLINE vi sum_in_steps(const pg_sum *p, vi a, vi b) {
    const vu products = (vu)a * (uint32_t)p->a_multiplier + (vu)b * (uint32_t)p->b_multiplier;
    return (vi)(products + (uint32_t)p->offset) >> p->shift;
}

/* The quantized sum of `a` and `b`. */
PG_INLINE vi quantized_sum(const pg_sum *p, vi a, vi b) {
    return vi_min(vi_set(p->high), vi_max(vi_set(p->low), sum_in_steps(p, a, b) + p->zero_point));
}

#if PG_NARROWS
/* The same for four vectors, as int8. */
PG_INLINE vi narrow_sum(const pg_sum *p, const vi *a, const vi *b) {
    vi steps[4];
    PG_UNROLL for (int i = 0; i < 4; i++) steps[i] = sum_in_steps(p, a[i], b[i]);
    return vi_clamp_bytes(vi_narrow(steps[0], steps[1], steps[2], steps[3], p->zero_point), p->low, p->high);
}

/* Four vectors of steps as int8, clamped to `low` and `high` steps. */
PG_INLINE vi narrow_steps(const vf *x, float low, float high, int32_t zero_point) {
    vi steps[4];
    PG_UNROLL for (int i = 0; i < 4; i++) steps[i] = vi_round(PG_ROUNDS_ANY ? x[i] : vf_min(vf_set(high), x[i]));
    const vi bytes = vi_narrow(steps[0], steps[1], steps[2], steps[3], zero_point);
    return vi_clamp_bytes(bytes, (int32_t)low + zero_point, (int32_t)high + zero_point);
}
#endif

/* Real numbers as steps, clamped but not yet rounded. */
PG_INLINE vf in_steps(const pg_rounding *how, vf x) {
    return vf_clamp(x * how->multiplier, vf_set(how->low), vf_set(how->high));
}

#endif
