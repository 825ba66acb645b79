/* What all kernels share. Include one header of isa/ first. */
#ifndef PG_COMMON_H
#define PG_COMMON_H

#include <math.h>

#include "../layout.h"
#include "loops.h"

#define VECTOR_BYTES (4 * PG_LANES)

/* What a set may leave undefined. `isa/portable.h` says what each means. */
#ifndef PG_NARROWS
#define PG_NARROWS 0
#endif
#ifndef PG_ROUNDS_ANY
#define PG_ROUNDS_ANY 0
#endif
#ifndef PG_MAY_BE_UNSIGNED
#define PG_MAY_BE_UNSIGNED 0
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

#define TILING ((pg_tiling){PG_LANES, PG_PANEL, PG_DOT})

#define PG_KERNEL(name) PG_SHARED int name(const void *params, void *const *operands, char *space, int32_t task)

PG_INLINE float load_f32(const void *p) {
    float x;
    memcpy(&x, p, sizeof x);
    return x;
}

PG_INLINE int32_t load_i32(const void *p) {
    int32_t x;
    memcpy(&x, p, sizeof x);
    return x;
}

PG_INLINE int lanes_left(ptrdiff_t count) { return count < PG_LANES ? (int)count : PG_LANES; }

/* A pointer moved on, perhaps past its buffer, and hidden from the compiler's own plans for it. */
PG_INLINE const char *advanced(const char *pointer, ptrdiff_t bytes) {
    pointer = (const char *)((uintptr_t)pointer + (uintptr_t)bytes);
    PG_FORGET(pointer);
    return pointer;
}

/* Asks for bytes that will soon be read, and that no loop has read since the last run. They need not exist. */
PG_INLINE void prefetch_bytes(const char *base, ptrdiff_t offset, ptrdiff_t bytes) {
    for (ptrdiff_t i = 0; i < bytes; i += PG_CACHE_LINE) PG_PREFETCH((uintptr_t)base + (uintptr_t)(offset + i));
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
PG_INLINE char *vf_store_and_step(char *p, ptrdiff_t step, vf v) {
    vf_store(p, v);
    return (char *)advanced(p, step);
}
#endif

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

PG_INLINE int any_nan(vf x) { return vf_sum(vf_if_nan(x, vf_set(1), vf_set(0))) != 0; }

#endif
