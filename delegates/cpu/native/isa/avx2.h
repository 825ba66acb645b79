/* Vector primitives for AVX2, FMA and F16C; `portable.h` says what each does. PG_VNNI adds the dot products. */
#ifndef PG_ISA_H
#define PG_ISA_H

#include <immintrin.h>

#include "../base.h"

#define PG_LANES 8
#define PG_PANEL 2
#define PG_ROWS 6
#define PG_NARROW_ROWS 8

#define PG_KEEP_IN_REGISTER(v) __asm__("" : "+x"(v))
#define PG_FORGET(x) __asm__ __volatile__("" : "+r"(x))

typedef float vf __attribute__((vector_size(32)));
typedef int32_t vi __attribute__((vector_size(32)));
typedef uint32_t vu __attribute__((vector_size(32)));

PG_INLINE __m256i first_lanes(int n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

PG_INLINE vf vf_set(float x) { return _mm256_set1_ps(x); }
PG_INLINE vi vi_set(int32_t x) { return (vi)_mm256_set1_epi32(x); }
PG_INLINE vf vf_load(const void *p) { return _mm256_loadu_ps(p); }
PG_INLINE vi vi_load(const void *p) { return (vi)_mm256_loadu_si256(p); }
PG_INLINE void vf_store(void *p, vf v) { _mm256_storeu_ps(p, v); }
PG_INLINE void vi_store(void *p, vi v) { _mm256_storeu_si256(p, (__m256i)v); }
PG_INLINE vf vf_load_n(const void *p, int n) { return _mm256_maskload_ps(p, first_lanes(n)); }
/* In pieces, since a masked store takes a dozen cycles on AMD's cores. */
PG_INLINE void vf_store_n(void *p, vf v, int n) {
    float *to = p;
    __m128 rest = _mm256_castps256_ps128(v);
    if (n >= 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1), to += 4;
    if (n == 8) _mm_storeu_ps(to, rest);
    if (n & 2) _mm_storeu_si64(to, _mm_castps_si128(rest)), rest = _mm_movehl_ps(rest, rest), to += 2;
    if (n & 1) _mm_store_ss(to, rest);
}

PG_INLINE vi vi_load_i8(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
PG_INLINE vi vi_load_i16(const void *p) { return (vi)_mm256_cvtepi16_epi32(_mm_loadu_si128(p)); }
PG_INLINE void vi_store_i8(void *p, vi v) {
    __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
PG_INLINE void vi_store_i16(void *p, vi v) {
    _mm_storeu_si128(p, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
}

#include "partial_lanes.h"

PG_INLINE vf vf_from_bits(vi v) { return (vf)v; }
PG_INLINE vi vi_from_bits(vf v) { return (vi)v; }
PG_INLINE vf vf_from_int(vi v) { return _mm256_cvtepi32_ps((__m256i)v); }
PG_INLINE vf vf_round(vf v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
PG_INLINE vi vi_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
PG_INLINE vf vf_load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
PG_INLINE void vf_store_f16(void *p, vf v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

PG_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
PG_INLINE vf vf_sqrt(vf v) { return _mm256_sqrt_ps(v); }
PG_INLINE vf vf_min(vf bound, vf x) { return _mm256_min_ps(bound, x); }
PG_INLINE vf vf_max(vf bound, vf x) { return _mm256_max_ps(bound, x); }
PG_INLINE vi vi_min(vi a, vi b) { return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b); }
PG_INLINE vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
PG_INLINE vi vi_max_bytes(vi a, vi b) { return (vi)_mm256_max_epi8((__m256i)a, (__m256i)b); }
PG_INLINE vf vf_if_less(vf a, vf b, vf yes, vf no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
PG_INLINE vf vf_if_nan(vf a, vf yes, vf no) { return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, a, _CMP_UNORD_Q)); }

PG_INLINE float vf_sum(vf v) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}
PG_INLINE float vf_largest(vf v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

/* Gathers the aligned word that holds the entry, so that nothing past the table is read. */
PG_INLINE vi vi_lookup_i8(const int8_t *table, vi index) {
    vu word = (vu)_mm256_i32gather_epi32((const void *)(table + 128), (__m256i)(index >> 2), 4);
    return (vi)(word << (vu)((~index & 3) << 3)) >> 24;
}

PG_INLINE vi vi_load_i8_pairs(const void *p) { return (vi)_mm256_cvtepi8_epi16(_mm_loadu_si128(p)); }

/* Each half gets its four lanes of the four rows, and then transposes them. */
PG_INLINE vi vi_transpose_bytes(vi v) {
    const vi words = {0, 2, 4, 6, 1, 3, 5, 7};
    const __m256i bytes =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    return (vi)_mm256_shuffle_epi8(_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)words), bytes);
}

#include "x86_bytes.h"
#include "x86_dot.h"

#endif
