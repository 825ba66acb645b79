/* Vector primitives for AVX-512 F, BW, DQ and VL; `portable.h` says what each does. PG_VNNI adds the dot products. */
#ifndef PG_ISA_H
#define PG_ISA_H

#include <immintrin.h>

#include "../base.h"

#define PG_LANES 16
#define PG_PANEL 4
#define PG_ROWS 6
#define PG_NARROW_ROWS 8

#define PG_KEEP_IN_REGISTER(v) __asm__("" : "+v"(v))
#define PG_FORGET(x) __asm__ __volatile__("" : "+r"(x))

typedef float vf __attribute__((vector_size(64)));
typedef int32_t vi __attribute__((vector_size(64)));
typedef uint32_t vu __attribute__((vector_size(64)));

PG_INLINE __mmask16 first_lanes(int n) { return (__mmask16)((1u << n) - 1); }

PG_INLINE vf vf_set(float x) { return _mm512_set1_ps(x); }
PG_INLINE vi vi_set(int32_t x) { return (vi)_mm512_set1_epi32(x); }
PG_INLINE vf vf_load(const void *p) { return _mm512_loadu_ps(p); }
PG_INLINE vi vi_load(const void *p) { return (vi)_mm512_loadu_si512(p); }
PG_INLINE void vf_store(void *p, vf v) { _mm512_storeu_ps(p, v); }
PG_INLINE void vi_store(void *p, vi v) { _mm512_storeu_si512(p, (__m512i)v); }
PG_INLINE vf vf_load_n(const void *p, int n) { return _mm512_maskz_loadu_ps(first_lanes(n), p); }
PG_INLINE void vf_store_n(void *p, vf v, int n) { _mm512_mask_storeu_ps(p, first_lanes(n), v); }

PG_INLINE vi vi_load_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
PG_INLINE vi vi_load_i16(const void *p) { return (vi)_mm512_cvtepi16_epi32(_mm256_loadu_si256(p)); }
PG_INLINE void vi_store_i8(void *p, vi v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }
PG_INLINE void vi_store_i16(void *p, vi v) { _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)v)); }
PG_INLINE vi vi_load_i8_n(const void *p, int n) {
    return (vi)_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(first_lanes(n), p));
}
PG_INLINE vi vi_load_i16_n(const void *p, int n) {
    return (vi)_mm512_cvtepi16_epi32(_mm256_maskz_loadu_epi16(first_lanes(n), p));
}
PG_INLINE void vi_store_i8_n(void *p, vi v, int n) {
    _mm_mask_storeu_epi8(p, first_lanes(n), _mm512_cvtepi32_epi8((__m512i)v));
}
PG_INLINE void vi_store_i16_n(void *p, vi v, int n) {
    _mm256_mask_storeu_epi16(p, first_lanes(n), _mm512_cvtepi32_epi16((__m512i)v));
}

PG_INLINE vf vf_from_bits(vi v) { return (vf)v; }
PG_INLINE vi vi_from_bits(vf v) { return (vi)v; }
PG_INLINE vf vf_from_int(vi v) { return _mm512_cvtepi32_ps((__m512i)v); }
PG_INLINE vf vf_round(vf v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
PG_INLINE vi vi_round(vf v) { return (vi)_mm512_cvtps_epi32(v); }
PG_INLINE vf vf_load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
PG_INLINE void vf_store_f16(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

PG_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
PG_INLINE vf vf_sqrt(vf v) { return _mm512_sqrt_ps(v); }
PG_INLINE vf vf_min(vf bound, vf x) { return _mm512_min_ps(bound, x); }
PG_INLINE vf vf_max(vf bound, vf x) { return _mm512_max_ps(bound, x); }
PG_INLINE vi vi_min(vi a, vi b) { return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b); }
PG_INLINE vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
PG_INLINE vi vi_max_bytes(vi a, vi b) { return (vi)_mm512_max_epi8((__m512i)a, (__m512i)b); }
PG_INLINE vf vf_if_less(vf a, vf b, vf yes, vf no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}
PG_INLINE vf vf_if_nan(vf a, vf yes, vf no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q), no, yes);
}
PG_INLINE float vf_sum(vf v) { return _mm512_reduce_add_ps(v); }
PG_INLINE float vf_largest(vf v) { return _mm512_reduce_max_ps(v); }

/* The table is four registers: permute to the word that holds the entry, then shift its byte to the top. */
PG_INLINE vi vi_lookup_i8(const int8_t *table, vi index) {
    __m512i word = (__m512i)(index >> 2);
    __m512i low = _mm512_permutex2var_epi32((__m512i)vi_load(table), word, (__m512i)vi_load(table + 64));
    __m512i high = _mm512_permutex2var_epi32((__m512i)vi_load(table + 128), word, (__m512i)vi_load(table + 192));
    __m512i found = _mm512_mask_blend_epi32(_mm512_movepi32_mask((__m512i)index), high, low);
    return (vi)_mm512_rorv_epi32(found, (__m512i)((vu)(index + 1) << 3)) >> 24;
}

PG_INLINE vi vi_load_i8_pairs(const void *p) { return (vi)_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)); }

#include "x86_bytes.h"

/* Each quarter gets its four lanes of the four rows, and then transposes them. */
PG_INLINE vi vi_transpose_bytes(vi v) {
    const __m512i bytes = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    return (vi)_mm512_shuffle_epi8((__m512i)words_in_order((__m512i)v), bytes);
}

#include "x86_dot.h"

#endif
