/* Integer dot products on x86, for either vector width.
 *
 * Without VNNI, bytes are widened to int16 first: `vpmaddubsw` would be quicker on some cores, but it saturates.
 * With nibbles for one factor it cannot, so those use it. */
#ifndef PG_X86_DOT_H
#define PG_X86_DOT_H

#include "x86_bytes.h"

#define X86_MULTIPLY(a, b) X86(madd_epi16)((x86_vector)a, (x86_vector)b)
#define X86_MULTIPLY_BYTES(a, b) X86(maddubs_epi16)((x86_vector)a, (x86_vector)b)
#if PG_LANES == 16
#define X86_VNNI(name, sum, a, b) _mm512_##name##_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#else
#define X86_VNNI(name, sum, a, b) _mm256_##name##_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
#endif

PG_INLINE vi vi_low_halves(vi bytes) { return bytes & 0x0f0f0f0f; }
PG_INLINE vi vi_high_halves(vi bytes) { return vi_low_halves((vi)((vu)bytes >> 4)); }

#ifdef PG_VNNI
#define PG_DOT 4
#define PG_DOT_OFFSET 128
PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) { return (vi)X86_VNNI(dpwssd, sum, a, b); }
PG_INLINE vi vi_dot_bytes(vi sum, vi a, vi b) { return (vi)X86_VNNI(dpbusd, sum, a, b); }
#else
#define PG_DOT 0
PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) { return (vi)((vu)sum + (vu)X86_MULTIPLY(a, b)); }

typedef uint16_t vs __attribute__((vector_size(4 * PG_LANES)));
PG_INLINE vs vs_zero(void) { return (vs){0}; }
PG_INLINE vi vs_total(vs sum) { return (vi)X86_MULTIPLY(sum, vi_set(0x10001)); }
/* Unless it is pinned, the compiler makes all of a block's products first, and spills them. */
PG_INLINE vs vs_dot_nibbles(vs sum, vi nibbles, vi bytes) {
    sum += (vs)X86_MULTIPLY_BYTES(nibbles, bytes);
    PG_KEEP_IN_REGISTER(sum);
    return sum;
}
#endif

#endif
