/* What all kernels share. Include one header of isa/ first. */
#ifndef PG_COMMON_H
#define PG_COMMON_H

#include <math.h>

#include "../layout.h"

#define VECTOR_BYTES (4 * PG_LANES)

#ifndef PG_NARROWS
#define PG_NARROWS 0
#endif
#ifndef PG_FORGET
#define PG_FORGET(x) (void)(x)
#endif

#define TILING ((pg_tiling){PG_LANES, PG_PANEL, PG_DOT})

#define PG_KERNEL(name) PG_SHARED int name(const void *params, void *const *operands, char *space, int32_t task)

/* A layer's numbers for each output channel are stored as [vector][field][lane]. */
enum { BIAS, SCALE, WEIGHT_SUM, REAL_BIAS, HIGH_BIAS = WEIGHT_SUM };

/* A layer that rounds floats has a second such array after the first, with these fields. */
enum { FACTOR, OFFSET };

PG_INLINE const char *channel_field(const char *channels, ptrdiff_t vector, int field) {
    return channels + (vector * PG_CHANNEL_FIELDS + field) * VECTOR_BYTES;
}

PG_INLINE float load_f32(const void *p) { float x; memcpy(&x, p, sizeof x); return x; }
PG_INLINE int32_t load_i32(const void *p) { int32_t x; memcpy(&x, p, sizeof x); return x; }
PG_INLINE int lanes_left(ptrdiff_t count) { return count < PG_LANES ? (int)count : PG_LANES; }

/* The signed low half of each byte that `vi_load_i8` has loaded. */
PG_INLINE vi low_nibbles(vi bytes) { return (vi)((vu)bytes << 28) >> 28; }

PG_INLINE vf vf_clamp(vf x, vf low, vf high) { return vf_min(high, vf_max(low, x)); }
PG_INLINE vf vf_abs(vf x) { return vf_from_bits(vi_from_bits(x) & INT32_MAX); }
PG_INLINE vf vf_max_or_nan(vf a, vf b) { return vf_if_nan(a, a, vf_max(a, b)); }
PG_INLINE vf vf_min_or_nan(vf a, vf b) { return vf_if_nan(a, a, vf_min(a, b)); }

/* The first `n` lanes, without the cost of a mask where they are all. */
PG_INLINE vf vf_read(const void *p, int n) { return n == PG_LANES ? vf_load(p) : vf_load_n(p, n); }
PG_INLINE void vf_write(void *p, vf v, int n) { n == PG_LANES ? vf_store(p, v) : vf_store_n(p, v, n); }

/* The same for quantized values, of type PG_I8 or PG_I16. */
PG_INLINE vi vi_read(const void *p, int type, int n) {
    if (n == PG_LANES) return type == PG_I8 ? vi_load_i8(p) : vi_load_i16(p);
    return type == PG_I8 ? vi_load_i8_n(p, n) : vi_load_i16_n(p, n);
}

PG_INLINE void vi_write(void *p, vi v, int type, int n) {
    if (n == PG_LANES) type == PG_I8 ? vi_store_i8(p, v) : vi_store_i16(p, v);
    else type == PG_I8 ? vi_store_i8_n(p, v, n) : vi_store_i16_n(p, v, n);
}

/* Runs the statement for each vector of `count` elements, with its first index in `i` and its length in `n`. The
 * statement is written out twice, so that `n` is a constant in the loop. */
#define EACH_VECTOR(count, ...)                                                                                        \
    do {                                                                                                               \
        const ptrdiff_t total_ = (count);                                                                              \
        ptrdiff_t i = 0;                                                                                               \
        for (; i + PG_LANES <= total_; i += PG_LANES) {                                                                \
            const int n = PG_LANES;                                                                                    \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
        if (PG_LANES > 1 && i < total_) {                                                                              \
            const int n = (int)(total_ - i);                                                                           \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
    } while (0)

/* The quantized sum of `a` and `b`. */
PG_INLINE vi quantized_sum(const pg_sum *p, vi a, vi b) {
    vi scaled = (vi)((vu)a * (uint32_t)p->a_multiplier + (vu)b * (uint32_t)p->b_multiplier + (uint32_t)p->offset);
    return vi_min(vi_set(p->high), vi_max(vi_set(p->low), (scaled >> p->shift) + p->zero_point));
}

PG_INLINE vf in_steps(const pg_rounding *how, vf x) {
    return vf_clamp(x * how->multiplier, vf_set(how->low), vf_set(how->high));
}

PG_INLINE int any_nan(vf x) { return vf_sum(vf_if_nan(x, vf_set(1), vf_set(0))) != 0; }

#endif
