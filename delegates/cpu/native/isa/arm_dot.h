/* Products by one lane of a register, and of 2x2 blocks, for `kernels/tile_arm.h`.
 *
 * They are written as assembly, which ties each sum to its register. Besides, compilers disagree on whether the
 * intrinsics of `sdot` and `smmla` may be used without a flag on the command line. */
#ifndef PG_ARM_DOT_H
#define PG_ARM_DOT_H

#define PG_BY_LANE 1

/* Left to itself, gcc moves all of a loop's loads to its start, and then runs out of registers. */
#define IN_ORDER __asm__ __volatile__

PG_INLINE vf fma_lane(vf sum, vi a, const int lane, vf b) {
#define FMLA(n) IN_ORDER("fmla %0.4s, %1.4s, %2.s[" #n "]" : "+w"(sum) : "w"(b), "w"(a))
    BY_LANE(lane, FMLA)
#undef FMLA
    return sum;
}

/* `b` holds the first int16 of each pair, and then the second. */
PG_INLINE vi dot_pairs_lane(vi sum, vi a, const int lane, vi b) {
#define SMLAL(n)                                                                                                       \
    IN_ORDER("smlal %0.4s, %1.4h, %2.h[%3]" : "+w"(sum) : "w"(b), "x"(a), "i"(2 * n));                                 \
    IN_ORDER("smlal2 %0.4s, %1.8h, %2.h[%3]" : "+w"(sum) : "w"(b), "x"(a), "i"(2 * n + 1))
    BY_LANE(lane, SMLAL)
#undef SMLAL
    return sum;
}

PG_INLINE vi split_pairs(vi pairs) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(pairs), order));
}

PG_INLINE vi dot_bytes_lane(vi sum, vi a, const int lane, vi b) {
#if PG_DOT
#define SDOT(n) IN_ORDER("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(sum) : "w"(b), "w"(a))
    BY_LANE(lane, SDOT)
#undef SDOT
#endif
    (void)a, (void)lane, (void)b;
    return sum;
}

/* The same two products lane by lane, as `portable.h` states them. */
PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (vi)((vu)sum + (vu)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

PG_INLINE vi vi_low_halves(vi bytes) { return (vi)vandq_u8((uint8x16_t)bytes, vdupq_n_u8(15)); }
PG_INLINE vi vi_high_halves(vi bytes) { return (vi)vshrq_n_u8((uint8x16_t)bytes, 4); }

#if !PG_DOT
typedef struct {
    int16x8_t low, high;
} vs;

PG_INLINE vs vs_zero(void) { return (vs){vdupq_n_s16(0), vdupq_n_s16(0)}; }
PG_INLINE vi vs_total(vs sum) { return vpaddlq_s16(vpaddq_s16(sum.low, sum.high)); }
PG_INLINE vs vs_dot_nibbles(vs sum, vi nibbles, vi bytes) {
    const int8x16_t x = (int8x16_t)nibbles, y = (int8x16_t)bytes;
    return (vs){vmlal_s8(sum.low, vget_low_s8(x), vget_low_s8(y)), vmlal_high_s8(sum.high, x, y)};
}
#else
PG_INLINE vi vi_dot_bytes(vi sum, vi a, vi b) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

PG_INLINE vi vi_transpose_bytes(vi v) {
    const uint8x16_t order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(v), order));
}
#endif

PG_INLINE vi multiply_blocks(vi sum, vi two_rows, vi two_columns) {
#if PG_DOT == 8
    IN_ORDER("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(two_rows), "w"(two_columns));
#endif
    (void)two_rows, (void)two_columns;
    return sum;
}

/* `a` gets the first two words of both, in turn, and `b` the last two. */
PG_INLINE void zip_words(vi *a, vi *b) {
    const vi first = *a, second = *b;
    *a = vzip1q_s32(first, second), *b = vzip2q_s32(first, second);
}

/* `a` gets both low halves, and `b` both high ones. Of the intrinsic for the first, clang makes a copy and an insert. */
PG_INLINE void swap_halves(vi *a, vi *b) {
    const int64x2_t first = (int64x2_t)*a, second = (int64x2_t)*b;
    __asm__("zip1 %0.2d, %1.2d, %2.2d" : "=w"(*a) : "w"(first), "w"(second));
    *b = (vi)vzip2q_s64(first, second);
}

#endif
