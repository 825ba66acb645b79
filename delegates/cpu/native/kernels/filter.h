/* The inner loops of a depthwise convolution, over one plane: a padded image of one vector of channels.
 *
 * A plane of floats is [line][pixel][lane], and its weights are floats, [tap][lane]. Int8 can run so too: a product
 * has 16 bits, so sums are exact, and one multiply-add does a whole vector with no shuffle.
 *
 * `byte_filter.h` has the int8 loops of sets with a dot product of bytes. */
#ifndef PG_FILTER_H
#define PG_FILTER_H

#include "lending.h"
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

/* A bias for each pixel, if one instruction loads several. */
typedef struct {
    vi copies[PG_LOADED_AT_ONCE > 1 ? PG_FILTER_PIXELS : 1];
} filter_start;

PG_INLINE void copy_bias(filter_start *start, const char *bias) {
    PG_UNROLL for (size_t i = 0; i < sizeof start->copies / sizeof(vi); i++) start->copies[i] = vi_load(bias);
}

/* Starts PG_FILTER_PIXELS sums. */
PG_INLINE void start_pixels(vi *sums, const filter_start *start) {
    if (PG_LOADED_AT_ONCE > 1) load_vectors(sums, (const char *)start->copies, PG_FILTER_PIXELS, 0);
    else PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) sums[i] = start->copies[0];
}

/* Runs the statement for each pixel `i` of the first `kept`, with no test between them if all are. */
#define EACH_KEPT(...)                                                                                                 \
    do {                                                                                                               \
        if (kept >= pixels) PG_UNROLL for (int i = 0; i < pixels; i++) __VA_ARGS__;                                    \
        else PG_UNROLL for (int i = 0; i < pixels - 1; i++) if (i < kept) __VA_ARGS__;                                 \
    } while (0)

PG_INLINE void store_byte_pixels(const filter *f, int stages, vf sum[][PG_PANEL], char *out, const int pixels,
                                 int kept) {
    const ptrdiff_t step = f->out_pitch.step;
#if PG_NARROWS
    vf ordered[PG_FILTER_PIXELS];
    vi bytes[PG_FILTER_PIXELS / 4];
    PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) ordered[i] = sum[pg_min(i, pixels - 1)][0];
    narrow_sums(&f->end, stages, bytes, ordered, (pixels + 3) / 4);
    EACH_KEPT(out = vi_store_word_and_step(out, step, bytes[i / 4], i % 4));
#else
    (void)stages;
    EACH_KEPT(vi_store_i8(out + i * step, (vi)((vu)vi_round(sum[i][0]) + (uint32_t)f->end.zero_point)));
#endif
}

/* Activates and stores `pixels` outputs of a line, of which the first `kept` exist. */
PG_INLINE void store_pixels(const filter *f, vf sum[][PG_PANEL], char *out, const int pixels, int kept) {
    const ptrdiff_t step = f->out_pitch.step;
    const store_kind kind = f->end.kind;
    activate_sums(&f->end, f->end.stages, sum, f->channels, kind == STORE_FLOATS, pixels, 1);
    if (kind <= STORE_FLOATS) EACH_KEPT(out = vf_store_and_step(out, step, sum[i][0]));
    else if (kind == STORE_BYTES) store_byte_pixels(f, f->end.stages, sum, out, pixels, kept);
    else EACH_KEPT(vi_store_i16(out + i * step, (vi)((vu)vi_round(sum[i][0]) + (uint32_t)f->end.zero_point)));
}

/* The whole epilogue of sums that are floats. */
PG_INLINE void end_pixels(const filter *f, vf sum[][PG_PANEL], char *out, const int pixels, int kept) {
    if (f->has_scales) {
        /* The sum with the bias's low half is exact, and so is the high half: this rounds as a conversion would. */
        if (f->split_biases)
            PG_UNROLL for (int i = 0; i < pixels; i++) sum[i][0] += vf_load(channel_field(f->channels, 0, HIGH_BIAS));
        if (f->end.kind != KEEP_SUMS)
            PG_UNROLL for (int i = 0; i < pixels; i++) sum[i][0] *= vf_load(channel_field(f->channels, 0, SCALE));
    }
    store_pixels(f, sum, out, pixels, kept);
    if (PG_LANES > 1 && f->seen && f->end.kind != KEEP_SUMS) {
        vf total = vf_load(f->seen);
        PG_UNROLL for (int i = 0; i < pixels; i++) if (i < kept) total += sum[i][0];
        vf_store(f->seen, total);
    }
}

#define UNROLLED_FILTERS(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1)

#ifdef BORROWS
filter_function float_filter_for(const pg_window *);
#else
/* One line of the window over `pixels` outputs. Each input is loaded once for all of its taps. */
PG_INLINE void add_taps(vf sum[][PG_PANEL], const char *row, const char *taps, const int kernel, const int stride,
                        const int pixels) {
    const int span = (pixels - 1) * stride + kernel;
    vi weights[WIDEST_FILTER], values[PG_LOADED_AT_ONCE];
    load_vectors(weights, taps, kernel, 3);
    PG_UNROLL for (int j = 0; j < span; j++) {
        if (j % PG_LOADED_AT_ONCE == 0) row = load_vectors(values, row, (int)pg_min(PG_LOADED_AT_ONCE, span - j), 2);
        vf value = vf_from_bits(values[j % PG_LOADED_AT_ONCE]);
        if (PG_LOADED_AT_ONCE == 1) PG_KEEP_IN_REGISTER(value);
        PG_UNROLL for (int k = 0; k < kernel; k++) {
            const int i = (j - k) / stride;
            if (j >= k && (j - k) % stride == 0 && i < pixels)
                sum[i][0] = vf_fma(value, vf_from_bits(weights[k]), sum[i][0]);
        }
    }
}

/* A `kernel` of 0 means any window. */
PG_INLINE void filter_floats(const filter *given, const char *in, char *out, int32_t lines, const int kernel,
                             const int stride, const int pixels) {
    const filter f = *given;
    const pg_window w = *f.window;
    filter_start start;
    copy_bias(&start, channel_field(f.channels, 0, REAL_BIAS));
    const ptrdiff_t step = (kernel ? stride : w.stride_x) * (ptrdiff_t)VECTOR_BYTES;
    const ptrdiff_t down = w.dilation_y * f.line;
    const char *const end_of_taps = f.weights + (ptrdiff_t)w.kernel_y * w.kernel_x * VECTOR_BYTES;
    for (ptrdiff_t line = 0; line < lines; line++) {
        const char *first = in + line * w.stride_y * f.line;
        char *to = out + line * f.out_pitch.line;
        for (int32_t kept = w.out_width; kept > 0; kept -= pixels) {
            vi biases[PG_FILTER_PIXELS];
            vf sum[PG_FILTER_PIXELS][PG_PANEL];
            start_pixels(biases, &start);
            PG_UNROLL for (int i = 0; i < pixels; i++) sum[i][0] = vf_from_bits(biases[i]);
            const char *tap = f.weights, *row = first;
            do {
                if (kernel) {
                    add_taps(sum, row, tap, kernel, stride, pixels);
                    tap += kernel * VECTOR_BYTES;
                } else {
                    for (ptrdiff_t k = 0; k < w.kernel_x; k++, tap += VECTOR_BYTES) {
                        const char *value = row + k * w.dilation_x * VECTOR_BYTES;
                        PG_UNROLL for (int i = 0; i < pixels; i++)
                            sum[i][0] = vf_fma(vf_load(value + i * step), vf_load(tap), sum[i][0]);
                    }
                }
                row = advanced(row, down);
            } while (tap != end_of_taps);
            end_pixels(&f, sum, to, pixels, kept);
            first = advanced(first, pixels * step);
            to = (char *)advanced(to, pixels * f.out_pitch.step);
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

DEFINE_FLOAT_FILTER(0, 1)
#if PG_LANES > 1
UNROLLED_FILTERS(DEFINE_FLOAT_FILTER)
#endif

LENT filter_function float_filter_for(const pg_window *w) {
#if PG_LANES > 1
#define MATCH(kernel, stride)                                                                                          \
    if (w->kernel_x == kernel && w->stride_x == stride && w->dilation_x == 1) return floats_##kernel##_##stride;
    UNROLLED_FILTERS(MATCH)
#undef MATCH
#endif
    (void)w;
    return floats_0_1;
}
#endif

#endif
