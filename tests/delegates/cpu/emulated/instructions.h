/* The AVX-512 and VNNI instructions that the kernels use, lane by lane in plain C, as Intel's manual defines them.
 * With this first, the real `isa/` headers and kernels compile for a processor that has only AVX2. */
#include <float.h>
#include <immintrin.h>
#include <math.h>

#include "sets.h"

typedef union {
    __m512 ps;
    __m512i si;
    __m256i half, halves[2];
    __m128i quarter, quarters[4];
    float f[16];
    int32_t d[16];
    uint32_t u[16];
    int16_t w[32];
    int8_t b[64];
} zmm;

static inline zmm from_ps(__m512 x) { return (zmm){.ps = x}; }
static inline zmm from_si(__m512i x) { return (zmm){.si = x}; }
static inline zmm from_half(__m256i x) { return (zmm){.halves = {x}}; }
static inline zmm from_quarter(__m128i x) { return (zmm){.quarter = x}; }
#define ZMM(x) _Generic((x), __m512: from_ps, __m512i: from_si, __m256i: from_half, __m128i: from_quarter)(x)

/* A register whose lane `i` of the given field is the expression, in which the operands are `a`, `b` and `c`. */
#define LANES3(field, count, x, y, z, ...)                                                                             \
    ({                                                                                                                 \
        const zmm given_[] = {ZMM(x), ZMM(y), ZMM(z)}, a = given_[0], b = given_[1], c = given_[2];                    \
        zmm made_ = {0};                                                                                               \
        for (int i = 0; i < (count); i++) made_.field[i] = (__VA_ARGS__);                                              \
        (void)a, (void)b, (void)c, made_;                                                                              \
    })
#define LANES2(field, count, x, y, ...) LANES3(field, count, x, y, (__m512i){0}, __VA_ARGS__)
#define LANES(field, count, x, ...) LANES2(field, count, x, (__m512i){0}, __VA_ARGS__)

static inline zmm load(const void *p, unsigned mask, int size) {
    zmm r = {0};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) memcpy(r.b + i * size, (const char *)p + i * size, (size_t)size);
    return r;
}

static inline void store(void *p, unsigned mask, int size, zmm r) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) memcpy((char *)p + i * size, r.b + i * size, (size_t)size);
}

static inline __mmask16 signs(zmm r) {
    unsigned mask = 0;
    for (int i = 0; i < 16; i++) mask |= (r.u[i] >> 31) << i;
    return (__mmask16)mask;
}

static inline __mmask64 byte_signs(zmm r) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) mask |= (uint64_t)(r.b[i] < 0) << i;
    return mask;
}

static inline float across_lanes(zmm r, int largest) {
    for (int width = 8; width; width /= 2)
        for (int i = 0; i < width; i++)
            r.f[i] = largest ? (r.f[i] > r.f[i + width] ? r.f[i] : r.f[i + width]) : r.f[i] + r.f[i + width];
    return r.f[0];
}

/* Each is a function, so that the compiler has one copy, and then takes the name of the intrinsic. */
#define INSTRUCTION(type, name, parameters, ...) static __attribute__((unused, noinline)) type name parameters { return __VA_ARGS__; }
INSTRUCTION(__m512, set1_ps, (float x), LANES(f, 16, (__m512){0}, x).ps)
INSTRUCTION(__m512i, set1_epi32, (int32_t x), LANES(d, 16, (__m512){0}, x).si)
INSTRUCTION(__m512i, cvtepi8_epi32, (__m128i x), LANES(d, 16, x, a.b[i]).si)
INSTRUCTION(__m512i, cvtepi16_epi32, (__m256i x), LANES(d, 16, x, a.w[i]).si)
INSTRUCTION(__m512i, cvtepi8_epi16, (__m256i x), LANES(w, 32, x, a.b[i]).si)
INSTRUCTION(__m128i, cvtepi32_epi8, (__m512i x), LANES(b, 16, x, (int8_t)a.d[i]).quarter)
INSTRUCTION(__m256i, cvtepi32_epi16, (__m512i x), LANES(w, 16, x, (int16_t)a.d[i]).half)
INSTRUCTION(__m512, cvtepi32_ps, (__m512i x), LANES(f, 16, x, (float)a.d[i]).ps)
INSTRUCTION(__m512i, cvtps_epi32, (__m512 x),
            LANES(d, 16, x, fabsf(a.f[i]) < 0x1p31f ? (int32_t)rintf(a.f[i]) : INT32_MIN).si)
INSTRUCTION(__m512, cvtph_ps, (__m256i x), LANES(f, 16, x, half_to_float((uint16_t)a.w[i])).ps)
INSTRUCTION(__m512, roundscale_ps, (__m512 x, int mode), LANES(f, 16, x, mode == 8 ? rintf(a.f[i]) : NAN).ps)
INSTRUCTION(__m512, fmadd_ps, (__m512 x, __m512 y, __m512 z), LANES3(f, 16, x, y, z, fmaf(a.f[i], b.f[i], c.f[i])).ps)
INSTRUCTION(__m512, sqrt_ps, (__m512 x), LANES(f, 16, x, sqrtf(a.f[i])).ps)
INSTRUCTION(__m512, min_ps, (__m512 x, __m512 y), LANES2(f, 16, x, y, a.f[i] < b.f[i] ? a.f[i] : b.f[i]).ps)
INSTRUCTION(__m512, max_ps, (__m512 x, __m512 y), LANES2(f, 16, x, y, a.f[i] > b.f[i] ? a.f[i] : b.f[i]).ps)
INSTRUCTION(__m512i, min_epi32, (__m512i x, __m512i y), LANES2(d, 16, x, y, a.d[i] < b.d[i] ? a.d[i] : b.d[i]).si)
INSTRUCTION(__m512i, max_epi8, (__m512i x, __m512i y), LANES2(b, 64, x, y, a.b[i] > b.b[i] ? a.b[i] : b.b[i]).si)
INSTRUCTION(__m512i, max_epi32, (__m512i x, __m512i y), LANES2(d, 16, x, y, a.d[i] > b.d[i] ? a.d[i] : b.d[i]).si)
INSTRUCTION(__mmask16, cmp_ps_mask, (__m512 x, __m512 y, int test),
            signs(LANES2(d, 16, x, y,
                         -(test == _CMP_LT_OQ ? a.f[i] < b.f[i]
                                              : test == _CMP_UNORD_Q && isunordered(a.f[i], b.f[i])))))
INSTRUCTION(__m512i, mask_blend_epi32, (__mmask16 k, __m512i x, __m512i y),
            LANES2(d, 16, x, y, k >> i & 1 ? b.d[i] : a.d[i]).si)
INSTRUCTION(__m512i, permutexvar_epi32, (__m512i index, __m512i x), LANES2(d, 16, index, x, b.d[a.d[i] & 15]).si)
INSTRUCTION(__m512i, permutex2var_epi32, (__m512i x, __m512i index, __m512i y),
            LANES3(d, 16, x, index, y, (b.d[i] & 16 ? c : a).d[b.d[i] & 15]).si)
INSTRUCTION(__m512i, shuffle_epi8, (__m512i x, __m512i index),
            LANES2(b, 64, x, index, b.b[i] < 0 ? 0 : a.b[(i & 48) + (b.b[i] & 15)]).si)
INSTRUCTION(__m512i, broadcast_i32x4, (__m128i x), LANES(d, 16, x, a.d[i % 4]).si)
INSTRUCTION(__m512i, rorv_epi32, (__m512i x, __m512i y),
            LANES2(u, 16, x, y, a.u[i] >> (b.u[i] & 31) | a.u[i] << (-b.u[i] & 31)).si)
INSTRUCTION(__m256i, cvtps_ph, (__m512 x, int mode), LANES(w, 16, x, mode ? 0 : (int16_t)float_to_half(a.f[i])).half)
INSTRUCTION(__m512i, set1_epi16, (int16_t x), LANES(w, 32, (__m512){0}, x).si)
INSTRUCTION(__m512i, set1_epi8, (int8_t x), LANES(b, 64, (__m512){0}, x).si)
INSTRUCTION(__m512i, min_epi8, (__m512i x, __m512i y), LANES2(b, 64, x, y, a.b[i] < b.b[i] ? a.b[i] : b.b[i]).si)
INSTRUCTION(__m512i, adds_epi16, (__m512i x, __m512i y),
            LANES2(w, 32, x, y, (int16_t)pg_clamp(a.w[i] + b.w[i], INT16_MIN, INT16_MAX)).si)
INSTRUCTION(__m512i, packs_epi32, (__m512i x, __m512i y),
            LANES2(w, 32, x, y, (int16_t)pg_clamp((i & 4 ? b : a).d[i / 8 * 4 + i % 4], INT16_MIN, INT16_MAX)).si)
INSTRUCTION(__m512i, packs_epi16, (__m512i x, __m512i y),
            LANES2(b, 64, x, y, (int8_t)pg_clamp((i & 8 ? b : a).w[i / 16 * 8 + i % 8], INT8_MIN, INT8_MAX)).si)
INSTRUCTION(__m512i, permutex2var_epi16, (__m512i x, __m512i index, __m512i y),
            LANES3(w, 32, x, index, y, (b.w[i] & 32 ? c : a).w[b.w[i] & 31]).si)
INSTRUCTION(__m512i, mask_blend_epi8, (__mmask64 k, __m512i x, __m512i y),
            LANES2(b, 64, x, y, k >> i & 1 ? b.b[i] : a.b[i]).si)
INSTRUCTION(__m512i, inserti32x4, (__m512i x, __m128i y, int quarter),
            LANES2(d, 16, x, y, i / 4 == quarter ? b.d[i % 4] : a.d[i]).si)
#define UNSIGNED_BYTE(k) (uint8_t)a.b[2 * i + k] * b.b[2 * i + k]
INSTRUCTION(__m512i, maddubs_epi16, (__m512i x, __m512i y),
            LANES2(w, 32, x, y, (int16_t)pg_clamp(UNSIGNED_BYTE(0) + UNSIGNED_BYTE(1), INT16_MIN, INT16_MAX)).si)
#define PAIR(k) (uint32_t)(b.w[2 * i + k] * c.w[2 * i + k])
#define BYTE(k) (uint32_t)((uint8_t)b.b[4 * i + k] * c.b[4 * i + k])
INSTRUCTION(__m512i, dpwssd, (__m512i sum, __m512i x, __m512i y),
            LANES3(u, 16, sum, x, y, a.u[i] + PAIR(0) + PAIR(1)).si)
INSTRUCTION(__m512i, dpbusd, (__m512i sum, __m512i x, __m512i y),
            LANES3(u, 16, sum, x, y, a.u[i] + BYTE(0) + BYTE(1) + BYTE(2) + BYTE(3)).si)

#undef _mm256_dpwssd_avx_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_roundscale_ps
#undef _mm512_cvtps_ph
#undef _mm512_cmp_ps_mask
#undef _mm512_mask_blend_ps
#undef _mm512_mask_blend_epi32
#undef _mm512_mask_blend_epi8
#undef _mm512_inserti32x4
#undef _mm512_extracti32x4_epi32
#undef _mm512_extracti64x4_epi64
#define _mm512_set1_ps set1_ps
#define _mm512_set1_epi32 set1_epi32
#define _mm512_cvtepi8_epi32 cvtepi8_epi32
#define _mm512_cvtepi16_epi32 cvtepi16_epi32
#define _mm512_cvtepi8_epi16 cvtepi8_epi16
#define _mm512_cvtepi32_epi8 cvtepi32_epi8
#define _mm512_cvtepi32_epi16 cvtepi32_epi16
#define _mm512_cvtepi32_ps cvtepi32_ps
#define _mm512_cvtps_epi32 cvtps_epi32
#define _mm512_cvtph_ps cvtph_ps
#define _mm512_cvtps_ph cvtps_ph
#define _mm512_maddubs_epi16 maddubs_epi16
#define _mm512_roundscale_ps roundscale_ps
#define _mm512_fmadd_ps fmadd_ps
#define _mm512_sqrt_ps sqrt_ps
#define _mm512_min_ps min_ps
#define _mm512_max_ps max_ps
#define _mm512_min_epi32 min_epi32
#define _mm512_max_epi8 max_epi8
#define _mm512_max_epi32 max_epi32
#define _mm512_cmp_ps_mask cmp_ps_mask
#define _mm512_mask_blend_epi32 mask_blend_epi32
#define _mm512_permutexvar_epi32 permutexvar_epi32
#define _mm512_permutex2var_epi32 permutex2var_epi32
#define _mm512_shuffle_epi8 shuffle_epi8
#define _mm512_broadcast_i32x4 broadcast_i32x4
#define _mm512_rorv_epi32 rorv_epi32
#define _mm512_set1_epi16 set1_epi16
#define _mm512_set1_epi8 set1_epi8
#define _mm512_min_epi8 min_epi8
#define _mm512_adds_epi16 adds_epi16
#define _mm512_packs_epi32 packs_epi32
#define _mm512_packs_epi16 packs_epi16
#define _mm512_permutex2var_epi16 permutex2var_epi16
#define _mm512_mask_blend_epi8 mask_blend_epi8
#define _mm512_inserti32x4 inserti32x4
#define _mm512_castsi128_si512(x) from_quarter(x).si
#define _mm512_castsi512_si128(x) from_si(x).quarter
#define _mm512_castsi512_si256(x) from_si(x).half
#define _mm512_extracti32x4_epi32(x, i) from_si(x).quarters[i]
#define _mm512_extracti64x4_epi64(x, i) from_si(x).halves[i]
#define _mm512_movepi8_mask(x) byte_signs(from_si(x))
#define _mm512_loadu_ps(p) load(p, 0xffff, 4).ps
#define _mm512_loadu_si512(p) load(p, 0xffff, 4).si
#define _mm512_maskz_loadu_ps(k, p) load(p, k, 4).ps
#define _mm256_maskz_loadu_epi16(k, p) load(p, k, 2).half
#define _mm_maskz_loadu_epi8(k, p) load(p, k, 1).quarter
#define _mm512_storeu_ps(p, x) store(p, 0xffff, 4, from_ps(x))
#define _mm512_storeu_si512(p, x) store(p, 0xffff, 4, from_si(x))
#define _mm512_mask_storeu_ps(p, k, x) store(p, k, 4, from_ps(x))
#define _mm256_mask_storeu_epi16(p, k, x) store(p, k, 2, from_half(x))
#define _mm_mask_storeu_epi8(p, k, x) store(p, k, 1, from_quarter(x))
#define _mm512_mask_blend_ps(k, x, y) (__m512)mask_blend_epi32(k, (__m512i)(x), (__m512i)(y))
#define _mm512_movepi32_mask(x) signs(from_si(x))
#define _mm512_reduce_add_ps(x) across_lanes(from_ps(x), 0)
#define _mm512_reduce_max_ps(x) across_lanes(from_ps(x), 1)

#define _mm512_madd_epi16(x, y) dpwssd((__m512i){0}, x, y)
#define _mm512_dpwssd_epi32 dpwssd
#define _mm512_dpbusd_epi32 dpbusd
#define LOW_HALF(name, x, y, z) from_si(name(from_half(x).si, from_half(y).si, from_half(z).si)).half
#define _mm256_dpwssd_avx_epi32(sum, x, y) LOW_HALF(dpwssd, sum, x, y)
#define _mm256_dpbusd_avx_epi32(sum, x, y) LOW_HALF(dpbusd, sum, x, y)

/* The kernels' only assembly is empty, and names registers that do not exist here. */
#define __asm__(...) (void)0
