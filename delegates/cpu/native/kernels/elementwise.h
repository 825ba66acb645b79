/* Float arithmetic, element by element. Rows are contiguous, or for an input of `binary` one value repeated. */
#ifndef PG_ELEMENTWISE_H
#define PG_ELEMENTWISE_H

#include "functions.h"
#include "steps.h"
#include "walk.h"

PG_KERNEL(unary) {
    (void)space;
    const pg_unary *p = params;
    EACH_ROW(w, p)
        apply_activation(&p->function, (char *)operands[0] + 4 * w.out, (const char *)operands[1] + 4 * w.a, w.count);
    return PG_OK;
}

PG_INLINE vf combine(const int op, vf a, vf b) {
    switch (op) {
    case PG_ADD: return a + b;
    case PG_SUB: return a - b;
    case PG_MUL: return a * b;
    case PG_DIV: return a / b;
    case PG_MAXIMUM: return vf_max_or_nan(a, b);
    case PG_MINIMUM: return vf_min_or_nan(a, b);
    default: return vf_if_less(vf_set(0), a, a, a * b);
    }
}

PG_INLINE void binary_rows(const pg_binary *p, void *const *operands, int32_t task, const int op) {
    const vf low = vf_set(p->low), high = vf_set(p->high);
    const ptrdiff_t a_moves = LAST_STRIDE(p->walk.a), b_moves = LAST_STRIDE(p->walk.b);
    EACH_ROW(w, p) {
        float *out = (float *)operands[0] + w.out;
        const float *a = (const float *)operands[1] + w.a, *b = (const float *)operands[2] + w.b;
        const vf first_a = vf_set(*a), first_b = vf_set(*b);
        if (PG_LANES > 1 && (op == PG_ADD || op == PG_MUL) && a_moves && b_moves) {
            EACH_VECTOR_BY_FOURS(w.count, {
                vf_write(out + i, vf_clamp(combine(op, vf_read(a + i, n), vf_read(b + i, n)), low, high), n);
            });
        } else {
            EACH_VECTOR(w.count, {
                const vf x = a_moves ? vf_read(a + i, n) : first_a;
                const vf y = b_moves ? vf_read(b + i, n) : first_b;
                vf_write(out + i, vf_clamp(combine(op, x, y), low, high), n);
            });
        }
    }
}

PG_KERNEL(binary) {
    (void)space;
    const pg_binary *p = params;
    switch (p->op) {
    case PG_ADD: binary_rows(p, operands, task, PG_ADD); break;
    case PG_MUL: binary_rows(p, operands, task, PG_MUL); break;
    case PG_SUB: binary_rows(p, operands, task, PG_SUB); break;
    case PG_PRELU: binary_rows(p, operands, task, PG_PRELU); break;
    default: binary_rows(p, operands, task, p->op);
    }
    return PG_OK;
}

PG_INLINE int affine_rows(const pg_affine *params, void *const *operands, int32_t task, const int rounds) {
    const pg_affine p = *params;
    const float *factor = operands[2], *offset = operands[3];
    const vu zero_point = (vu)vi_set(p.rounding.zero_point);
    vf seen = vf_set(0); /* Steps are finite, so their sum is NaN only if one is. */
    EACH_SHARED(row, p.rows, p.share) {
        const float *in = (const float *)operands[1] + row * p.in_row;
        char *out = (char *)operands[0] + row * p.length * (rounds ? 1 : 4);
        EACH_VECTOR(p.length, {
            const vf x = vf_read(in + i, n) * vf_read(factor + i, n) + vf_read(offset + i, n);
            if (rounds) {
                const vf steps = in_steps(&p.rounding, x);
                seen += steps;
                vi_write(out + i, (vi)((vu)vi_round(steps) + zero_point), PG_I8, n);
            } else {
                vf_write(out + 4 * i, vf_clamp(x, vf_set(p.low), vf_set(p.high)), n);
            }
        });
    }
    return rounds && any_nan(seen) ? PG_NOT_A_NUMBER : PG_OK;
}

/* A product and a sum for each channel, each rounded by itself: a batch norm that no convolution has absorbed, or the
 * scales of a tensor's channels on its way to int8. */
PG_KERNEL(affine) {
    (void)space;
    const pg_affine *p = params;
    return p->has_rounding ? affine_rows(p, operands, task, 1) : affine_rows(p, operands, task, 0);
}

#endif
