/* Elementwise kernels that read or write quantized values. Rows are as in `elementwise.h`. */
#ifndef PG_QUANTIZE_H
#define PG_QUANTIZE_H

#include <float.h>

#include "steps.h"
#include "walk.h"

/* As `vi_read` and `vi_write`, for PG_U8 too. */
PG_INLINE vi read_stored(const char *p, int type, int n) {
    return type == PG_U8 ? vi_read(p, PG_I8, n) & 255 : vi_read(p, type, n);
}
PG_INLINE void write_stored(char *p, vi q, int type, int n) { vi_write(p, q, type == PG_U8 ? PG_I8 : type, n); }

/* Any type of 32 bits or fewer, as floats. */
PG_INLINE vf read_numbers(const char *p, int type, vi zero_point, int n) {
    if (type == PG_F32) return vf_read(p, n);
    if (type == PG_I32) return vf_from_int(vi_from_bits(vf_read(p, n)));
    if (type != PG_F16) return vf_from_int(read_stored(p, type, n) - zero_point);
    char halves[2 * PG_LANES];
    if (n < PG_LANES) vi_store_i16(halves, vi_load_i16_n(p, n)), p = halves;
    return vf_load_f16(p);
}

PG_INLINE int rescale_rows(const pg_rescale *p, void *const *operands, int32_t task, const int in_type,
                           const int out_type) {
    const ptrdiff_t in_size = pg_type_size(in_type), out_size = pg_type_size(out_type);
    const vf multiplier = vf_set(p->multiplier), low = vf_set(p->low), high = vf_set(p->high);
    const vi in_zero_point = vi_set(p->in_zero_point), zero_point = vi_set(p->zero_point);
    vf seen = vf_set(0); /* Clamped values are finite, so their sum is NaN only if one is. */
    EACH_ROW(w, p) {
        char *out = (char *)operands[0] + w.out * out_size;
        const char *in = (const char *)operands[1] + w.a * in_size;
        ptrdiff_t done = 0;
#if PG_NARROWS
        for (; in_type == PG_F32 && out_type == PG_I8 && done + VECTOR_BYTES <= w.count; done += VECTOR_BYTES) {
            vf steps[4];
            PG_UNROLL for (int i = 0; i < 4; i++) steps[i] = vf_load(in + 4 * done + i * VECTOR_BYTES) * multiplier;
            const vf most = vf_max_or_nan(vf_max_or_nan(steps[0], steps[1]), vf_max_or_nan(steps[2], steps[3]));
            seen += vf_clamp(most, low, high);
            vi_store(out + done, narrow_steps(steps, p->low, p->high, p->zero_point));
        }
#endif
        EACH_VECTOR_FROM(done, w.count, {
            vf x = read_numbers(in + i * in_size, in_type, in_zero_point, n);
            if (out_type == PG_F32) {
                vf_write(out + 4 * i, x * multiplier, n);
            } else {
                x = vf_clamp(x * multiplier, low, high);
                if (in_type == PG_F32) seen += x;
                write_stored(out + i * out_size, (vi)((vu)vi_round(x) + (vu)zero_point), out_type, n);
            }
        });
    }
    return any_nan(seen) ? PG_NOT_A_NUMBER : PG_OK;
}

/* Quantizes, dequantizes, requantizes, or widens to float. */
PG_KERNEL(rescale) {
    (void)space;
    const pg_rescale *p = params;
    if (PG_LANES > 1 && p->in_type == PG_F32 && p->out_type == PG_I8)
        return rescale_rows(p, operands, task, PG_F32, PG_I8);
    if (PG_LANES > 1 && p->in_type == PG_I8 && p->out_type == PG_F32)
        return rescale_rows(p, operands, task, PG_I8, PG_F32);
    return rescale_rows(p, operands, task, p->in_type, p->out_type);
}

PG_KERNEL(lookup) {
    (void)space;
    const pg_lookup *p = params;
    const void *table = operands[2];
    EACH_ROW(w, p) {
        if (p->type == PG_I16) {
            int16_t *out = (int16_t *)operands[0] + w.out;
            const int16_t *in = (const int16_t *)operands[1] + w.a;
            for (ptrdiff_t i = 0; i < w.count; i++) out[i] = ((const int16_t *)table)[in[i] + 32768];
        } else {
            char *out = (char *)operands[0] + w.out;
            const char *in = (const char *)operands[1] + w.a;
            ptrdiff_t done = 0;
#if PG_NARROWS
            for (; done + VECTOR_BYTES <= w.count; done += VECTOR_BYTES) {
                vi bytes = vi_load(in + done);
                vi_lookup_bytes(table, &bytes, 1);
                vi_store(out + done, bytes);
            }
#endif
            for (ptrdiff_t i = done; i < w.count; i++) out[i] = ((const char *)table)[(int8_t)in[i] + 128];
        }
    }
    return PG_OK;
}

/* The sum of int16 values has up to 38 bits. With each multiplier cut into 11 low bits and the rest, the parts fit. */
PG_INLINE vi long_sum(const pg_sum *p, vi a, vi b) {
    const int32_t half = p->shift > 11 ? 1 << (p->shift - 12) : 0;
    const vi low = a * (p->a_multiplier & 2047) + b * (p->b_multiplier & 2047);
    const vi high = a * (p->a_multiplier >> 11) + b * (p->b_multiplier >> 11) + half + (low >> 11);
    return vi_min(vi_set(p->high), vi_max(vi_set(p->low), (high >> (p->shift - 11)) + p->zero_point));
}

#if PG_NARROWS
/* A vector of bytes from one of each input. */
PG_INLINE vi combine_bytes(const pg_binary *p, vi a, vi b, const int op) {
    vi x[4], y[4];
    vf steps[4];
    if (op == PG_MUL) {
        vi_widen(x, a, p->a_zero_point);
        vi_widen(y, b, p->b_zero_point);
        PG_UNROLL for (int i = 0; i < 4; i++) steps[i] = vf_from_int(x[i] * y[i]) * p->multiplier;
        return narrow_steps(steps, p->low, p->high, p->zero_point);
    }
    vi_widen(x, a, 0);
    vi_widen(y, b, 0);
    return narrow_sum(&p->sum, x, y);
}
#endif

PG_INLINE void quantized_rows(const pg_binary *params, void *const *operands, int32_t task, const int op,
                              const int type, const int out_type) {
    const pg_binary p = *params;
    const ptrdiff_t size = pg_type_size(type), out_size = pg_type_size(out_type);
    const ptrdiff_t a_moves = LAST_STRIDE(p.walk.a), b_moves = LAST_STRIDE(p.walk.b);
    EACH_ROW(w, params) {
        char *out = (char *)operands[0] + w.out * out_size;
        const char *a = (const char *)operands[1] + w.a * size, *b = (const char *)operands[2] + w.b * size;
        const vi first_a = vi_set(type == PG_I8 ? *(const int8_t *)a : *(const int16_t *)(const void *)a);
        const vi first_b = vi_set(type == PG_I8 ? *(const int8_t *)b : *(const int16_t *)(const void *)b);
        ptrdiff_t done = 0;
#if PG_NARROWS
        for (; type == PG_I8 && out_type == PG_I8 && a_moves && b_moves && done + VECTOR_BYTES <= w.count;
             done += VECTOR_BYTES)
            vi_store(out + done, combine_bytes(&p, vi_load(a + done), vi_load(b + done), op));
#endif
        EACH_VECTOR_FROM(done, w.count, {
            const vi x = a_moves ? vi_read(a + i * size, type, n) : first_a;
            const vi y = b_moves ? vi_read(b + i * size, type, n) : first_b;
            vi q;
            if (op == PG_MUL) {
                /* Both factors are exact as floats, so their product is rounded as the integer would be. */
                const vf product = vf_from_int(x - p.a_zero_point) * vf_from_int(y - p.b_zero_point);
                q = vi_round(vf_clamp(product * p.multiplier, vf_set(p.low), vf_set(p.high))) + p.zero_point;
            } else {
                q = type == PG_I8 ? quantized_sum(&p.sum, x, y)
                                  : long_sum(&p.sum, x - p.a_zero_point, y - p.b_zero_point);
            }
            vi_write(out + i * out_size, q, out_type, n);
        });
    }
}

PG_KERNEL(binary_quantized) {
    (void)space;
    const pg_binary *p = params;
    if (PG_LANES == 1 || p->type != PG_I8 || p->out_type != PG_I8)
        quantized_rows(p, operands, task, p->op, p->type, p->out_type);
    else if (p->op == PG_MUL) quantized_rows(p, operands, task, PG_MUL, PG_I8, PG_I8);
    else quantized_rows(p, operands, task, PG_ADD, PG_I8, PG_I8);
    return PG_OK;
}

/* The range of the numbers and zero: its length, which is not finite unless they all are, and its lower end. */
PG_INLINE float range_of(const float *in, ptrdiff_t length, float *low) {
    vf least[2] = {vf_set(0), vf_set(0)}, most[2] = {vf_set(0), vf_set(0)};
    vf poison[2] = {vf_set(0), vf_set(0)}; /* NaN once a number is not finite, where minima would lose a NaN. */
    EACH_VECTOR_BY_FOURS(length, {
        const vf x = vf_read(in + i, n);
        least[j % 2] = vf_min(x, least[j % 2]);
        most[j % 2] = vf_max(x, most[j % 2]);
        if (!PG_KEEPS_NAN) poison[j % 2] = vf_fma(x, vf_set(0), poison[j % 2]);
    });
    *low = -vf_largest(-vf_min(least[0], least[1]));
    return any_nan(poison[0] + poison[1]) ? NAN : vf_largest(vf_max(most[0], most[1])) - *low;
}

/* Quantizes each row to int8 over its own range. A row that is not finite gets a scale of NaN, which reaches the
 * results. */
PG_KERNEL(quantize_rows) {
    (void)space;
    const pg_quantize_rows *p = params;
    const ptrdiff_t length = p->length;
    EACH_SHARED(row, p->rows, p->share) {
        const float *in = (const float *)operands[1] + row * length;
        float low;
        const float span = range_of(in, length, &low);
        const int finite = span <= FLT_MAX;
        const float scale = !finite ? NAN : span / 255 < FLT_MIN ? 1 : span / 255, inverse = 1 / scale;
        const float zero_point = finite ? -128 - rintf(low * inverse) : 0;
        const vf bottom = vf_set(-128 - zero_point), top = vf_set(127 - zero_point);
        if (p->out_type == PG_F32) {
            float *out = (float *)operands[0] + row * length;
            EACH_VECTOR(length,
                        vf_write(out + i, vf_round(vf_clamp(vf_read(in + i, n) * inverse, bottom, top)) * scale, n));
            continue;
        }
        char *out = (char *)operands[0] + row * length;
        const vi offset = vi_set((int32_t)zero_point);
        ((pg_range *)operands[2])[row] = (pg_range){scale, (int32_t)zero_point};
        ptrdiff_t done = 0;
#if PG_NARROWS
        for (; done < (length & -VECTOR_BYTES); done += VECTOR_BYTES) {
            vi q[4];
            load_vectors(q, (const char *)(in + done), 4, 0);
            PG_UNROLL for (int i = 0; i < 4; i++) q[i] = vi_round(vf_from_bits(q[i]) * inverse);
            vi_store(out + done, vi_narrow(q[0], q[1], q[2], q[3], (int32_t)zero_point));
        }
#endif
        EACH_VECTOR_FROM(done, length, {
            const vf steps = vf_clamp(vf_read(in + i, n) * inverse, bottom, top);
            vi_write(out + i, vi_round(steps) + offset, PG_I8, n);
        });
    }
    return PG_OK;
}

#endif
