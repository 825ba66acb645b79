/* One core's rate of multiply-accumulates, in float and in int8, with nothing loaded or stored. ISA names a header of
 * the kernels' primitives. */
#include ISA

#include <stdio.h>
#include <time.h>

#define SUMS (PG_LANES == 8 ? 12 : 24)
#define ROUNDS 2000000

/* Each factor is hidden from the compiler, which would else multiply once. */
#ifdef __aarch64__
#define HIDE(v) __asm__ volatile("" : "+w"(v))
#else
#define HIDE(v) __asm__ volatile("" : "+v"(v))
#endif

#define RATE(name, type, zero, products, step)                                                                         \
    static double name(void) {                                                                                         \
        double best = 0;                                                                                               \
        for (int trial = 0; trial < 15; trial++) {                                                                     \
            type sums[SUMS], x = zero;                                                                                 \
            PG_UNROLL for (int i = 0; i < SUMS; i++) sums[i] = zero;                                                   \
            const clock_t start = clock();                                                                             \
            for (long round = 0; round < ROUNDS; round++) PG_UNROLL for (int i = 0; i < SUMS; i++) {                   \
                HIDE(x);                                                                                               \
                sums[i] = step(sums[i], x, x);                                                                         \
            }                                                                                                          \
            PG_UNROLL for (int i = 0; i < SUMS; i++) HIDE(sums[i]);                                                    \
            const double rate = (double)ROUNDS * SUMS * PG_LANES * products * CLOCKS_PER_SEC / (clock() - start);      \
            best = rate > best ? rate : best;                                                                          \
        }                                                                                                              \
        return best;                                                                                                   \
    }

#define ADD_PRODUCT(sum, a, b) vf_fma(a, b, sum)
RATE(floats, vf, vf_set(0), 1, ADD_PRODUCT)
#if PG_DOT
RATE(integers, vi, vi_set(0), 4, vi_dot_bytes)
#else
RATE(integers, vi, vi_set(0), 2, vi_dot_pairs)
#endif

int main(void) { return printf("%g %g\n", floats(), integers()) < 0; }
