/* Vector primitives for 64-bit Arm; `portable.h` says what each does. PG_DOT adds `sdot` (4) or `smmla` (8). */
#ifndef PG_ISA_H
#define PG_ISA_H

#include <arm_neon.h>

#include "../base.h"

/* Sixteen sums keep four multiply pipes busy, and leave registers for four steps of every row. Heights are even, as
 * `smmla` takes two rows at once. */
#define PG_LANES 4
#define PG_PANEL 4
#define PG_ROWS 4
#define PG_NARROW_ROWS 6
#ifndef PG_DOT
#define PG_DOT 0
#endif
#define PG_DOT_OFFSET 0 /* Both factors are signed. */

#define PG_KEEP_IN_REGISTER(v) __asm__("" : "+w"(v))
#define PG_FORGET(x) __asm__ __volatile__("" : "+r"(x))

typedef float32x4_t vf;
typedef int32x4_t vi;
typedef uint32x4_t vu;

PG_INLINE vf vf_set(float x) { return vdupq_n_f32(x); }
PG_INLINE vi vi_set(int32_t x) { return vdupq_n_s32(x); }
PG_INLINE vf vf_load(const void *p) { return (vf)vld1q_s8(p); }
PG_INLINE vi vi_load(const void *p) { return (vi)vld1q_s8(p); }
PG_INLINE void vf_store(void *p, vf v) { vst1q_s8(p, (int8x16_t)v); }
PG_INLINE void vi_store(void *p, vi v) { vst1q_s8(p, (int8x16_t)v); }

PG_INLINE vi vi_load_i8(const void *p) {
    uint32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(bytes)))));
}
PG_INLINE vi vi_load_i16(const void *p) { return vmovl_s16(vreinterpret_s16_s8(vld1_s8(p))); }
PG_INLINE void vi_store_i8(void *p, vi v) {
    const uint8x8_t low_bytes = vqtbl1_u8(vreinterpretq_u8_s32(v), vcreate_u8(0x0c080400));
    const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(low_bytes), 0);
    memcpy(p, &bytes, sizeof bytes);
}
PG_INLINE void vi_store_i16(void *p, vi v) { vst1_s8(p, vreinterpret_s8_s16(vmovn_s32(v))); }

#include "partial_lanes.h"

PG_INLINE vf vf_load_n(const void *p, int n) {
    if (n == PG_LANES) return vf_load(p);
    float first, second = 0, third = 0;
    memcpy(&first, p, 4);
    if (n > 1) memcpy(&second, (const char *)p + 4, 4);
    if (n > 2) memcpy(&third, (const char *)p + 8, 4);
    return (vf){first, second, third, 0};
}
PG_INLINE void vf_store_n(void *p, vf v, int n) {
    PG_UNROLL for (int i = 0; i < PG_LANES; i++)
        if (i < n) memcpy((char *)p + 4 * i, &(float){v[i]}, 4);
}

PG_INLINE vf vf_from_bits(vi v) { return vreinterpretq_f32_s32(v); }
PG_INLINE vi vi_from_bits(vf v) { return vreinterpretq_s32_f32(v); }
PG_INLINE vf vf_from_int(vi v) { return vcvtq_f32_s32(v); }
PG_INLINE vf vf_round(vf v) { return vrndnq_f32(v); }
PG_INLINE vi vi_round(vf v) { return vcvtnq_s32_f32(v); }
PG_INLINE vf vf_load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_s8(vld1_s8(p))); }
PG_INLINE void vf_store_f16(void *p, vf v) { vst1_s8(p, vreinterpret_s8_f16(vcvt_f16_f32(v))); }

PG_INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
PG_INLINE vf vf_sqrt(vf v) { return vsqrtq_f32(v); }
#define PG_KEEPS_NAN 1
PG_INLINE vf vf_min(vf bound, vf x) { return vminq_f32(bound, x); }
PG_INLINE vf vf_max(vf bound, vf x) { return vmaxq_f32(bound, x); }
PG_INLINE vi vi_min(vi a, vi b) { return vminq_s32(a, b); }
PG_INLINE vi vi_max(vi a, vi b) { return vmaxq_s32(a, b); }
PG_INLINE vf vf_if_less(vf a, vf b, vf yes, vf no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
PG_INLINE vf vf_if_nan(vf a, vf yes, vf no) { return vbslq_f32(vceqq_f32(a, a), no, yes); }
PG_INLINE float vf_sum(vf v) { return vaddvq_f32(v); }
PG_INLINE float vf_largest(vf v) { return vmaxvq_f32(v); }

PG_INLINE vi vi_lookup_i8(const int8_t *table, vi index) {
    const int8_t *middle = table + 128;
    return (vi){middle[index[0]], middle[index[1]], middle[index[2]], middle[index[3]]};
}

PG_INLINE vi vi_load_i8_pairs(const void *p) { return vreinterpretq_s32_s16(vmovl_s8(vld1_s8(p))); }

#include "arm_bytes.h"
#include "arm_dot.h"
#include "arm_half.h"

#endif
