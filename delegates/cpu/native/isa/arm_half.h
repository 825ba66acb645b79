/* Half-precision products, for `kernels/half.h`. They lie beside the `neon` set's code, and only processors that have
 * them are given a plan that calls them. So they are assembly, which needs no flag on the command line. */
#ifndef PG_ARM_HALF_H
#define PG_ARM_HALF_H

#define PG_HALF_LANES 8

typedef float16x8_t vh;

PG_INLINE vh vh_zero(void) {
    vh zero;
    IN_ORDER("movi %0.2d, #0" : "=w"(zero));
    return zero;
}

/* The first `count` halves, of 1, 4 or 8. */
PG_INLINE vh vh_load(const char *p, const int count) {
    vh loaded;
    if (count == 8) memcpy(&loaded, p, sizeof loaded);
    else if (count == 4) __asm__("ldr %d0, %1" : "=w"(loaded) : "m"(*(const char(*)[8])p));
    else __asm__("ldr %h0, %1" : "=w"(loaded) : "m"(*(const char(*)[2])p));
    return loaded;
}

/* sum + a[lane] * b, rounded once. Only the first sixteen registers can give a lane of halves. */
PG_INLINE vh vh_fma_lane(vh sum, vh a, const int lane, vh b) {
#define FMLA(n)                                                                                                        \
    case n: IN_ORDER(".arch_extension fp16\n\tfmla %0.8h, %1.8h, %2.h[" #n "]" : "+w"(sum) : "w"(b), "x"(a)); break;
    switch (lane) { FMLA(0) FMLA(1) FMLA(2) FMLA(3) FMLA(4) FMLA(5) FMLA(6) FMLA(7) }
#undef FMLA
    return sum;
}

/* The first four halves as floats, or the last four. */
PG_INLINE vf vh_widen(vh x, const int high) { return high ? vcvt_high_f32_f16(x) : vcvt_f32_f16(vget_low_f16(x)); }

PG_INLINE void vf_store_f16_pair(char *p, vf first, vf second) {
    const vh both = vcvt_high_f16_f32(vcvt_f16_f32(first), second);
    memcpy(p, &both, sizeof both);
}

#endif
