/* Floats to halves, scaled so that no sum of their products with a layer's weights can overflow.
 *
 * With weights under 2^w and 2^6 steps to a sum, inputs are brought under 2^(9 - w). An exact sum is then under 2^15,
 * and its 64 roundings add less than 4%, where the largest half is 65,504. Scaling by a power of two changes no digit,
 * so results do not depend on how a layer is cut into strips, until numbers are so small that they are subnormal. */
#ifndef PG_HALF_SCALE_H
#define PG_HALF_SCALE_H

#include "common.h"

#define LARGEST_SUM_EXPONENT 15
#define HALF_STEPS_EXPONENT 6
_Static_assert(PG_HALF_STEPS == 1 << HALF_STEPS_EXPONENT, "the scale must allow for every step of a sum");

#define INFINITE_BITS 0x7f800000
#define MAGNITUDE_BITS INT32_MAX

PG_INLINE float power_of_two(int exponent) { return load_f32(&(int32_t){(exponent + 127) << 23}); }

PG_INLINE int32_t largest_lane(vi x) {
    int32_t lanes[PG_LANES], largest = 0;
    vi_store(lanes, x);
    for (int i = 0; i < PG_LANES; i++) largest = (int32_t)pg_max(largest, lanes[i]);
    return largest;
}

/* Magnitudes are ordered as their bits are, with infinity and NaN last. */
static inline int32_t largest_bits(const char *floats, ptrdiff_t count) {
    const ptrdiff_t whole = count / (8 * PG_LANES) * (8 * PG_LANES);
    const char *const rest = floats + 4 * whole;
    vi largest[2] = {vi_set(0), vi_set(0)};
    for (; floats != rest; floats += 8 * VECTOR_BYTES) PG_UNROLL for (int i = 0; i < 8; i++)
        largest[i % 2] = vi_max(largest[i % 2], vi_load(floats + i * VECTOR_BYTES) & MAGNITUDE_BITS);
    vi all = vi_max(largest[0], largest[1]);
    EACH_VECTOR(count - whole, all = vi_max(all, vi_from_bits(vf_read(rest + 4 * i, n)) & MAGNITUDE_BITS));
    return largest_lane(all);
}

static inline int32_t largest_finite_bits(const char *floats, ptrdiff_t count) {
    int32_t largest = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        const int32_t bits = load_i32(floats + 4 * i) & MAGNITUDE_BITS;
        if (bits < INFINITE_BITS && bits > largest) largest = bits;
    }
    return largest;
}

/* Gives the factor that undoes the scale. An infinity or a NaN stays one, and does not change the scale of the others.
 * It writes up to a vector too far, and may write over the floats. */
static inline float store_scaled_halves(char *to, const char *floats, ptrdiff_t count, int weight_exponent) {
    int32_t largest = largest_bits(floats, count);
    if (largest >= INFINITE_BITS) largest = largest_finite_bits(floats, count);
    const int exponent = (largest >> 23) - 126; /* All are under 2^exponent. */
    const int wanted = (int)pg_min(LARGEST_SUM_EXPONENT - HALF_STEPS_EXPONENT - weight_exponent, LARGEST_SUM_EXPONENT);
    const int shift = (int)pg_min(wanted - exponent, 126);
    const vf scale = vf_set(power_of_two(shift));
#ifdef PG_HALF_LANES
    for (; count >= 8 * PG_LANES; count -= 8 * PG_LANES, floats += 8 * VECTOR_BYTES, to += 4 * VECTOR_BYTES) {
        vf x[8];
        PG_UNROLL for (int i = 0; i < 8; i++) x[i] = vf_load(floats + i * VECTOR_BYTES) * scale;
        PG_UNROLL for (int i = 0; i < 4; i++) vf_store_f16_pair(to + i * VECTOR_BYTES, x[2 * i], x[2 * i + 1]);
    }
#endif
    EACH_VECTOR(count, vf_store_f16(to + 2 * i, vf_read(floats + 4 * i, n) * scale));
    return power_of_two(-shift);
}

#endif
