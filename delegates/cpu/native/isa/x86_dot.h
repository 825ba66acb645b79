/* Integer dot products on x86, for either vector width.
 *
 * Without VNNI, bytes are widened to int16 first: `vpmaddubsw` would be quicker on some cores, but it saturates. */
#ifndef PG_X86_DOT_H
#define PG_X86_DOT_H

#if PG_LANES == 16
#define X86_MULTIPLY(a, b) _mm512_madd_epi16((__m512i)a, (__m512i)b)
#define X86_VNNI(name, sum, a, b) _mm512_##name##_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#else
#define X86_MULTIPLY(a, b) _mm256_madd_epi16((__m256i)a, (__m256i)b)
#define X86_VNNI(name, sum, a, b) _mm256_##name##_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
#endif

#ifdef PG_VNNI
#define PG_DOT 4
#define PG_DOT_OFFSET 128
PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) { return (vi)X86_VNNI(dpwssd, sum, a, b); }
PG_INLINE vi vi_dot_bytes(vi sum, vi a, vi b) { return (vi)X86_VNNI(dpbusd, sum, a, b); }
#else
#define PG_DOT 0
PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) { return (vi)((vu)sum + (vu)X86_MULTIPLY(a, b)); }
#endif

#endif
