/* Pooled regions, random numbers and the Fourier transform. schema/ops defines each. */
#ifndef PG_SIGNALS_H
#define PG_SIGNALS_H

#include "movement.h"

/* One side of a box: where its first bin starts, how long a bin is, and how many samples lie along it. */
typedef struct {
    float start, step;
    int32_t samples;
} box_side;

static inline box_side side_of(const pg_regions *p, float from, float to, int32_t bins) {
    const float shift = p->aligned ? 0.5f : 0, start = from * p->scale - shift, length = to * p->scale - shift - start;
    const float step = (!p->aligned && length < 1 ? 1 : length) / (float)bins;
    const int32_t fitting = step >= (float)p->most_samples ? p->most_samples : step > 0 ? (int32_t)ceilf(step) : 0;
    return (box_side){start, step, p->samples ? p->samples : fitting};
}

static inline float sample_position(box_side side, int32_t bin, int32_t sample) {
    return side.start + (float)bin * side.step + ((float)sample + 0.5f) * side.step / (float)side.samples;
}

static inline int is_inside(float position, int32_t length) { return position >= -1 && position <= (float)length; }

/* The samples of a bin from the first to the last that lie inside the image. A huge box has few such. */
typedef struct {
    int32_t first, end;
} sample_range;

static inline sample_range samples_inside(box_side side, int32_t bin, int32_t length) {
    sample_range range = {0, side.samples};
    while (range.first < range.end && !is_inside(sample_position(side, bin, range.first), length)) range.first++;
    while (range.first < range.end && !is_inside(sample_position(side, bin, range.end - 1), length)) range.end--;
    return range;
}

/* The two pixels around a sample, and their weights. */
typedef struct {
    ptrdiff_t pixels[2];
    float weights[2];
} sample_taps;

static inline sample_taps sample_at(box_side side, int32_t bin, int32_t sample, int32_t length) {
    const float at = sample_position(side, bin, sample);
    if (!is_inside(at, length)) return (sample_taps){{0, 0}, {0, 0}};
    const ptrdiff_t low = (ptrdiff_t)pg_min(at > 0 ? (int64_t)at : 0, length - 1);
    const float part = at > 0 && low < length - 1 ? at - (float)low : 0;
    return (sample_taps){{low, (ptrdiff_t)pg_min(low + 1, length - 1)}, {1 - part, part}};
}

/* Takes the next samples of a range. Those between the same two pixels count as one for an average, and for a maximum
 * only the first and the last can win. So a bin's work is bounded by its pixels, however many samples it has. */
static inline sample_taps take_samples(const pg_regions *p, box_side side, int32_t bin, int32_t length,
                                       sample_range *range) {
    sample_taps taps = sample_at(side, bin, range->first++, length);
    for (; range->first + p->maximum < range->end; range->first++) {
        const sample_taps next = sample_at(side, bin, range->first + p->maximum, length);
        if (next.pixels[0] != taps.pixels[0]) break;
        if (!p->maximum) {
            taps.weights[0] += next.weights[0];
            taps.weights[1] += next.weights[1];
        }
    }
    return taps;
}

static inline void pool_sample(const pg_regions *p, float *out, const float *image, sample_taps y, sample_taps x,
                               float share) {
    const float *pixels[4];
    vf weights[4];
    for (int k = 0; k < 4; k++) {
        pixels[k] = image + (y.pixels[k / 2] * p->width + x.pixels[k % 2]) * p->channels;
        weights[k] = vf_set(y.weights[k / 2] * x.weights[k % 2] * share);
    }
    EACH_VECTOR(p->channels, {
        vf pooled = vf_read(out + i, n);
        for (int k = 0; k < 4; k++) {
            const vf term = weights[k] * vf_read(pixels[k] + i, n);
            pooled = p->maximum ? vf_max_or_nan(pooled, term) : pooled + term;
        }
        vf_write(out + i, pooled, n);
    });
}

PG_KERNEL(roi_align) {
    (void)space;
    const pg_regions *p = params;
    EACH_SHARED(index, p->boxes, p->share) {
        const int64_t number = index_at(operands[2], p->index_type, index);
        if (number < 0 || number >= p->images) return PG_BAD_INDEX;
        const float *image = (const float *)operands[1] + number * p->height * p->width * p->channels;
        const float *box = (const float *)operands[3] + 4 * index;
        const box_side down = side_of(p, box[1], box[3], p->out_height);
        const box_side across = side_of(p, box[0], box[2], p->out_width);
        const int32_t samples = down.samples * across.samples;
        const float share = p->maximum || !samples ? 1 : 1 / (float)samples;
        float *out = (float *)operands[0] + index * p->out_height * p->out_width * p->channels;
        for (int32_t bin = 0; bin < p->out_height * p->out_width; bin++, out += p->channels) {
            const int32_t row = bin / p->out_width, column = bin % p->out_width;
            sample_range ys = samples_inside(down, row, p->height);
            const sample_range xs = samples_inside(across, column, p->width);
            const int all_inside = samples && (ys.end - ys.first) * (xs.end - xs.first) == samples;
            for (int32_t i = 0; i < p->channels; i++) out[i] = p->maximum && all_inside ? -INFINITY : 0;
            while (ys.first < ys.end) {
                const sample_taps y = take_samples(p, down, row, p->height, &ys);
                for (sample_range left = xs; left.first < left.end;)
                    pool_sample(p, out, image, y, take_samples(p, across, column, p->width, &left), share);
            }
        }
    }
    return PG_OK;
}

/* Philox4x32 with ten rounds, in place of its counter. */
static inline void philox(uint32_t words[4], uint32_t low_key, uint32_t high_key) {
    for (int round = 0; round < 10; round++, low_key += 0x9E3779B9u, high_key += 0xBB67AE85u) {
        const uint64_t first = (uint64_t)words[0] * 0xD2511F53u, second = (uint64_t)words[2] * 0xCD9E8D57u;
        words[0] = (uint32_t)(second >> 32) ^ words[1] ^ low_key;
        words[2] = (uint32_t)(first >> 32) ^ words[3] ^ high_key;
        words[1] = (uint32_t)second;
        words[3] = (uint32_t)first;
    }
}

PG_KERNEL(draw) {
    (void)space;
    const pg_draw *p = params;
    const uint64_t seed = ((const uint64_t *)operands[1])[0], calls = ((const uint64_t *)operands[1])[1];
    EACH_SHARED(block, pg_divide_up(p->count, 4), p->share) {
        uint32_t words[4] = {(uint32_t)block, (uint32_t)p->stream, (uint32_t)calls, (uint32_t)(calls >> 32)};
        philox(words, (uint32_t)seed, (uint32_t)(seed >> 32));
        float draws[4];
        for (int i = 0; i < 4; i++) draws[i] = (float)(words[i] >> 8) * 0x1p-24f;
        for (int i = 0; p->normal && i < 4; i += 2) {
            const float radius = sqrtf(-2 * logf(1 - draws[i])), angle = 6.2831855f * draws[i + 1];
            draws[i] = radius * cosf(angle);
            draws[i + 1] = radius * sinf(angle);
        }
        memcpy((float *)operands[0] + 4 * block, draws, sizeof *draws * (size_t)pg_min(4, p->count - 4 * block));
    }
    return PG_OK;
}

/* In floats, a bin that should be 0 would hold the rounding of the loudest one. */
typedef struct {
    double real, imaginary;
} complex_number;

PG_INLINE complex_number complex_product(complex_number a, complex_number b) {
    return (complex_number){a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

/* One pass of Stockham's algorithm: `stride` transforms of `radix` * `rest` points become `radix` times as many. */
static void fourier_pass(complex_number *to, const complex_number *from, const complex_number *roots, ptrdiff_t radix,
                         ptrdiff_t rest, ptrdiff_t stride) {
    const ptrdiff_t part = rest * stride;
    for (ptrdiff_t j = 0; j < rest; j++, from += stride, to += radix * stride) {
        for (ptrdiff_t q = 0; radix == 2 && q < stride; q++) {
            const complex_number a = from[q], b = from[q + part];
            to[q] = (complex_number){a.real + b.real, a.imaginary + b.imaginary};
            to[q + stride] =
                complex_product((complex_number){a.real - b.real, a.imaginary - b.imaginary}, roots[j * stride]);
        }
        for (ptrdiff_t k = 0; radix > 2 && k < radix; k++) {
            for (ptrdiff_t q = 0; q < stride; q++) {
                double real = 0, imaginary = 0;
                for (ptrdiff_t r = 0, turn = 0; r < radix; r++, turn += turn + k < radix ? k : k - radix) {
                    const complex_number term = complex_product(from[q + r * part], roots[turn * part]);
                    real += term.real, imaginary += term.imaginary;
                }
                to[q + k * stride] = complex_product((complex_number){real, imaginary}, roots[j * k * stride]);
            }
        }
    }
}

/* Working space holds two rows of complex numbers. A row takes its length times the sum of that's prime factors. */
PG_KERNEL(fourier) {
    const pg_transform *p = params;
    const ptrdiff_t length = p->length, bins = length / 2 + 1;
    EACH_SHARED(row, p->rows, p->share) {
        complex_number *from = (void *)space, *to = from + length;
        for (ptrdiff_t i = 0; i < length; i++)
            from[i] = (complex_number){((const float *)operands[1])[row * length + i], 0};
        for (ptrdiff_t stride = 1, radix = 2; stride < length; stride *= radix) {
            while (length / stride % radix) radix++;
            fourier_pass(to, from, operands[2], radix, length / stride / radix, stride);
            complex_number *const done = to;
            to = from, from = done;
        }
        float *out = (float *)operands[0] + 2 * row * bins;
        for (ptrdiff_t i = 0; i < bins; i++) {
            out[2 * i] = (float)from[i].real;
            out[2 * i + 1] = (float)from[i].imaginary;
        }
    }
    return PG_OK;
}

#endif
