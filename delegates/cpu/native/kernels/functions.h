/* Functions of one float, a vector at a time. Polynomials are minimax fits, good to about 1e-7. NaN comes through. */
#ifndef PG_FUNCTIONS_H
#define PG_FUNCTIONS_H

#include "lending.h"

/* A function is one long chain of steps, of which a core keeps only a few in flight. So those that networks spend most
 * time in take `count` vectors, and do each step for all of them in turn. This many fit the registers. */
#define AT_ONCE (PG_LANES == 1 ? 1 : PG_LANES == 8 ? 2 : 4)
#define EACH_OF_COUNT PG_UNROLL for (int k = 0; k < count; k++)

PG_INLINE void horner_of_each(vf *y, const vf *x, const int count, const float *coefficients, const int terms) {
    EACH_OF_COUNT y[k] = vf_set(coefficients[0]);
    PG_UNROLL for (int i = 1; i < terms; i++) EACH_OF_COUNT y[k] = vf_fma(y[k], x[k], vf_set(coefficients[i]));
}

PG_INLINE vf horner(vf x, const float *coefficients, const int terms) {
    vf y;
    horner_of_each(&y, &x, 1, coefficients, terms);
    return y;
}

#define TERMS(...) (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float)
#define POLYNOMIAL(x, ...) horner(x, TERMS(__VA_ARGS__))

/* 2^n, for a whole n in -126..127, and 0 for -127. */
PG_INLINE vf two_to(vi n) { return vf_from_bits((vi)(((vu)n + 127) << 23)); }

PG_INLINE vf vf_copy_sign(vf size, vf sign) {
    return vf_from_bits(vi_from_bits(size) | (vi_from_bits(sign) & INT32_MIN));
}

/* e^x - 1, for |x| up to ln(2) / 2. */
#define EXPM1_OVER_X 0.00829021f, 0.041898496f, 0.16667642f, 0.49999145f, 0.9999997f
PG_INLINE vf small_expm1(vf x) { return x * POLYNOMIAL(x, EXPM1_OVER_X); }

/* Results that would be subnormal are zero. */
PG_INLINE vf vf_exp(vf x) {
    const vf least = vf_set(-86.6f), held = vf_clamp(x, least, vf_set(88.8f));
    const vi n = vi_round(held * 1.442695f);
    const vf whole = vf_from_int(n);
    const vf rest = vf_fma(whole, vf_set(2.1219444e-4f), vf_fma(whole, vf_set(-0.693359375f), held));
    const vf power = vf_fma(small_expm1(rest), vf_set(2), vf_set(2)) * two_to((vi)((vu)n - 1));
    return vf_if_less(x, least, vf_set(0), power);
}

/* The same in place, for x <= 0, as after a softmax's largest is taken off. The power of two is 0 at the lower end. */
PG_INLINE void exp_of_negatives(vf *x, const int count) {
    vi n[AT_ONCE];
    vf whole[AT_ONCE], near[AT_ONCE];
    EACH_OF_COUNT x[k] = vf_max(vf_set(-88), x[k]);
    EACH_OF_COUNT n[k] = vi_round(x[k] * 1.442695f);
    EACH_OF_COUNT whole[k] = vf_from_int(n[k]);
    EACH_OF_COUNT x[k] = vf_fma(whole[k], vf_set(-0.693359375f), x[k]);
    EACH_OF_COUNT x[k] = vf_fma(whole[k], vf_set(2.1219444e-4f), x[k]);
    horner_of_each(near, x, count, TERMS(EXPM1_OVER_X, 1.0f));
    EACH_OF_COUNT x[k] = near[k] * two_to(n[k]);
}

PG_INLINE vf vf_sigmoid(vf x) { return 1.0f / (1.0f + vf_exp(-x)); }

PG_INLINE vf vf_tanh(vf x) {
    const vf size = vf_abs(x), square = size * size;
    const vf near =
        vf_fma(size * square, POLYNOMIAL(square, 0.016458752f, -0.05268414f, 0.13320942f, -0.3333296f), size);
    const vf far = 1.0f - 2.0f / (vf_exp(vf_min(vf_set(20), size + size)) + 1.0f);
    return vf_copy_sign(vf_if_less(size, vf_set(0.55f), near, far), x);
}

/* The chance that a standard normal number is above x, for x in 0..6: a power of two whose exponent is a polynomial. */
PG_INLINE void normal_tails(vf *tail, const vf *x, const int count) {
    vi n[AT_ONCE];
    vf exponent[AT_ONCE];
    horner_of_each(exponent, x, count,
                   TERMS(6.465233e-06f, -3.6165493e-05f, -0.00047952656f, 0.0074776416f, -0.05275301f, -0.45913625f,
                         -1.1511117f, -1.0f));
    EACH_OF_COUNT n[k] = vi_round(exponent[k]);
    EACH_OF_COUNT exponent[k] -= vf_from_int(n[k]);
    horner_of_each(tail, exponent, count,
                   TERMS(0.0013264727f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f));
    EACH_OF_COUNT tail[k] *= two_to(n[k]);
}

/* Of `count` vectors that lie together. Gives the place of the next result. */
PG_INLINE char *apply_gelu(char *out, ptrdiff_t step, const char *in, const int count) {
    vf size[AT_ONCE], y[AT_ONCE];
    EACH_OF_COUNT size[k] = vf_min(vf_set(6), vf_abs(vf_load(in + k * VECTOR_BYTES)));
    normal_tails(y, size, count);
    EACH_OF_COUNT y[k] = vf_fma(-size[k], y[k], vf_max(vf_set(0), vf_load(in + k * VECTOR_BYTES)));
    EACH_OF_COUNT out = vf_store_and_step(out, step, y[k]);
    return out;
}

PG_INLINE vf vf_erf(vf x) {
    const vf size = vf_abs(x), near = size * POLYNOMIAL(x * x, -0.024401197f, 0.11246076f, -0.37610775f, 1.128379f);
    const vf deviations = vf_min(vf_set(6), size * 1.4142135f);
    vf tail;
    normal_tails(&tail, &deviations, 1);
    return vf_copy_sign(vf_if_less(size, vf_set(0.5f), near, 1.0f - 2.0f * tail), x);
}

PG_INLINE vf vf_elu(vf x) {
    return vf_if_less(vf_set(0), x, x, vf_if_less(vf_set(-0.34f), x, small_expm1(x), vf_exp(x) - 1.0f));
}

PG_INLINE vf vf_floor(vf x) { return vf_if_less(x, vf_round(x), vf_round(x) - 1.0f, vf_round(x)); }
PG_INLINE vf vf_hard_sigmoid(vf x) { return vf_clamp(x + 3.0f, vf_set(0), vf_set(6)) * (1.0f / 6); }

/* Of `count` vectors that lie together, whose results lie `step` bytes apart. `out` may be `in`. */
#ifdef BORROWS
void activate_vectors(const pg_activation *function, char *out, ptrdiff_t step, const char *in, ptrdiff_t count);
#else
LENT void activate_vectors(const pg_activation *function, char *out, ptrdiff_t step, const char *in, ptrdiff_t count) {
    const vf first = vf_set(function->first), second = vf_set(function->second);
    const char *const end = in + count * VECTOR_BYTES;
#define MAP(op, ...)                                                                                                   \
    case op:                                                                                                           \
        for (; in != end; in += VECTOR_BYTES, out = (char *)advanced(out, step)) {                                     \
            const vf x = vf_load(in);                                                                                  \
            vf_store(out, __VA_ARGS__);                                                                                \
        }                                                                                                              \
        break
    switch (function->op) {
        MAP(PG_CLAMP, vf_clamp(x, first, second));
        MAP(PG_LEAKY_RELU, vf_if_less(vf_set(0), x, x, x * first));
        MAP(PG_ABS, vf_abs(x));
        MAP(PG_NEG, -x);
        MAP(PG_FLOOR, vf_floor(x));
        MAP(PG_CEIL, -vf_floor(-x));
        MAP(PG_ROUND, vf_round(x));
        MAP(PG_RECIPROCAL, 1.0f / x);
        MAP(PG_SQRT, vf_sqrt(x));
        MAP(PG_RSQRT, 1.0f / vf_sqrt(x));
        MAP(PG_EXP, vf_exp(x));
        MAP(PG_TANH, vf_tanh(x));
        MAP(PG_ERF, vf_erf(x));
        MAP(PG_SIGMOID, vf_sigmoid(x));
        MAP(PG_ELU, vf_elu(x));
        MAP(PG_HARD_SIGMOID, vf_hard_sigmoid(x));
        MAP(PG_HARD_SWISH, x * vf_hard_sigmoid(x));
        MAP(PG_SILU, x / (1.0f + vf_exp(-x)));
        MAP(PG_GELU_TANH, x / (1.0f + vf_exp(x * vf_fma(x * x, vf_set(-0.071354816f), vf_set(-1.5957691f)))));
    case PG_GELU:
        for (; count >= AT_ONCE; count -= AT_ONCE, in += AT_ONCE * VECTOR_BYTES)
            out = apply_gelu(out, step, in, AT_ONCE);
        for (; in != end; in += VECTOR_BYTES) out = apply_gelu(out, step, in, 1);
    }
#undef MAP
}
#endif

/* Of `count` floats. */
static inline void apply_activation(const pg_activation *function, char *out, const char *in, ptrdiff_t count) {
    const ptrdiff_t whole = count / PG_LANES * VECTOR_BYTES;
    const int rest = (int)(count % PG_LANES);
    activate_vectors(function, out, VECTOR_BYTES, in, count / PG_LANES);
    if (!rest || function->op == PG_IDENTITY) return;
    char last[VECTOR_BYTES];
    vf_store(last, vf_load_n(in + whole, rest));
    activate_vectors(function, last, 0, last, 1);
    vf_store_n(out + whole, vf_load(last), rest);
}

#endif
