/* The inner loops of a depthwise convolution, over one plane: a padded image of one vector of channels.
 *
 * A plane of floats is [line][pixel][lane], and its weights are floats, [tap][lane]. Int8 can run so too: a product
 * has 16 bits, so sums are exact, and one multiply-add does a whole vector with no shuffle.
 *
 * Where there is a dot product of bytes, a plane may instead be [line][pixel / 4][lane][4 pixels], with weights
 * [line][tap / 4][lane][4 taps]. One instruction then takes up to four taps of a line of the window. */
#ifndef PG_FILTER_H
#define PG_FILTER_H

#include "tile.h"

#define WIDEST_FILTER 7

typedef struct {
    const pg_window *window;
    ptrdiff_t line; /* Bytes from one line of the plane to the next. */
    const char *weights, *channels;
    int split_biases;
    register_epilogue end;
    pixel_pitch out_pitch;
    int has_scales; /* Whether its sums are integers. */
    char *seen;     /* If it rounds float sums, a vector to which it adds their steps, so that a NaN shows. */
} filter;

/* Gives `lines` lines of output. The end of a line reads up to PG_FILTER_PIXELS outputs too far. */
typedef void (*filter_function)(const filter *, const char *in, char *out, int32_t lines);

PG_INLINE void end_pixels(const filter *f, vf sum[][PG_PANEL], char *first, const int pixels, int kept) {
    char *out[PG_FILTER_PIXELS];
    PG_UNROLL for (int i = 0; i < pixels; i++) out[i] = (char *)((uintptr_t)first + (uintptr_t)(i * f->out_pitch.step));
    /* The sum with the bias's low half is exact, and so is the high half: this rounds as a conversion would. */
    if (f->split_biases)
        PG_UNROLL for (int i = 0; i < pixels; i++) sum[i][0] += vf_load(channel_field(f->channels, 0, HIGH_BIAS));
    if (f->end.kind == KEEP_SUMS) {
        PG_UNROLL for (int i = 0; i < pixels; i++) if (i < kept) vf_store(out[i], sum[i][0]);
        return;
    }
    if (f->has_scales)
        PG_UNROLL for (int i = 0; i < pixels; i++) sum[i][0] *= vf_load(channel_field(f->channels, 0, SCALE));
    end_rows(&f->end, sum, f->channels, out, 0, STORE_FLOATS, STORE_SHORTS, pixels, 1, kept);
    if (PG_LANES > 1 && f->seen) {
        vf total = vf_load(f->seen);
        PG_UNROLL for (int i = 0; i < pixels; i++) if (i < kept) total += sum[i][0];
        vf_store(f->seen, total);
    }
}

/* One line of the window over `pixels` outputs. Each input is loaded once for all of its taps. */
PG_INLINE void add_taps(vf sum[][PG_PANEL], const char *row, const char *taps, const int kernel, const int stride,
                        const int pixels) {
    vf weight[WIDEST_FILTER];
    PG_UNROLL for (int k = 0; k < kernel; k++) weight[k] = vf_load(taps + k * VECTOR_BYTES);
    PG_UNROLL for (int j = 0; j < (pixels - 1) * stride + kernel; j++) {
        vf value = vf_load(row + j * VECTOR_BYTES);
        PG_KEEP_IN_REGISTER(value);
        PG_UNROLL for (int k = 0; k < kernel; k++) {
            const int i = (j - k) / stride;
            if (j >= k && (j - k) % stride == 0 && i < pixels) sum[i][0] = vf_fma(value, weight[k], sum[i][0]);
        }
    }
}

/* A `kernel` of 0 means any window. */
PG_INLINE void filter_floats(const filter *given, const char *in, char *out, int32_t lines, const int kernel,
                             const int stride, const int pixels) {
    const filter f = *given;
    const pg_window w = *f.window;
    const ptrdiff_t step = (kernel ? stride : w.stride_x) * (ptrdiff_t)VECTOR_BYTES;
    for (ptrdiff_t line = 0; line < lines; line++) {
        for (ptrdiff_t x = 0; x < w.out_width; x += pixels) {
            vf sum[PG_FILTER_PIXELS][PG_PANEL];
            PG_UNROLL for (int i = 0; i < pixels; i++) sum[i][0] = vf_load(channel_field(f.channels, 0, REAL_BIAS));
            const char *tap = f.weights;
            ptrdiff_t row = line * w.stride_y * f.line + x * step;
            int32_t left = w.kernel_y;
            do {
                if (kernel) add_taps(sum, in + row, tap, kernel, stride, pixels), tap += kernel * VECTOR_BYTES;
                else for (ptrdiff_t k = 0; k < w.kernel_x; k++, tap += VECTOR_BYTES) {
                    const char *first = in + row + k * w.dilation_x * VECTOR_BYTES;
                    PG_UNROLL for (int i = 0; i < pixels; i++)
                        sum[i][0] = vf_fma(vf_load(first + i * step), vf_load(tap), sum[i][0]);
                }
                row += w.dilation_y * f.line;
            } while (--left);
            end_pixels(&f, sum, out + line * f.out_pitch.line + x * f.out_pitch.step, pixels, (int)(w.out_width - x));
        }
    }
}

/* Seven pixels at a time suit the widths of most image models. */
#define DEFINE_FLOAT_FILTER(kernel, stride)                                                                            \
    static void floats_##kernel##_##stride(const filter *f, const char *in, char *out, int32_t lines) {                \
        const int32_t width = f->window->out_width;                                                                    \
        if (kernel && pg_round_up(width, PG_FILTER_PIXELS - 1) < pg_round_up(width, PG_FILTER_PIXELS))                 \
            filter_floats(f, in, out, lines, kernel, stride, PG_FILTER_PIXELS - 1);                                    \
        else filter_floats(f, in, out, lines, kernel, stride, PG_FILTER_PIXELS);                                       \
    }
#define UNROLLED_FILTERS(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1)

DEFINE_FLOAT_FILTER(0, 1)
#if PG_LANES > 1
UNROLLED_FILTERS(DEFINE_FLOAT_FILTER)
#endif

static inline filter_function float_filter_for(const pg_window *w) {
#if PG_LANES > 1
#define MATCH(kernel, stride)                                                                                          \
    if (w->kernel_x == kernel && w->stride_x == stride && w->dilation_x == 1) return floats_##kernel##_##stride;
    UNROLLED_FILTERS(MATCH)
#undef MATCH
#endif
    (void)w;
    return floats_0_1;
}

#if PG_DOT

/* The words of pixels that a line of the window can touch. */
#define MOST_WORDS ((3 + WIDEST_FILTER + 3) / 4)

/* A window may start at any byte of a word, so each line of weights is needed shifted by 0 to 3 taps. */
PG_INLINE void shift_taps(vi shifted[4][MOST_WORDS], const char *taps, const int kernel) {
    const vu first = (vu)vi_load(taps), second = (vu)(kernel > 4 ? vi_load(taps + VECTOR_BYTES) : vi_set(0));
    shifted[0][0] = (vi)first, shifted[0][1] = (vi)second;
    PG_UNROLL for (int phase = 1; phase < 4; phase++) {
        shifted[phase][0] = (vi)(first << 8 * phase);
        shifted[phase][1] = (vi)(second << 8 * phase | first >> (32 - 8 * phase));
        if (phase + kernel > 8) shifted[phase][2] = (vi)(second >> (32 - 8 * phase));
    }
}

PG_INLINE void add_byte_taps(vi *whole, const char *row, vi weights[4][MOST_WORDS], const int kernel, const int stride) {
    PG_UNROLL for (int word = 0; word < (kernel + 6) / 4; word++) {
        PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) {
            const int start = i * stride, phase = start % 4;
            if (4 * word >= phase + kernel) continue;
            whole[i] = vi_dot_bytes(whole[i], vi_load(row + (start / 4 + word) * VECTOR_BYTES), weights[phase][word]);
        }
    }
}

/* A `height` of 0 means any. With a known one, the weights can stay in registers. */
PG_INLINE void filter_bytes(const filter *given, const char *in, char *out, int32_t lines, const int kernel,
                            const int stride, const int height) {
    const filter f = *given;
    const pg_window w = *f.window;
    vi weights[PG_TALLEST_BYTE_FILTER][4][MOST_WORDS];
    const ptrdiff_t taps_bytes = (kernel + 3) / 4 * VECTOR_BYTES, down = w.dilation_y * f.line;
    if (height) PG_UNROLL for (int y = 0; y < height; y++) shift_taps(weights[y], f.weights + y * taps_bytes, kernel);
    else for (int32_t y = 0; y < w.kernel_y; y++) shift_taps(weights[y], f.weights + y * taps_bytes, kernel);
    for (ptrdiff_t line = 0; line < lines; line++) {
        for (ptrdiff_t x = 0; x < w.out_width; x += PG_FILTER_PIXELS) {
            vi whole[PG_FILTER_PIXELS];
            PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) whole[i] = vi_load(channel_field(f.channels, 0, BIAS));
            const char *row = in + line * w.stride_y * f.line + x * stride * PG_LANES;
            if (height) {
                PG_UNROLL for (int y = 0; y < height; y++) add_byte_taps(whole, row + y * down, weights[y], kernel, stride);
            } else {
                int32_t y = 0;
                do add_byte_taps(whole, row + y * down, weights[y], kernel, stride);
                while (++y < w.kernel_y);
            }
            vf sum[PG_FILTER_PIXELS][PG_PANEL];
            PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) {
                PG_KEEP_IN_REGISTER(whole[i]);
                sum[i][0] = vf_from_int(whole[i]);
            }
            end_pixels(&f, sum, out + line * f.out_pitch.line + x * f.out_pitch.step, PG_FILTER_PIXELS,
                       (int)(w.out_width - x));
        }
    }
}

#define DEFINE_BYTE_FILTER(kernel, stride)                                                                             \
    static void bytes_##kernel##_##stride(const filter *f, const char *in, char *out, int32_t lines) {                 \
        if (PG_NARROWS && kernel == 3 && f->window->kernel_y == 3) filter_bytes(f, in, out, lines, kernel, stride, 3); \
        else filter_bytes(f, in, out, lines, kernel, stride, 0);                                                       \
    }
UNROLLED_FILTERS(DEFINE_BYTE_FILTER)

/* For the windows that `pg_has_byte_filter` accepts. */
static inline filter_function byte_filter_for(const pg_window *w) {
#define MATCH(kernel, stride) if (w->kernel_x == kernel && w->stride_x == stride) return bytes_##kernel##_##stride;
    UNROLLED_FILTERS(MATCH)
#undef MATCH
    return NULL;
}

/* From int8 as [pixel][lane] to the words that a filter reads. */
static inline void group_pixels(char *to, const char *from, ptrdiff_t bytes) {
    _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < bytes; i += VECTOR_BYTES)
        vi_store(to + i, (vi)((vu)vi_transpose_bytes(vi_load(from + i)) ^ PG_DOT_OFFSET * 0x01010101u));
}

#endif

#endif
