/* One element at a time, for any strides: rare functions, and the integer and bool arithmetic of masks and indices.
 * Integers wrap, as NumPy's do. */
#ifndef PG_SCALAR_H
#define PG_SCALAR_H

#include "walk.h"

static float sign_of(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
static float softplus(float x) { return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x))); }

/* In double, so that they are exact at powers with any C library. */
static float logarithm_2(float x) { return (float)log2(x); }
static float logarithm_10(float x) { return (float)log10(x); }

PG_KERNEL(unary_library) {
    (void)space;
    static float (*const functions[])(float) = {
        sign_of, truncf, expm1f, logf,   log1pf, sinf,   cosf,     tanf,        asinf,        acosf,
        atanf,   sinhf,  coshf,  asinhf, acoshf, atanhf, softplus, logarithm_2, logarithm_10,
    };
    const pg_unary *p = params;
    EACH_ROW(w, p) {
        for (ptrdiff_t i = 0; i < w.count; i++)
            ((float *)operands[0])[w.out + i] =
                functions[p->function.op - PG_SIGN](((const float *)operands[1])[w.a + i]);
    }
    return PG_OK;
}

PG_INLINE int64_t integer_at(const void *p, int type, ptrdiff_t i) {
    switch (type) {
    case PG_I64: return ((const int64_t *)p)[i];
    case PG_I32: return ((const int32_t *)p)[i];
    case PG_I16: return ((const int16_t *)p)[i];
    case PG_I8: return ((const int8_t *)p)[i];
    case PG_BOOL: return ((const uint8_t *)p)[i] != 0;
    case PG_LOW_I4: return ((((const uint8_t *)p)[i] & 15) ^ 8) - 8;
    case PG_HIGH_I4: return ((((const uint8_t *)p)[i] >> 4) ^ 8) - 8;
    default: return ((const uint8_t *)p)[i];
    }
}

PG_INLINE void set_integer(void *p, int type, ptrdiff_t i, int64_t x) {
    switch (type) {
    case PG_F32: ((float *)p)[i] = (float)x; break;
    case PG_I64: ((int64_t *)p)[i] = x; break;
    case PG_I32: ((uint32_t *)p)[i] = (uint32_t)x; break;
    case PG_I16: ((uint16_t *)p)[i] = (uint16_t)x; break;
    case PG_BOOL: ((uint8_t *)p)[i] = x != 0; break;
    default: ((uint8_t *)p)[i] = (uint8_t)x;
    }
}

#define COMPARISONS(a, b)                                                                                              \
    case PG_EQUAL: return a == b;                                                                                      \
    case PG_NOT_EQUAL: return a != b;                                                                                  \
    case PG_LESS: return a < b;                                                                                        \
    case PG_LESS_EQUAL: return a <= b;                                                                                 \
    case PG_GREATER: return a > b;                                                                                     \
    default: return a >= b

static inline int compare_floats(int op, float a, float b) {
    switch (op) { COMPARISONS(a, b); }
}

PG_INLINE int is_division(int op) { return op >= PG_FLOOR_DIV && op <= PG_FMOD; }

/* By anything but zero. The least integer divided by -1 wraps, where C would trap. */
static int64_t divide_integers(int op, int64_t a, int64_t b) {
    const int64_t quotient = b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b, rest = b == -1 ? 0 : a % b;
    const int lower = rest && (rest < 0) != (b < 0);
    return op == PG_TRUNC_DIV   ? quotient
           : op == PG_FMOD      ? rest
           : op == PG_FLOOR_DIV ? quotient - lower
           : lower              ? rest + b
                                : rest;
}

/* A floored quotient follows from the exact remainder, since a rounded one may already be the next whole number. */
static float combine_floats(int op, float a, float b) {
    if (!is_division(op)) return op == PG_POW ? powf(a, b) : atan2f(a, b);
    if (op == PG_TRUNC_DIV || (op == PG_FLOOR_DIV && b == 0)) return truncf(a / b);
    const float rest = fmodf(a, b);
    const int lower = rest != 0 && (rest < 0) != (b < 0);
    if (op != PG_FLOOR_DIV) return op == PG_MOD && lower ? rest + b : rest;
    const float near = (a - rest) / b - (float)lower, whole = floorf(near);
    return near - whole > 0.5f ? whole + 1 : whole;
}

/* A negative power is a fraction, which is cut to 0, of every base but 1 and -1. */
static int64_t power_of_integer(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (uint64_t factor = (uint64_t)base; exponent; exponent >>= 1, factor *= factor)
        if (exponent & 1) result *= factor;
    return (int64_t)result;
}

PG_SHARED int64_t combine_integers(int op, int64_t a, int64_t b) {
    switch (op) {
    case PG_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case PG_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case PG_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case PG_MAXIMUM: return pg_max(a, b);
    case PG_MINIMUM: return pg_min(a, b);
    case PG_PRELU: return a > 0 ? a : (int64_t)((uint64_t)a * (uint64_t)b);
    case PG_POW: return power_of_integer(a, b);
    case PG_AND: return a & b;
    case PG_OR: return a | b;
    case PG_XOR: return a ^ b;
    case PG_FLOOR_DIV: case PG_TRUNC_DIV: case PG_MOD: case PG_FMOD: return divide_integers(op, a, b);
    COMPARISONS(a, b);
    }
}

/* Attention masks are made so, and are large. */
PG_INLINE void both_true(uint8_t *out, const uint8_t *a, ptrdiff_t a_step, const uint8_t *b, ptrdiff_t b_step,
                         ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count; i++) out[i] = (a[i * a_step] != 0) & (b[i * b_step] != 0);
}

PG_KERNEL(binary_scalar) {
    (void)space;
    const pg_binary p = *(const pg_binary *)params;
    EACH_ROW(w, &p) {
        if (p.op == PG_AND && p.type == PG_BOOL && p.out_type == PG_BOOL) {
            both_true((uint8_t *)operands[0] + w.out, (const uint8_t *)operands[1] + w.a, LAST_STRIDE(p.walk.a),
                      (const uint8_t *)operands[2] + w.b, LAST_STRIDE(p.walk.b), w.count);
            continue;
        }
        for (ptrdiff_t i = 0; i < w.count; i++) {
            const ptrdiff_t a = w.a + i * LAST_STRIDE(p.walk.a), b = w.b + i * LAST_STRIDE(p.walk.b), out = w.out + i;
            if (p.type != PG_F32) {
                const int64_t second = integer_at(operands[2], p.type, b);
                if (!second && is_division(p.op)) return PG_DIVIDED_BY_ZERO;
                set_integer(operands[0], p.out_type, out,
                            combine_integers(p.op, integer_at(operands[1], p.type, a), second));
                continue;
            }
            const float x = ((const float *)operands[1])[a], y = ((const float *)operands[2])[b];
            if (p.out_type == PG_BOOL) {
                ((uint8_t *)operands[0])[out] = (uint8_t)compare_floats(p.op, x, y);
            } else {
                const float z = combine_floats(p.op, x, y);
                ((float *)operands[0])[out] = z < p.low ? p.low : z > p.high ? p.high : z;
            }
        }
    }
    return PG_OK;
}

PG_KERNEL(choose) {
    (void)space;
    const pg_copy p = *(const pg_copy *)params;
    const int type = p.size == 8 ? PG_I64 : p.size == 4 ? PG_I32 : p.size == 2 ? PG_I16 : PG_I8;
    EACH_ROW(w, &p) {
        for (ptrdiff_t i = 0; i < w.count; i++) {
            const int yes = ((const uint8_t *)operands[3])[w.c + i * LAST_STRIDE(p.walk.c)];
            const ptrdiff_t at = yes ? w.a + i * LAST_STRIDE(p.walk.a) : w.b + i * LAST_STRIDE(p.walk.b);
            set_integer(operands[0], type, w.out + i, integer_at(operands[yes ? 1 : 2], type, at));
        }
    }
    return PG_OK;
}

/* A float that no integer of the type is near has no defined result; here it gives the low bits of the least int64. */
PG_KERNEL(cast) {
    (void)space;
    const pg_rescale p = *(const pg_rescale *)params;
    EACH_ROW(w, &p) {
        for (ptrdiff_t i = 0; i < w.count; i++) {
            const ptrdiff_t in = w.a + i * LAST_STRIDE(p.walk.a), out = w.out + i * LAST_STRIDE(p.walk.out);
            if (p.in_type != PG_F32 && p.in_type != PG_F16) {
                set_integer(operands[0], p.out_type, out, integer_at(operands[1], p.in_type, in));
                continue;
            }
            const float x = p.in_type == PG_F32 ? ((const float *)operands[1])[in]
                                                : half_to_float(((const uint16_t *)operands[1])[in]);
            if (p.out_type == PG_F32) ((float *)operands[0])[out] = x;
            else if (p.out_type == PG_F16) ((uint16_t *)operands[0])[out] = float_to_half(x);
            else
                set_integer(operands[0], p.out_type, out,
                            p.out_type == PG_BOOL ? x != 0
                            : fabsf(x) < 0x1p63f  ? (int64_t)x
                                                  : INT64_MIN);
        }
    }
    return PG_OK;
}

/* Whether element `i` comes before `best` as the extreme. NaN comes before any number. */
PG_SHARED int beats(const void *in, int type, int op, ptrdiff_t i, ptrdiff_t best) {
    if (type != PG_F32)
        return (int)combine_integers(op == PG_ARGMAX ? PG_GREATER : PG_LESS, integer_at(in, type, i),
                                     integer_at(in, type, best));
    const float x = ((const float *)in)[i], y = ((const float *)in)[best];
    return y == y && !(op == PG_ARGMAX ? x <= y : x >= y);
}

static inline ptrdiff_t position_of_largest(const float *in, ptrdiff_t step, ptrdiff_t length) {
    ptrdiff_t best = 0;
    float most = *in;
    for (ptrdiff_t k = 1; k < length && most == most; k++)
        if (!(in[k * step] <= most)) best = k, most = in[k * step];
    return best;
}

/* Reductions of integers, and the position of an extreme. A task is `share` outputs. */
PG_KERNEL(reduce_scalar) {
    (void)space;
    const pg_reduce p = *(const pg_reduce *)params;
    EACH_SHARED(out, (int64_t)p.outer * p.inner, p.share) {
        const ptrdiff_t first = out / p.inner * p.length * p.inner + out % p.inner;
        int64_t result = p.op >= PG_ARGMAX ? 0 : integer_at(operands[1], p.type, first);
        if (p.op == PG_ARGMAX && p.type == PG_F32)
            result = position_of_largest((const float *)operands[1] + first, p.inner, p.length);
        else for (ptrdiff_t k = 1; k < p.length; k++) {
            const ptrdiff_t at = first + k * p.inner;
            if (p.op < PG_ARGMAX) result = combine_integers(p.op, result, integer_at(operands[1], p.type, at));
            else if (beats(operands[1], p.type, p.op, at, first + (ptrdiff_t)result * p.inner)) result = k;
        }
        set_integer(operands[0], p.out_type, out, result);
    }
    return PG_OK;
}

PG_INLINE float scattered_float(int op, float old, float update) {
    if (op == PG_ADD || op == PG_MUL) return op == PG_ADD ? old + update : old * update;
    const int keeps_old = old != old || (op == PG_MAXIMUM ? old > update : old < update);
    return keeps_old ? old : update;
}

/* One task, since rows may meet: they apply in order. A negative index counts from the end. */
PG_KERNEL(scatter) {
    (void)space, (void)task;
    const pg_scatter p = *(const pg_scatter *)params;
    const ptrdiff_t bytes = p.length * pg_type_size(p.type);
    for (ptrdiff_t row = 0; row < p.count; row++) {
        int64_t at = 0;
        for (int axis = 0; axis < p.depth; axis++) {
            const int64_t index = integer_at(operands[2], p.index_type, row * p.depth + axis), size = p.sizes[axis];
            if (index < -size || index >= size) return PG_BAD_INDEX;
            at = at * size + (index < 0 ? index + size : index);
        }
        void *out = (char *)operands[0] + (ptrdiff_t)at * bytes;
        const void *updates = (const char *)operands[1] + row * bytes;
        if (p.op == PG_REPLACE) memcpy(out, updates, (size_t)bytes);
        for (ptrdiff_t i = 0; p.op != PG_REPLACE && i < p.length; i++) {
            if (p.type == PG_F32)
                ((float *)out)[i] = scattered_float(p.op, ((float *)out)[i], ((const float *)updates)[i]);
            else
                set_integer(out, p.type, i,
                            combine_integers(p.op, integer_at(out, p.type, i), integer_at(updates, p.type, i)));
        }
    }
    return PG_OK;
}

/* Running sums along the middle axis. A task is `share` indices of the outer one. */
PG_KERNEL(cumsum) {
    (void)space;
    const pg_reduce p = *(const pg_reduce *)params;
    const ptrdiff_t size = (ptrdiff_t)p.length * p.inner;
    void *out = operands[0];
    EACH_SHARED(outer, p.outer, p.share) {
        for (ptrdiff_t i = outer * size, second = i + p.inner; i < (outer + 1) * size; i++) {
            if (p.type == PG_F32) {
                ((float *)out)[i] = ((const float *)operands[1])[i] + (i < second ? 0 : ((float *)out)[i - p.inner]);
            } else {
                const int64_t before = i < second ? 0 : integer_at(out, p.type, i - p.inner);
                set_integer(out, p.type, i, combine_integers(PG_ADD, before, integer_at(operands[1], p.type, i)));
            }
        }
    }
    return PG_OK;
}

#endif
