/* Vectors of int8 on x86, for either vector width. Each has four words, and a word stands for a vector of integers. */
#ifndef PG_X86_BYTES_H
#define PG_X86_BYTES_H

#define PG_NARROWS 1
#define PG_MAY_BE_UNSIGNED 1

#if PG_LANES == 16
#define X86(name) _mm512_##name
typedef __m512i x86_vector;

PG_INLINE __m128i word_of(vi v, const int i) {
    switch (i) {
    case 0: return _mm512_castsi512_si128((__m512i)v);
    case 1: return _mm512_extracti32x4_epi32((__m512i)v, 1);
    case 2: return _mm512_extracti32x4_epi32((__m512i)v, 2);
    default: return _mm512_extracti32x4_epi32((__m512i)v, 3);
    }
}

PG_INLINE void vi_store_words(void *p, vi v, const int first, const int count) {
    if (count == 4) vi_store(p, v);
    else if (count == 1) _mm_storeu_si128(p, word_of(v, first));
    else _mm256_storeu_si256(p, first ? _mm512_extracti64x4_epi64((__m512i)v, 1) : _mm512_castsi512_si256((__m512i)v));
}

PG_INLINE const char *vi_load_words(vi *v, const char *p, ptrdiff_t step) {
    __m512i words = _mm512_castsi128_si512(_mm_loadu_si128((const void *)p));
    words = _mm512_inserti32x4(words, _mm_loadu_si128((const void *)(p + step)), 1);
    words = _mm512_inserti32x4(words, _mm_loadu_si128((const void *)(p + 2 * step)), 2);
    *v = (vi)_mm512_inserti32x4(words, _mm_loadu_si128((const void *)(p + 3 * step)), 3);
    return (const char *)((uintptr_t)p + 4 * (uintptr_t)step);
}

/* Packing works within each 128 bits, so it leaves every word in pieces. */
PG_INLINE vi words_in_order(__m512i packed) {
    const vi pieces = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (vi)_mm512_permutexvar_epi32((__m512i)pieces, packed);
}

/* Each byte's entry, of 128. A permute finds the pair that holds it, for the even and the odd bytes in turn. */
PG_INLINE __m512i look_in_half(const int8_t *entries, vi bytes) {
    const __m512i first = (__m512i)vi_load(entries), second = (__m512i)vi_load(entries + 64);
    const __m512i even = _mm512_permutex2var_epi16(first, (__m512i)((vu)bytes >> 1), second);
    const __m512i odd = _mm512_permutex2var_epi16(first, (__m512i)((vu)bytes >> 9), second);
    const __m512i pairs = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14));
    const __m512i places = (__m512i)((vi)pairs | (bytes & 0x01010101));
    const __mmask64 is_odd = 0xaaaaaaaaaaaaaaaa;
    return _mm512_mask_blend_epi8(is_odd, _mm512_shuffle_epi8(even, places), _mm512_shuffle_epi8(odd, places));
}

PG_INLINE void vi_lookup_bytes(const int8_t *table, vi *bytes, const int count) {
    PG_UNROLL for (int i = 0; i < count; i++) {
        const __m512i if_negative = look_in_half(table, bytes[i]), otherwise = look_in_half(table + 128, bytes[i]);
        bytes[i] = (vi)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)bytes[i]), otherwise, if_negative);
    }
}
#else
#define X86(name) _mm256_##name
typedef __m256i x86_vector;

PG_INLINE __m128i half_of(vi v, const int i) {
    return i ? _mm256_extracti128_si256((__m256i)v, 1) : _mm256_castsi256_si128((__m256i)v);
}

PG_INLINE __m128i word_of(vi v, const int i) {
    return i % 2 ? _mm_unpackhi_epi64(half_of(v, i / 2), half_of(v, i / 2)) : half_of(v, i / 2);
}

PG_INLINE void vi_store_words(void *p, vi v, const int first, const int count) {
    if (count == 4) vi_store(p, v);
    else if (count == 2) _mm_storeu_si128(p, half_of(v, first / 2));
    else if (first % 2) _mm_storeh_pi(p, _mm_castsi128_ps(half_of(v, first / 2)));
    else _mm_storel_epi64(p, half_of(v, first / 2));
}

PG_INLINE const char *vi_load_words(vi *v, const char *p, ptrdiff_t step) {
    __m128i words[4];
    PG_UNROLL for (int i = 0; i < 4; i++) words[i] = _mm_loadl_epi64((const void *)(p + i * step));
    *v = (vi)_mm256_setr_m128i(_mm_unpacklo_epi64(words[0], words[1]), _mm_unpacklo_epi64(words[2], words[3]));
    return (const char *)((uintptr_t)p + 4 * (uintptr_t)step);
}

PG_INLINE vi words_in_order(__m256i packed) {
    const vi pieces = {0, 4, 1, 5, 2, 6, 3, 7};
    return (vi)_mm256_permutevar8x32_epi32(packed, (__m256i)pieces);
}

/* A shuffle looks in sixteen entries, and gives zero for an index of 128 or more. */
PG_INLINE void vi_lookup_bytes(const int8_t *table, vi *bytes, const int count) {
    PG_UNROLL for (int i = 0; i < count; i++) {
        __m256i index = (__m256i)bytes[i] ^ _mm256_set1_epi8(-128), found = _mm256_setzero_si256();
        _Pragma("GCC unroll 4") for (int first = 0; first < 256; first += 16) {
            const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + first)));
            found |= _mm256_shuffle_epi8(entries, _mm256_adds_epu8(index, _mm256_set1_epi8(128 - 16)));
            index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
        }
        bytes[i] = (vi)found;
    }
}
#endif

PG_INLINE char *vi_store_word_and_step(char *p, ptrdiff_t step, vi v, const int i) {
    vi_store_words(p, v, i, 1);
    p = (char *)((uintptr_t)p + (uintptr_t)step);
    PG_FORGET(p);
    return p;
}

PG_INLINE vi vi_narrow(vi a, vi b, vi c, vi d, int32_t zero_point) {
    const x86_vector offset = X86(set1_epi16)((int16_t)zero_point);
    const x86_vector low = X86(adds_epi16)(X86(packs_epi32)((x86_vector)a, (x86_vector)b), offset);
    const x86_vector high = X86(adds_epi16)(X86(packs_epi32)((x86_vector)c, (x86_vector)d), offset);
    return words_in_order(X86(packs_epi16)(low, high));
}

PG_INLINE void vi_widen(vi *x, vi bytes, int32_t zero_point) {
    PG_UNROLL for (int i = 0; i < 4; i++) x[i] = (vi)X86(cvtepi8_epi32)(word_of(bytes, i)) - zero_point;
}

PG_INLINE vi vi_clamp_bytes(vi bytes, int32_t low, int32_t high) {
    const vi raised = vi_max_bytes((vi)X86(set1_epi8)((int8_t)low), bytes);
    return (vi)X86(min_epi8)(X86(set1_epi8)((int8_t)high), (x86_vector)raised);
}

#endif
