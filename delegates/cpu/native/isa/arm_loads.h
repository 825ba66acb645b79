/* Arm's loads and stores that do more than one thing: fill four registers, or move their pointer on by any step.
 *
 * They are assembly: gcc copies each register that the intrinsic for four fills, and never picks a step by register. */
#ifndef PG_ARM_LOADS_H
#define PG_ARM_LOADS_H

/* A lane must be a literal, even where the compiler does not optimize. */
#define BY_LANE(lane, statement)                                                                                       \
    switch (lane) {                                                                                                    \
    case 0: statement(0); break;                                                                                       \
    case 1: statement(1); break;                                                                                       \
    case 2: statement(2); break;                                                                                       \
    default: statement(3);                                                                                             \
    }

/* Declares `first` to `fourth` as four neighbouring registers. */
#define BANK(a, b, c, d)                                                                                               \
    register vi first __asm__("v" #a), second __asm__("v" #b), third __asm__("v" #c), fourth __asm__("v" #d)

/* `ld1` fills neighbouring registers, which no constraint can ask for. */
#define LOAD_BANK(a, b, c, d)                                                                                          \
    {                                                                                                                  \
        BANK(a, b, c, d);                                                                                              \
        __asm__ __volatile__("ld1 {%0.16b, %1.16b, %2.16b, %3.16b}, [%4], #64"                                         \
                             : "=w"(first), "=w"(second), "=w"(third), "=w"(fourth), "+r"(p)                           \
                             : "Q"(*(const char(*)[64])p));                                                            \
        x[0] = first, x[1] = second, x[2] = third, x[3] = fourth;                                                      \
        return p;                                                                                                      \
    }

#define PG_LOADED_AT_ONCE 4
PG_INLINE const char *vi_load_four(vi *x, const char *p, const int bank) {
    switch (bank) {
    case 0: LOAD_BANK(28, 29, 30, 31)
    case 1: LOAD_BANK(24, 25, 26, 27)
    case 2: LOAD_BANK(20, 21, 22, 23)
    case 3: LOAD_BANK(16, 17, 18, 19)
    case 4: LOAD_BANK(12, 13, 14, 15)
    default: LOAD_BANK(8, 9, 10, 11)
    }
}

#define PG_STEPS 1
PG_INLINE char *vf_store_and_step(char *p, ptrdiff_t step, vf v) {
    __asm__ __volatile__("st1 {%1.16b}, [%0], %2" : "+r"(p) : "w"(v), "r"(step) : "memory");
    return p;
}

PG_INLINE void vi_store_words(void *p, vi v, const int first, const int count) {
    if (count == 4) vi_store(p, v);
    else if (count == 2) memcpy(p, &(int64_t){((int64x2_t)v)[first / 2]}, 8);
    else memcpy(p, &(int32_t){v[first]}, 4);
}

PG_INLINE char *vi_store_word_and_step(char *p, ptrdiff_t step, vi v, const int lane) {
#define STORE(n) __asm__ __volatile__("st1 {%1.s}[" #n "], [%0], %2" : "+r"(p) : "w"(v), "r"(step) : "memory")
    BY_LANE(lane, STORE)
#undef STORE
    return p;
}

PG_INLINE const char *vi_load_words(vi *v, const char *p, ptrdiff_t step) {
#define LOAD(n) __asm__ __volatile__("ld1 {%1.s}[" #n "], [%0], %2" : "+r"(p), "+w"(*v) : "r"(step) : "memory")
    PG_UNROLL for (int lane = 0; lane < 4; lane++) BY_LANE(lane, LOAD)
#undef LOAD
    return p;
}

#endif
