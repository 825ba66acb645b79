/* The few things that C11 cannot say, with a plain meaning where the compiler has none. */
#ifndef PG_BASE_H
#define PG_BASE_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#define PG_INLINE static inline __attribute__((always_inline, unused))
#define PG_UNROLL _Pragma("GCC unroll 32")
#elif defined(__GNUC__)
#define PG_INLINE static inline __attribute__((unused))
#define PG_UNROLL
#else
#define PG_INLINE static inline
#define PG_UNROLL
#endif

/* PG_SHARED marks a function of a header that is too long to copy into its callers, and that some includers leave
 * unused. PG_PREFETCH asks for an address to be brought to the second-level cache; it never faults. */
#ifdef __GNUC__
#define PG_MAYBE_UNUSED __attribute__((unused))
#define PG_SHARED static __attribute__((noinline, unused))
#define PG_PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#define PG_MAYBE_UNUSED
#define PG_SHARED static
#define PG_PREFETCH(address) (void)(address)
#endif

PG_INLINE float half_to_float(uint16_t half) {
    const uint32_t rest = half & 0x7fffu, bits = rest >= 0x7c00 ? rest << 13 | 0x7f800000 : (rest << 13) + (112u << 23);
    float size = (float)rest * 0x1p-24f;
    if (rest >= 0x400) memcpy(&size, &bits, sizeof size);
    return half & 0x8000 ? -size : size;
}

/* Rounds to nearest, ties to even. */
PG_INLINE uint16_t float_to_half(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size >= 0x47800000) return (uint16_t)(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (size < 0x38800000) return (uint16_t)(sign | (uint32_t)rintf(fabsf(x) * 0x1p24f));
    return (uint16_t)(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13);
}

#endif
