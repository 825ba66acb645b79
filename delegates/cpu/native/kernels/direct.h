/* Integer convolutions for microcontrollers: little code, weights read where they lie, and next to no working space.
 *
 * Images are [line][pixel][channel], and padding is skipped. Int8 sums PG_DIRECT_BLOCK output channels at a time, which
 * fill the registers of a Cortex-M, or one vector elsewhere. Its weights are [group][block][tap][input][channel], and a
 * depthwise layer's [block][tap][channel]. The wide kernel takes any types, with weights as [output][tap][input]. */
#ifndef PG_DIRECT_H
#define PG_DIRECT_H

#include "fixed_point.h"

typedef void (*line_function)(const pg_direct *, void *const *operands, int32_t image, int32_t y, char *out);

/* A task's lines. With `held`, each waits in working space until the input that it replaces has been read. */
PG_SHARED int convolve_lines(line_function convolve_line, const pg_direct *p, void *const *operands, char *space,
                             int32_t task) {
    const pg_share share = pg_share_of(&p->split, p->window.out_height, task);
    const ptrdiff_t bytes = (ptrdiff_t)p->window.out_width * p->groups * p->out_channels * pg_type_size(p->out.type);
    char *out = (char *)operands[PG_DIRECT_OUT] + ((ptrdiff_t)share.image * p->window.out_height + share.first) * bytes;
    for (int32_t y = 0; y < share.count + p->held; y++) {
        char *line = p->held ? space + y % p->held * bytes : out + y * bytes;
        if (p->held && y >= p->held) memcpy(out + (y - p->held) * bytes, line, (size_t)bytes);
        if (y < share.count) convolve_line(p, operands, share.image, share.first + y, line);
    }
    return PG_OK;
}

#define EACH_IN_BLOCK for (int j = 0; j < PG_DIRECT_BLOCK; j++)

/* A product fits in 16 bits, which lets a compiler use the narrower multiplication. */
PG_INLINE int16_t byte_product(int8_t x, int16_t zero_point, int8_t weight) {
    return (int16_t)((x - zero_point) * weight);
}

PG_INLINE void sum_block(const pg_direct *p, const int8_t *image, const int8_t *weights, tap_run down, tap_run across,
                         int32_t *restrict sums) {
    const ptrdiff_t inputs = p->in_channels, channels = p->groups * inputs;
    const int16_t zero_point = (int16_t)p->input.zero_point;
    EACH_TAP_OF(&p->window, down, across) {
        const int8_t *in = image + pixel * channels, *const end = in + inputs;
        const int8_t *w = weights + tap * inputs * PG_DIRECT_BLOCK;
        for (; in != end; in++, w += PG_DIRECT_BLOCK) EACH_IN_BLOCK sums[j] += byte_product(*in, zero_point, w[j]);
    }
}

PG_INLINE void sum_depthwise(const pg_direct *p, const int8_t *image, const int8_t *weights, tap_run down,
                             tap_run across, int32_t *restrict sums, const int count) {
    const int16_t zero_point = (int16_t)p->input.zero_point;
    EACH_TAP_OF(&p->window, down, across) {
        const int8_t *in = image + pixel * p->groups, *w = weights + tap * PG_DIRECT_BLOCK;
        for (int j = 0; j < count; j++) sums[j] += byte_product(in[j], zero_point, w[j]);
    }
}

/* Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits. */
PG_INLINE int32_t float_steps(float sum, float multiplier, float low, float high) {
    const float scaled = sum * multiplier, raised = scaled < low ? low : scaled;
    const float shifted = (raised > high ? high : raised) + 0x1.8p23f;
    return load_i32(&shifted) - 0x4b400000;
}

PG_INLINE void int8_line(const pg_direct *p, void *const *operands, int32_t image, int32_t y, char *out,
                         const int fixed) {
    const pg_window *w = &p->window;
    const pg_stored how = p->out;
    const int depthwise = pg_is_depthwise(p);
    const int32_t groups = depthwise ? 1 : p->groups, outputs = depthwise ? p->groups : p->out_channels;
    const int8_t *in =
        (const int8_t *)operands[PG_DIRECT_IN] + (ptrdiff_t)image * w->height * w->width * p->groups * p->in_channels;
    const tap_run down = taps_down(w, y, p->transposed);
    for (int32_t x = 0; x < w->out_width; x++) {
        const tap_run across = taps_across(w, x, p->transposed);
        const int8_t *weights = operands[PG_DIRECT_WEIGHTS];
        ptrdiff_t channel = 0;
        for (int32_t group = 0; group < groups; group++) {
            for (int32_t first = 0; first < outputs; first += PG_DIRECT_BLOCK, channel += PG_DIRECT_BLOCK) {
                const int count = outputs - first < PG_DIRECT_BLOCK ? outputs - first : PG_DIRECT_BLOCK;
                int32_t sums[PG_DIRECT_BLOCK];
                EACH_IN_BLOCK sums[j] = ((const int32_t *)operands[PG_DIRECT_BIASES])[channel + j];
                if (!depthwise) sum_block(p, in + (ptrdiff_t)group * p->in_channels, weights, down, across, sums);
                else if (count == PG_DIRECT_BLOCK)
                    sum_depthwise(p, in + first, weights, down, across, sums, PG_DIRECT_BLOCK);
                else sum_depthwise(p, in + first, weights, down, across, sums, count);
                weights += (ptrdiff_t)w->kernel_y * w->kernel_x * p->in_channels * PG_DIRECT_BLOCK;

                const void *multipliers = operands[PG_DIRECT_MULTIPLIERS];
                EACH_IN_BLOCK {
                    sums[j] = fixed ? clamp_i32(scaled_by(sums[j], ((const pg_multiplier *)multipliers)[channel + j]),
                                                how.low, how.high)
                                    : float_steps((float)sums[j], ((const float *)multipliers)[channel + j],
                                                  (float)how.low, (float)how.high);
                }
                for (int j = 0; j < count; j++) *out++ = (char)(sums[j] + how.zero_point);
            }
        }
    }
}

static void float32_line(const pg_direct *p, void *const *operands, int32_t image, int32_t y, char *out) {
    int8_line(p, operands, image, y, out, 0);
}

static void fixed_line(const pg_direct *p, void *const *operands, int32_t image, int32_t y, char *out) {
    int8_line(p, operands, image, y, out, 1);
}

/* For a sum of up to 48 bits: the significand is rounded to 15 bits, and the product once, with ties upwards. */
PG_INLINE int32_t scaled_wide(int64_t sum, pg_multiplier m) {
    const int64_t significand = pg_min(((int64_t)m.significand + (1 << 15)) >> 16, 0x7fff);
    const int64_t bits = pg_max(15 - m.shift, 1);
    return saturated((sum * significand + ((int64_t)1 << (bits - 1))) >> bits);
}

PG_INLINE int64_t wide_products(const pg_direct *p, void *const *operands, int type, ptrdiff_t in, int weight_type,
                                ptrdiff_t weight) {
    int64_t sum = 0;
    for (ptrdiff_t i = 0; i < p->in_channels; i++)
        sum += (int64_t)(element_at(operands[PG_DIRECT_IN], type, in + i) - p->input.zero_point) *
               (element_at(operands[PG_DIRECT_WEIGHTS], weight_type, weight + i) - p->weights.zero_point);
    return sum;
}

static void wide_line(const pg_direct *p, void *const *operands, int32_t image, int32_t y, char *out) {
    const pg_window *w = &p->window;
    const ptrdiff_t inputs = p->in_channels, outputs = (ptrdiff_t)p->groups * p->out_channels;
    const ptrdiff_t taps = (ptrdiff_t)w->kernel_y * w->kernel_x, first_pixel = (ptrdiff_t)image * w->height * w->width;
    const ptrdiff_t first_filter = p->weights_for_each_image ? image * outputs : 0;
    const tap_run down = taps_down(w, y, p->transposed);
    for (int32_t x = 0; x < w->out_width; x++) {
        const tap_run across = taps_across(w, x, p->transposed);
        for (ptrdiff_t c = 0; c < outputs; c++) {
            int64_t sum = ((const int64_t *)operands[PG_DIRECT_BIASES])[c];
            EACH_TAP_OF(w, down, across) {
                const ptrdiff_t in = ((first_pixel + pixel) * p->groups + c / p->out_channels) * inputs;
                const ptrdiff_t weight = ((first_filter + c) * taps + tap) * inputs;
                const int is_usual = p->input.type == PG_I16 && p->weights.type == PG_I8;
                sum += is_usual ? wide_products(p, operands, PG_I16, in, PG_I8, weight)
                                : wide_products(p, operands, p->input.type, in, p->weights.type, weight);
            }
            const pg_multiplier m = ((const pg_multiplier *)operands[PG_DIRECT_MULTIPLIERS])[c];
            float multiplier;
            memcpy(&multiplier, &m.significand, sizeof multiplier);
            const int32_t steps =
                p->float_multipliers   ? float_steps((float)sum, multiplier, (float)p->out.low, (float)p->out.high)
                : p->short_multipliers ? scaled_wide(sum, m)
                                       : scaled_by(saturated(sum), m);
            store_steps(out, &p->out, x * outputs + c, steps);
        }
    }
}

PG_KERNEL(conv_direct) { return convolve_lines(float32_line, params, operands, space, task); }
PG_KERNEL(conv_fixed) { return convolve_lines(fixed_line, params, operands, space, task); }
PG_KERNEL(conv_fixed_wide) { return convolve_lines(wide_line, params, operands, space, task); }

#endif
