/* The inner loops of an int8 depthwise convolution, for sets with a dot product of bytes.
 *
 * A plane is [line][pixel][lane]. A *word* is four pixels of it as [lane][4 pixels], and weights are
 * [line][tap / 4][lane][4 taps], so one instruction takes up to four taps of a line of the window. The 3x3 filter makes
 * its words as it goes. For the others, `group_pixels` first turns the plane into [line][pixel / 4] of words. */
#ifndef PG_BYTE_FILTER_H
#define PG_BYTE_FILTER_H

#include "filter.h"

#if PG_DOT

PG_INLINE vi pixel_word(const char *pixels) {
    return (vi)((vu)vi_transpose_bytes(vi_load(pixels)) ^ PG_DOT_OFFSET * 0x01010101u);
}

static inline void group_pixels(char *to, const char *from, ptrdiff_t bytes) {
    _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < bytes; i += VECTOR_BYTES) vi_store(to + i, pixel_word(from + i));
}

/* Whether the epilogue is the commonest, which is worth a path without tests. */
PG_INLINE int only_narrows(const filter *f) { return PG_NARROWS && f->end.kind == STORE_BYTES && !f->end.stages; }

PG_INLINE void narrow_pixels(const filter *f, vf scale, const vi *sums, char *out, const int pixels, int kept) {
    vf steps[PG_FILTER_PIXELS][PG_PANEL];
    PG_UNROLL for (int i = 0; i < pixels; i++) steps[i][0] = vf_from_int(sums[i]) * scale;
    store_byte_pixels(f, 0, steps, out, pixels, kept);
}

PG_INLINE void end_integer_pixels(const filter *f, const vi *sums, char *out, const int pixels, int kept) {
    vf float_sums[PG_FILTER_PIXELS][PG_PANEL];
    PG_UNROLL for (int i = 0; i < pixels; i++) float_sums[i][0] = vf_from_int(sums[i]);
    if (f->end.kind != KEEP_SUMS)
        PG_UNROLL for (int i = 0; i < pixels; i++) float_sums[i][0] *= vf_load(channel_field(f->channels, 0, SCALE));
    store_pixels(f, float_sums, out, pixels, kept);
}

/* ---- 3x3, with the same stride both ways ---- */

PG_INLINE int is_three_by_three(const pg_window *w) {
    return w->kernel_x == 3 && w->kernel_y == 3 && w->stride_y == w->stride_x && w->dilation_y == 1;
}

/* It goes down four columns of output, two lines at a time, and keeps the words of the lines that the next two share.
 * A word starts at every second pixel, so that each window lies within one.
 *
 * After an odd count of lines it reads `stride` lines too far, and discards their results. Those lie in working space
 * even after the last plane, because `pg_block_layout` puts the grouped plane there. */
PG_INLINE void filter_three_by_three(const filter *given, const char *in, char *out, int32_t lines, const int stride) {
    const filter f = *given;
    filter_start start;
    copy_bias(&start, channel_field(f.channels, 0, BIAS));
    const vf scale = vf_load(channel_field(f.channels, 0, SCALE));
    const int across = 2 * stride; /* Words under four columns. */
    const int shared = 3 - stride; /* Lines that two windows have in common. */
    vi taps[3][2]; /* For a window that starts at the first byte of a word, and at the second. */
    PG_UNROLL for (int y = 0; y < 3; y++) {
        taps[y][0] = vi_load(f.weights + y * VECTOR_BYTES);
        taps[y][1] = (vi)((vu)taps[y][0] << 8);
    }
    for (int32_t kept = f.window->out_width; kept > 0; kept -= 4) {
        /* While more lines than this are left, both are whole and need no tests. */
        const int32_t plain_above = only_narrows(&f) && kept >= 4 ? 1 : INT32_MAX;
        const char *row = in;
        char *to = out;
        vi words[5][4];
        PG_UNROLL for (int y = 0; y < shared; y++, row = advanced(row, f.line))
            PG_UNROLL for (int k = 0; k < across; k++) words[y][k] = pixel_word(row + 2 * k * PG_LANES);
        for (int32_t left = lines; left > 0; left -= 2) {
            vi sums[PG_FILTER_PIXELS];
            start_pixels(sums, &start);
            PG_UNROLL for (int y = 0; y < stride + 3; y++) {
                if (y >= shared) {
                    PG_UNROLL for (int k = 0; k < across; k++) words[y][k] = pixel_word(row + 2 * k * PG_LANES);
                    row = advanced(row, f.line);
                }
                PG_UNROLL for (int i = 0; i < 8; i++) {
                    const int tap = y - i / 4 * stride, x = i % 4 * stride;
                    if (tap >= 0 && tap < 3) sums[i] = vi_dot_bytes(sums[i], words[y][x / 2], taps[tap][x % 2]);
                }
            }
            PG_UNROLL for (int y = 0; y < shared; y++)
                PG_UNROLL for (int k = 0; k < across; k++) words[y][k] = words[2 * stride + y][k];
            PG_UNROLL for (int i = 0; i < 8; i++) PG_KEEP_IN_REGISTER(sums[i]);

            char *const second = (char *)advanced(to, f.out_pitch.line);
            if (left > plain_above) {
                narrow_pixels(&f, scale, sums, to, 4, 4);
                narrow_pixels(&f, scale, sums + 4, second, 4, 4);
            } else {
                end_integer_pixels(&f, sums, to, 4, kept);
                if (left > 1) end_integer_pixels(&f, sums + 4, second, 4, kept);
            }
            to = (char *)advanced(second, f.out_pitch.line);
        }
        in += 4 * stride * PG_LANES;
        out = (char *)advanced(out, 4 * f.out_pitch.step);
    }
}

static void three_by_three_1(const filter *f, const char *in, char *out, int32_t lines) {
    filter_three_by_three(f, in, out, lines, 1);
}

static void three_by_three_2(const filter *f, const char *in, char *out, int32_t lines) {
    filter_three_by_three(f, in, out, lines, 2);
}

/* ---- Other windows, over a grouped plane ---- */

/* The words of pixels that a line of the window can touch. */
#define MOST_WORDS ((3 + WIDEST_FILTER + 3) / 4)

/* A window may start at any byte of a word, so each line of weights is needed shifted by 0 to 3 taps. */
PG_INLINE void shift_taps(vi shifted[MOST_WORDS][4], const char *taps, const int kernel) {
    const vu first = (vu)vi_load(taps);
    const vu second = (vu)(kernel > 4 ? vi_load(taps + VECTOR_BYTES) : vi_set(0));
    shifted[0][0] = (vi)first;
    shifted[1][0] = (vi)second;
    if (kernel > 5) shifted[2][0] = vi_set(0);
    PG_UNROLL for (int phase = 1; phase < 4; phase++) {
        shifted[0][phase] = (vi)(first << 8 * phase);
        shifted[1][phase] = (vi)(second << 8 * phase | first >> (32 - 8 * phase));
        if (kernel > 5) shifted[2][phase] = (vi)(second >> (32 - 8 * phase));
    }
}

PG_INLINE void add_byte_taps(vi *sums, const char *row, vi shifted[MOST_WORDS][4], const int kernel, const int stride) {
    vi words[2 * PG_FILTER_PIXELS / 4 + MOST_WORDS], taps[4];
    load_vectors(words, row, ((PG_FILTER_PIXELS - 1) * stride + kernel + 3) / 4, 2);
    PG_UNROLL for (int word = 0; word < (kernel + 6) / 4; word++) {
        load_vectors(taps, (const char *)shifted[word], 4, 3);
        PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) {
            const int start = i * stride, phase = start % 4;
            if (4 * word < phase + kernel) sums[i] = vi_dot_bytes(sums[i], words[start / 4 + word], taps[phase]);
        }
    }
}

PG_INLINE void filter_bytes(const filter *given, const char *in, char *out, int32_t lines, const int kernel,
                            const int stride) {
    const filter f = *given;
    const pg_window w = *f.window;
    filter_start start;
    copy_bias(&start, channel_field(f.channels, 0, BIAS));
    const vf scale = vf_load(channel_field(f.channels, 0, SCALE));
    const ptrdiff_t taps_bytes = (kernel + 3) / 4 * VECTOR_BYTES;
    const ptrdiff_t down = w.dilation_y * f.line;
    const int is_plain = only_narrows(&f);
    vi weights[PG_TALLEST_BYTE_FILTER][MOST_WORDS][4];
    for (int32_t y = 0; y < w.kernel_y; y++) shift_taps(weights[y], f.weights + y * taps_bytes, kernel);
    for (ptrdiff_t line = 0; line < lines; line++) {
        const char *first = in + line * w.stride_y * f.line;
        char *to = out + line * f.out_pitch.line;
        for (int32_t kept = w.out_width; kept > 0; kept -= PG_FILTER_PIXELS) {
            vi sums[PG_FILTER_PIXELS];
            start_pixels(sums, &start);
            const char *row = first;
            vi(*taps)[MOST_WORDS][4] = weights;
            do {
                add_byte_taps(sums, row, *taps, kernel, stride);
                row = advanced(row, down);
            } while (++taps != weights + w.kernel_y);
            PG_UNROLL for (int i = 0; i < PG_FILTER_PIXELS; i++) PG_KEEP_IN_REGISTER(sums[i]);
            if (is_plain) narrow_pixels(&f, scale, sums, to, PG_FILTER_PIXELS, kept);
            else end_integer_pixels(&f, sums, to, PG_FILTER_PIXELS, kept);
            first += PG_FILTER_PIXELS * stride * PG_LANES;
            to = (char *)advanced(to, PG_FILTER_PIXELS * f.out_pitch.step);
        }
    }
}

#define DEFINE_BYTE_FILTER(kernel, stride)                                                                             \
    static void bytes_##kernel##_##stride(const filter *f, const char *in, char *out, int32_t lines) {                 \
        filter_bytes(f, in, out, lines, kernel, stride);                                                               \
    }
UNROLLED_FILTERS(DEFINE_BYTE_FILTER)

/* For the windows that `pg_has_byte_filter` accepts. */
static inline filter_function byte_filter_for(const pg_window *w) {
    if (is_three_by_three(w)) return w->stride_x == 1 ? three_by_three_1 : three_by_three_2;
#define MATCH(kernel, stride) if (w->kernel_x == kernel && w->stride_x == stride) return bytes_##kernel##_##stride;
    UNROLLED_FILTERS(MATCH)
#undef MATCH
    return NULL;
}

#endif

#endif
