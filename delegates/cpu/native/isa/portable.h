/* Vector primitives in plain C11: a vector is one number.
 *
 * This header also states what every instruction set must offer. `vf`, `vi` and `vu` hold PG_LANES floats, signed and
 * unsigned 32-bit integers, and take C's arithmetic operators. No pointer needs any alignment. */
#ifndef PG_ISA_H
#define PG_ISA_H

#include <math.h>

#include "../base.h"

#define PG_LANES 1
#define PG_PANEL 4       /* Vectors across a matrix tile. */
#define PG_ROWS 3        /* Rows of a tile that is a whole panel wide. */
#define PG_NARROW_ROWS 4 /* Rows of a narrower tile. */
#define PG_DOT 0         /* Bytes that `vi_dot_bytes` sums into a lane; 0 where there is no such instruction. */

/* Stops the compiler from loading a value again for each instruction that uses it. */
#define PG_KEEP_IN_REGISTER(v) (void)(v)

typedef float vf;
typedef int32_t vi;
typedef uint32_t vu;

PG_INLINE vf vf_set(float x) { return x; }
PG_INLINE vi vi_set(int32_t x) { return x; }
PG_INLINE vf vf_load(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
PG_INLINE vi vi_load(const void *p) { vi v; memcpy(&v, p, sizeof v); return v; }
PG_INLINE void vf_store(void *p, vf v) { memcpy(p, &v, sizeof v); }
PG_INLINE void vi_store(void *p, vi v) { memcpy(p, &v, sizeof v); }

/* The first `n` lanes only, with 0 < n <= PG_LANES. A load sets the others to zero. */
PG_INLINE vf vf_load_n(const void *p, int n) { (void)n; return vf_load(p); }
PG_INLINE void vf_store_n(void *p, vf v, int n) { (void)n; vf_store(p, v); }

/* Narrow integers: loads extend the sign. A store of int8 keeps the low bits; one of int16 takes only what fits. */
PG_INLINE vi vi_load_i8(const void *p) { return *(const int8_t *)p; }
PG_INLINE vi vi_load_i16(const void *p) { int16_t v; memcpy(&v, p, sizeof v); return v; }
PG_INLINE void vi_store_i8(void *p, vi v) { *(uint8_t *)p = (uint8_t)v; }
PG_INLINE void vi_store_i16(void *p, vi v) { uint16_t low = (uint16_t)v; memcpy(p, &low, sizeof low); }
PG_INLINE vi vi_load_i8_n(const void *p, int n) { (void)n; return vi_load_i8(p); }
PG_INLINE vi vi_load_i16_n(const void *p, int n) { (void)n; return vi_load_i16(p); }
PG_INLINE void vi_store_i8_n(void *p, vi v, int n) { (void)n; vi_store_i8(p, v); }
PG_INLINE void vi_store_i16_n(void *p, vi v, int n) { (void)n; vi_store_i16(p, v); }

/* The same bits under the other type. */
PG_INLINE vf vf_from_bits(vi v) { return vf_load(&v); }
PG_INLINE vi vi_from_bits(vf v) { return vi_load(&v); }

/* Conversions round to nearest, ties to even. `vi_round` takes only values that fit; of NaN it makes any number. */
PG_INLINE vf vf_from_int(vi v) { return (float)v; }
PG_INLINE vf vf_round(vf v) { return rintf(v); }
PG_INLINE vi vi_round(vf v) { return v == v ? (int32_t)rintf(v) : 0; }
PG_INLINE vf vf_load_f16(const void *p) { return half_to_float((uint16_t)vi_load_i16(p)); }
PG_INLINE void vf_store_f16(void *p, vf v) { vi_store_i16(p, float_to_half(v)); }

/* a * b + c, fused or not. */
PG_INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
PG_INLINE vf vf_sqrt(vf v) { return sqrtf(v); }

/* A NaN in `x` comes through; one in `bound` may not. */
PG_INLINE vf vf_min(vf bound, vf x) { return bound < x ? bound : x; }
PG_INLINE vf vf_max(vf bound, vf x) { return bound > x ? bound : x; }
PG_INLINE vi vi_min(vi a, vi b) { return a < b ? a : b; }
PG_INLINE vi vi_max(vi a, vi b) { return a > b ? a : b; }

PG_INLINE vf vf_if_less(vf a, vf b, vf yes, vf no) { return a < b ? yes : no; }
PG_INLINE vf vf_if_nan(vf a, vf yes, vf no) { return a != a ? yes : no; }

/* Across the lanes. */
PG_INLINE float vf_sum(vf v) { return v; }
PG_INLINE float vf_largest(vf v) { return v; }

/* table[index + 128], for an index in -128..127. */
PG_INLINE vi vi_lookup_i8(const int8_t *table, vi index) { return table[index + 128]; }

/* A lane as two int16: 2 * PG_LANES bytes widened, and sum + a[0] * b[0] + a[1] * b[1], modulo 2^32. */
PG_INLINE vi vi_load_i8_pairs(const void *p) {
    const int16_t pair[2] = {((const int8_t *)p)[0], ((const int8_t *)p)[1]};
    return vi_load(pair);
}

PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    int16_t x[2], y[2];
    vi_store(x, a);
    vi_store(y, b);
    return (vi)((vu)sum + (vu)(x[0] * y[0]) + (vu)(x[1] * y[1]));
}

/* The low and the high four bits of each byte, unsigned. */
PG_INLINE vi vi_low_halves(vi bytes) { return bytes & 0x0f0f0f0f; }
PG_INLINE vi vi_high_halves(vi bytes) { return vi_low_halves((vi)((vu)bytes >> 4)); }

/* A set without PG_DOT offers short sums, `vs`. Each lane takes the four products of its nibbles, one to a byte, and
 * its signed bytes, which are not -128. Eight such steps cannot overflow. */
typedef int32_t vs;
PG_INLINE vs vs_zero(void) { return 0; }
PG_INLINE vi vs_total(vs sum) { return sum; }
PG_INLINE vs vs_dot_nibbles(vs sum, vi nibbles, vi bytes) {
    int8_t x[4], y[4];
    vi_store(x, nibbles);
    vi_store(y, bytes);
    return sum + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
}

/* A set with PG_DOT also offers:
 *   PG_DOT_OFFSET             what is added to activations for it: 128 if it takes them unsigned, or else 0;
 *   vi_dot_bytes(sum, a, b)   sum + the four products of a lane's activations in `a` and its weights in `b`;
 *   vi_transpose_bytes(v)     bytes as [4][lane] to [lane][4].
 *
 * A set of several lanes defines PG_NARROWS, and offers these on vectors of int8. Such a vector has four *words*, each
 * of which stands for a vector of integers:
 *   vi_narrow(a, b, c, d, z)  the four plus a zero point, saturated; `vi_widen` is the other way;
 *   vi_max_bytes, vi_clamp_bytes, and vi_lookup_bytes, which gives table[byte + 128];
 *   vi_load_words             four words that lie a step apart; `vi_store_word_and_step` stores one so;
 *   vi_store_words            one, two or four words that lie together, from a multiple of that count on.
 *
 * A set may also offer:
 *   PG_ROUNDS_ANY             that `vi_round` saturates;
 *   PG_MAY_BE_UNSIGNED        that it, or a set that borrows its loops, has a PG_DOT_OFFSET;
 *   PG_LOADED_AT_ONCE         4, with `vi_load_four`, which fills one of six banks of registers in one instruction;
 *   PG_STEPS                  `vf_store_and_step`, a store that gives its address moved on;
 *   PG_KEEPS_NAN              that every minimum and maximum lets any NaN through;
 *   PG_FORGET(x)              hides an integer's value, so that the compiler works out nothing from it in advance. */

#endif
