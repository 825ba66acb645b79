/* Vectors of sixteen int8 on Arm, each of which stands for four vectors of integers. */
#ifndef PG_ARM_BYTES_H
#define PG_ARM_BYTES_H

#include "arm_loads.h"

#define PG_NARROWS 1
#define PG_ROUNDS_ANY 1

/* In assembly, as gcc copies a register between the two halves. */
PG_INLINE vi narrowed_to_shorts(vi low, vi high) {
    vi shorts;
    __asm__("sqxtn %0.4h, %1.4s" : "=w"(shorts) : "w"(low));
    __asm__("sqxtn2 %0.8h, %1.4s" : "+w"(shorts) : "w"(high));
    return shorts;
}

/* Sixteen integers with a zero point added, as int8. Whatever lies beyond int8's range saturates. */
PG_INLINE vi vi_narrow(vi a, vi b, vi c, vi d, int32_t zero_point) {
    const int16x8_t offset = vdupq_n_s16((int16_t)zero_point);
    const vi low = (vi)vqaddq_s16((int16x8_t)narrowed_to_shorts(a, b), offset);
    const vi high = (vi)vqaddq_s16((int16x8_t)narrowed_to_shorts(c, d), offset);
    vi bytes;
    __asm__("sqxtn %0.8b, %1.8h" : "=w"(bytes) : "w"(low));
    __asm__("sqxtn2 %0.16b, %1.8h" : "+w"(bytes) : "w"(high));
    return bytes;
}

/* The other way, less a zero point. */
PG_INLINE void vi_widen(vi *x, vi bytes, int32_t zero_point) {
    const int8x16_t values = (int8x16_t)bytes, offset = vdupq_n_s8((int8_t)zero_point);
    const int16x8_t first = vsubl_s8(vget_low_s8(values), vget_low_s8(offset));
    const int16x8_t second = vsubl_high_s8(values, offset);
    x[0] = vmovl_s16(vget_low_s16(first));
    x[1] = vmovl_high_s16(first);
    x[2] = vmovl_s16(vget_low_s16(second));
    x[3] = vmovl_high_s16(second);
}

/* `sum` and the four vectors that `vi_widen` would give. */
PG_INLINE vi vi_add_words(vi sum, vi bytes) {
    const int16x8_t pairs = vaddw_high_s8(vmovl_s8(vget_low_s8((int8x16_t)bytes)), (int8x16_t)bytes);
    return vaddw_high_s16(vaddw_s16(sum, vget_low_s16(pairs)), pairs);
}

PG_INLINE vi vi_max_bytes(vi a, vi b) { return (vi)vmaxq_s8((int8x16_t)a, (int8x16_t)b); }
PG_INLINE vi vi_clamp_bytes(vi bytes, int32_t low, int32_t high) {
    return (vi)vminq_s8(vdupq_n_s8((int8_t)high), vmaxq_s8(vdupq_n_s8((int8_t)low), (int8x16_t)bytes));
}

/* table[byte + 128], for up to eight vectors. One instruction looks in a quarter of the table, and leaves alone a byte
 * that lies beyond it. */
PG_INLINE void vi_lookup_bytes(const int8_t *table, vi *bytes, const int count) {
    uint8x16_t indices[8];
    const char *entries = (const char *)table;
    PG_UNROLL for (int i = 0; i < count; i++) indices[i] = (uint8x16_t)bytes[i] ^ 128;
    PG_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        vi loaded[4];
        entries = vi_load_four(loaded, entries, 5);
        PG_UNROLL for (int i = 0; i < count; i++) {
            if (quarter) indices[i] -= 64;
            BANK(8, 9, 10, 11);
            first = loaded[0], second = loaded[1], third = loaded[2], fourth = loaded[3];
            __asm__("tbx %0.16b, {%2.16b, %3.16b, %4.16b, %5.16b}, %1.16b"
                    : "+w"(bytes[i])
                    : "w"(indices[i]), "w"(first), "w"(second), "w"(third), "w"(fourth));
        }
    }
}

#endif
