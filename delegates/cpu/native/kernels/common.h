/* What all kernels share. Include one header of isa/ first. */
#ifndef PG_COMMON_H
#define PG_COMMON_H

#include <math.h>

#include "../layout.h"

#define VECTOR_BYTES (4 * PG_LANES)

#ifndef PG_NARROWS
#define PG_NARROWS 0
#endif
#ifndef PG_LOADED_AT_ONCE
#define PG_LOADED_AT_ONCE 1
#endif
#ifndef PG_KEEPS_NAN
#define PG_KEEPS_NAN 0
#endif
#ifndef PG_FORGET
#define PG_FORGET(x) (void)(x)
#endif

/* Sets that differ only in their dot products have one copy of the largest loops that use none. The set without dot
 * products lends them, under names that start with its own, PG_FAMILY. The C export has one set, and keeps all static. */
#if defined(PG_FAMILY) && !defined(PG_WITHOUT_TABLES)
#define LENT
#define JOINED(family, name) family##_##name
#define NAME_IN(family, name) JOINED(family, name)
#define float_sweeps NAME_IN(PG_FAMILY, floats)
#define pair_sweeps NAME_IN(PG_FAMILY, pairs)
#define float_filter_for NAME_IN(PG_FAMILY, filter_for)
#define activate_vectors NAME_IN(PG_FAMILY, activate)
#if PG_DOT
#define BORROWS 1
#endif
#else
#define LENT PG_MAYBE_UNUSED static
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

/* A pointer moved on, perhaps past its buffer, and hidden from the compiler's own plans for it. */
PG_INLINE const char *advanced(const char *pointer, ptrdiff_t bytes) {
    pointer = (const char *)((uintptr_t)pointer + (uintptr_t)bytes);
    PG_FORGET(pointer);
    return pointer;
}

/* Loads `count` vectors that lie together, and gives the address after them. Vectors that are needed at the same time
 * should be of different banks: each four are of one, from `bank` on. */
PG_INLINE const char *load_vectors(vi *x, const char *p, const int count, const int bank) {
    const int fours = PG_LOADED_AT_ONCE == 4 ? count / 4 : 0;
#if PG_LOADED_AT_ONCE == 4
    PG_UNROLL for (int i = 0; i < fours; i++) p = vi_load_four(x + 4 * i, p, bank + i);
#endif
    (void)bank;
    PG_UNROLL for (int i = 4 * fours; i < count; i++, p += VECTOR_BYTES) x[i] = vi_load(p);
    return p;
}

#ifndef PG_STEPS
PG_INLINE char *vf_store_and_step(char *p, ptrdiff_t step, vf v) { return vf_store(p, v), (char *)advanced(p, step); }
#endif

/* Integer sums of one vector of channels, in steps of the output, or real if the output is. */
PG_INLINE vf scaled(vi sums, const char *channels) { return vf_from_int(sums) * vf_load(channel_field(channels, 0, SCALE)); }

/* The same for a row that was quantized dynamically. */
PG_INLINE vf dequantized(vi sums, pg_range range, const char *channels) {
    const vu offsets = (vu)vi_load(channel_field(channels, 0, WEIGHT_SUM)) * (uint32_t)range.zero_point;
    const vf products = vf_from_int((vi)((vu)sums - offsets)) * range.scale;
    return products * vf_load(channel_field(channels, 0, SCALE)) + vf_load(channel_field(channels, 0, REAL_BIAS));
}

/* The signed low half of each byte that `vi_load_i8` has loaded. */
PG_INLINE vi low_nibbles(vi bytes) { return (vi)((vu)bytes << 28) >> 28; }

PG_INLINE vf vf_clamp(vf x, vf low, vf high) { return vf_min(high, vf_max(low, x)); }
PG_INLINE vf vf_abs(vf x) { return vf_from_bits(vi_from_bits(x) & INT32_MAX); }
PG_INLINE vf vf_max_or_nan(vf a, vf b) { return PG_KEEPS_NAN ? vf_max(a, b) : vf_if_nan(a, a, vf_max(a, b)); }
PG_INLINE vf vf_min_or_nan(vf a, vf b) { return PG_KEEPS_NAN ? vf_min(a, b) : vf_if_nan(a, a, vf_min(a, b)); }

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

/* Runs the statement for each vector of the elements from `first` to `end`, with its first index in `i` and its length
 * in `n`. The statement is written out twice, so that `n` is a constant in the loop. */
#define EACH_VECTOR_FROM(first, end, ...)                                                                              \
    do {                                                                                                               \
        const ptrdiff_t total_ = (end);                                                                                \
        ptrdiff_t i = (first);                                                                                         \
        for (const ptrdiff_t last_ = total_ - PG_LANES; i <= last_; i += PG_LANES) {                                   \
            const int n = PG_LANES;                                                                                    \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
        if (PG_LANES > 1 && i < total_) {                                                                              \
            const int n = (int)(total_ - i);                                                                           \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
    } while (0)
#define EACH_VECTOR(count, ...) EACH_VECTOR_FROM(0, count, __VA_ARGS__)

/* The same, four vectors to a turn, for a statement so short that the loop would cost as much. `j` counts the four, so
 * that each can have a total of its own and need not wait for the last. */
#define EACH_VECTOR_BY_FOURS(count, ...)                                                                               \
    do {                                                                                                               \
        const ptrdiff_t count_ = (count), fours_ = PG_LANES > 1 ? count_ & -(4 * PG_LANES) : 0;                        \
        for (ptrdiff_t first_ = 0; first_ < fours_; first_ += 4 * PG_LANES) {                                          \
            PG_UNROLL for (int j = 0; j < 4; j++) {                                                                    \
                const ptrdiff_t i = first_ + j * PG_LANES;                                                             \
                const int n = PG_LANES;                                                                                \
                __VA_ARGS__;                                                                                           \
            }                                                                                                          \
        }                                                                                                              \
        PG_MAYBE_UNUSED const int j = 0;                                                                               \
        EACH_VECTOR_FROM(fours_, count_, __VA_ARGS__);                                                                 \
    } while (0)

PG_INLINE vi sum_in_steps(const pg_sum *p, vi a, vi b) {
    return (vi)((vu)a * (uint32_t)p->a_multiplier + (vu)b * (uint32_t)p->b_multiplier + (uint32_t)p->offset) >> p->shift;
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
    const vi bytes = vi_narrow(vi_round(x[0]), vi_round(x[1]), vi_round(x[2]), vi_round(x[3]), zero_point);
    return vi_clamp_bytes(bytes, (int32_t)low + zero_point, (int32_t)high + zero_point);
}
#endif

PG_INLINE vf in_steps(const pg_rounding *how, vf x) {
    return vf_clamp(x * how->multiplier, vf_set(how->low), vf_set(how->high));
}

PG_INLINE int any_nan(vf x) { return vf_sum(vf_if_nan(x, vf_set(1), vf_set(0))) != 0; }

#endif
