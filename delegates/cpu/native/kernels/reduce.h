/* Reductions over the middle axis of [outer][length][inner]: vectors run along `inner`, or along `length` if that is 1.
 * A task is `share` vectors of the output. */
#ifndef PG_REDUCE_H
#define PG_REDUCE_H

#include "walk.h"

PG_INLINE vf fold(const int op, vf total, vf x) {
    return op == PG_ADD       ? total + x
           : op == PG_MUL     ? total * x
           : op == PG_MAXIMUM ? vf_max_or_nan(x, total)
                              : vf_min_or_nan(x, total);
}

PG_INLINE float neutral(int op) {
    return op == PG_ADD ? 0 : op == PG_MUL ? 1 : op == PG_MAXIMUM ? -INFINITY : INFINITY;
}

/* Folds `count` vectors that lie `step` floats apart. Long runs are halved, so that a sum keeps its small terms. */
PG_SHARED vf fold_vectors(int op, const float *in, ptrdiff_t step, ptrdiff_t count, int n) {
    if (count > 256) {
        const ptrdiff_t half = count / 2;
        return fold(op, fold_vectors(op, in, step, half, n), fold_vectors(op, in + half * step, step, count - half, n));
    }
    vf total = vf_set(neutral(op)), other = total;
    ptrdiff_t i = 0;
    if (op == PG_ADD)
        for (; i + 2 <= count; i += 2) total += vf_read(in + i * step, n), other += vf_read(in + (i + 1) * step, n);
    for (; i < count; i++) total = fold(op, total, vf_read(in + i * step, n));
    return fold(op, total, other);
}

static inline vf fold_row(int op, const float *in, ptrdiff_t count) {
    float lanes[PG_LANES];
    const ptrdiff_t whole = count / PG_LANES;
    vf total = vf_set(neutral(op));
    if (whole) {
        const vf folded = fold_vectors(op, in, PG_LANES, whole, PG_LANES);
        vf_store(lanes, folded);
        if (op == PG_ADD) total = vf_set(vf_sum(folded));
        else for (int i = 0; i < PG_LANES; i++) total = fold(op, total, vf_set(lanes[i]));
    }
    for (ptrdiff_t i = whole * PG_LANES; i < count; i++) total = fold(op, total, vf_set(in[i]));
    return total;
}

PG_KERNEL(reduce_float) {
    (void)space;
    const pg_reduce *p = params;
    const ptrdiff_t inner = p->inner, vectors = (ptrdiff_t)pg_divide_up(inner, PG_LANES);
    EACH_SHARED(unit, p->outer * vectors, p->share) {
        const ptrdiff_t outer = vectors == 1 ? unit : unit / vectors, i = (unit - outer * vectors) * PG_LANES;
        const float *in = (const float *)operands[1] + outer * p->length * inner + i;
        const int n = lanes_left(inner - i);
        const vf total = inner == 1 ? fold_row(p->op, in, p->length) : fold_vectors(p->op, in, inner, p->length, n);
        vf_write((float *)operands[0] + outer * inner + i, total / p->scale, n);
    }
    return PG_OK;
}

/* Of `count` vectors of int8 that lie `step` bytes apart. */
PG_INLINE vi sum_bytes(const char *in, ptrdiff_t step, ptrdiff_t count) {
    vi sum = vi_set(0);
#if PG_NARROWS && PG_LANES == 4 /* Wider vectors are widened as they are loaded. */
    for (vi four = sum; count >= 4; count -= 4) {
        in = vi_load_words(&four, in, step);
        sum = vi_add_words(sum, four);
    }
#endif
    for (ptrdiff_t k = 0; k < count; k++) sum += vi_load_i8(in + k * step);
    return sum;
}

PG_KERNEL(reduce_quantized) {
    (void)space;
    const pg_reduce *p = params;
    const ptrdiff_t inner = p->inner, vectors = (ptrdiff_t)pg_divide_up(inner, PG_LANES), size = pg_type_size(p->type);
    EACH_SHARED(unit, p->outer * vectors, p->share) {
        const ptrdiff_t outer = unit / vectors, i = unit % vectors * PG_LANES;
        const char *in = (const char *)operands[1] + (outer * p->length * inner + i) * size;
        const int n = lanes_left(inner - i);
        vi sum = vi_set(-p->in_zero_point * p->length);
        if (n == PG_LANES && p->type == PG_I8) sum += sum_bytes(in, inner, p->length);
        else for (ptrdiff_t k = 0; k < p->length; k++) sum += vi_read(in + k * inner * size, p->type, n);
        const vi q = vi_round(vf_clamp(vf_from_int(sum) * p->scale, vf_set(p->low), vf_set(p->high))) + p->zero_point;
        vi_write((char *)operands[0] + (outer * inner + i) * pg_type_size(p->out_type), q, p->out_type, n);
    }
    return PG_OK;
}

#endif
