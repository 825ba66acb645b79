/* Softmax and normalization along contiguous rows. The output may be the input. */
#ifndef PG_ROWS_H
#define PG_ROWS_H

#include "functions.h"
#include "walk.h"

/* `x` in the first `n` lanes, and `rest` in the others. */
PG_INLINE vf first_or(vf x, int n, float rest) {
    static const float lane[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return n == PG_LANES ? x : vf_if_less(vf_load(lane), vf_set((float)n), x, vf_set(rest));
}

/* It may miss a NaN, which the powers then show. */
PG_INLINE float largest_of(const float *in, ptrdiff_t length) {
    vf most = vf_set(-INFINITY);
    EACH_VECTOR(length, most = vf_max(first_or(vf_read(in + i, n), n, -INFINITY), most));
    return vf_largest(most);
}

/* The sum of e^(x - most), whose terms go to `out`. */
PG_SHARED float sum_of_powers(float *out, const float *in, ptrdiff_t length, float most) {
    float total = 0;
    for (ptrdiff_t start = 0; start < length; start += 256 * PG_LANES) {
        const ptrdiff_t end = (ptrdiff_t)pg_min(start + 256 * PG_LANES, length);
        ptrdiff_t done = start;
        vf sum = vf_set(0);
        for (; PG_LANES > 1 && done + 4 * PG_LANES <= end; done += 4 * PG_LANES) {
            vf powers[4];
            PG_UNROLL for (int v = 0; v < 4; v++) powers[v] = vf_load(in + done + v * PG_LANES) - most;
            PG_UNROLL for (int v = 0; v < 4; v += AT_ONCE) exp_of_negatives(powers + v, AT_ONCE);
            PG_UNROLL for (int v = 0; v < 4; v++) vf_store(out + done + v * PG_LANES, powers[v]);
            sum += (powers[0] + powers[1]) + (powers[2] + powers[3]);
        }
        EACH_VECTOR_FROM(done, end, {
            vf power = vf_read(in + i, n) - most;
            exp_of_negatives(&power, 1);
            power = first_or(power, n, 0);
            vf_write(out + i, power, n);
            sum += power;
        });
        total += vf_sum(sum);
    }
    return total;
}

/* The logarithm of that sum. The peak's own 1 stays out of it, which would swamp the rest of a nearly certain class. */
static inline float log_of_powers(const float *in, ptrdiff_t length, float most) {
    float others = 0, peaks = -1;
    for (ptrdiff_t start = 0; start < length; start += 256 * PG_LANES) {
        vf sum = vf_set(0), ones = sum;
        EACH_VECTOR((ptrdiff_t)pg_min(256 * PG_LANES, length - start), {
            const vf x = first_or(vf_read(in + start + i, n) - most, n, -INFINITY), power = vf_exp(x);
            sum += vf_if_less(x, vf_set(0), power, vf_set(0)), ones += vf_if_less(x, vf_set(0), vf_set(0), power);
        });
        others += vf_sum(sum), peaks += vf_sum(ones);
    }
    return log1pf(others + peaks);
}

PG_KERNEL(softmax_float) {
    (void)space;
    const pg_softmax *p = params;
    EACH_SHARED(row, p->rows, p->share) {
        const float *in = (const float *)operands[1] + row * p->length, most = largest_of(in, p->length);
        float *out = (float *)operands[0] + row * p->length;
        if (p->logarithm) {
            const float shift = log_of_powers(in, p->length, most);
            EACH_VECTOR(p->length, vf_write(out + i, vf_read(in + i, n) - most - shift, n));
        } else {
            const float inverse = 1 / sum_of_powers(out, in, p->length, most);
            EACH_VECTOR(p->length, vf_write(out + i, vf_read(out + i, n) * inverse, n));
        }
    }
    return PG_OK;
}

PG_INLINE int32_t stored_at(const void *p, int type, ptrdiff_t i) {
    return type == PG_I8 ? ((const int8_t *)p)[i] : ((const int16_t *)p)[i];
}

PG_KERNEL(softmax_quantized) {
    (void)space;
    const pg_softmax p = *(const pg_softmax *)params;
    const int32_t *powers = operands[2];
    const void *in = operands[1];
    void *out = operands[0];
    const int64_t unit = (int64_t)((uint64_t)(uint32_t)p.unit[1] << 32 | (uint32_t)p.unit[0]);
    EACH_SHARED(row, p.rows, p.share) {
        const ptrdiff_t first = row * p.length, end = first + p.length;
        int32_t most = INT16_MIN;
        int64_t sum = 0;
        for (ptrdiff_t i = first; i < end; i++) most = (int32_t)pg_max(most, stored_at(in, p.type, i));
        for (ptrdiff_t i = first; i < end; i++) sum += powers[most - stored_at(in, p.type, i)];
        const int64_t factor = unit / pg_max(sum, 1);
        for (ptrdiff_t i = first; i < end; i++) {
            const int64_t steps = (powers[most - stored_at(in, p.type, i)] * factor + (1LL << 31)) >> 32;
            const int64_t q = pg_clamp(steps + p.zero_point, p.low, p.high);
            if (p.out_type == PG_I8) ((int8_t *)out)[i] = (int8_t)q;
            else ((int16_t *)out)[i] = (int16_t)q;
        }
    }
    return PG_OK;
}

/* The mean of x - centre, or of its square. */
PG_INLINE float mean_of(const float *in, ptrdiff_t length, float centre, const int squared) {
    float total = 0;
    for (ptrdiff_t start = 0; start < length; start += 256 * PG_LANES) {
        vf sums[4] = {vf_set(0), vf_set(0), vf_set(0), vf_set(0)};
        EACH_VECTOR_BY_FOURS((ptrdiff_t)pg_min(256 * PG_LANES, length - start), {
            const vf x = first_or(vf_read(in + start + i, n) - centre, n, 0);
            sums[j] = squared ? vf_fma(x, x, sums[j]) : sums[j] + x;
        });
        total += vf_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total / (float)length;
}

/* Layer norm, or without `centre` RMS norm. */
PG_KERNEL(normalize) {
    (void)space;
    const pg_normalize p = *(const pg_normalize *)params;
    const float *weight = operands[2], *bias = operands[3];
    EACH_SHARED(row, p.rows, p.share) {
        const float *in = (const float *)operands[1] + row * p.length;
        float *out = (float *)operands[0] + row * p.length;
        const float mean = p.centre ? mean_of(in, p.length, 0, 0) : 0;
        const float inverse = 1 / sqrtf(mean_of(in, p.length, mean, 1) + p.epsilon);
#define NORMALIZED ((vf_read(in + i, n) - mean) * inverse)
        if (p.centre) {
            EACH_VECTOR_BY_FOURS(p.length, {
                vf_write(out + i, vf_fma(NORMALIZED, vf_read(weight + i, n), vf_read(bias + i, n)), n);
            });
        } else {
            EACH_VECTOR(p.length, {
                vf_write(out + i, vf_fma(NORMALIZED, vf_read(weight + i, n), vf_set(0)), n);
            });
        }
#undef NORMALIZED
    }
    return PG_OK;
}

#endif
