/* Staging: a strip of an image copied to working space, with its padding, in the form that a tile reads.
 *
 * Pairs read int16, and bytes may read unsigned; the layer's `in_offset`, 0 or 128, is added to each value, and its
 * biases allow for that. With the padding in place, no inner loop tests a border. */
#ifndef PG_STAGE_H
#define PG_STAGE_H

#include "tile.h"

static inline void stage_values(const pg_layer *layer, char *to, const char *from, ptrdiff_t count) {
    if (layer->arithmetic == PG_PAIRS && layer->in_type == PG_I8) {
        const ptrdiff_t whole = count / (2 * PG_LANES) * (2 * PG_LANES);
        const int32_t offset = layer->in_offset, flipped = offset * 0x10001, kept = offset ? 0x00ff00ff : -1;
        for (ptrdiff_t i = 0; i < whole; i += 2 * PG_LANES)
            vi_store(to + 2 * i, (vi_load_i8_pairs(from + i) ^ flipped) & kept);
        to += 2 * whole, from += whole;
        EACH_VECTOR(count - whole, vi_store_i16(to + 2 * i, vi_read(from + i, PG_I8, n) + offset));
    } else if (layer->arithmetic == PG_BYTES && layer->in_offset) {
        ptrdiff_t i = 0;
        for (; i + VECTOR_BYTES <= count; i += VECTOR_BYTES)
            vi_store(to + i, (vi)((vu)vi_load(from + i) ^ 0x80808080u));
        for (; i < count; i++) to[i] = (char)(from[i] ^ 0x80);
    } else {
        memcpy(to, from, (size_t)(count * pg_type_size(layer->in_type)));
    }
}

/* Like `stage_values`, this may write up to a vector too far: go from low addresses to high. */
static inline void stage_padding(char *to, uint32_t word, ptrdiff_t bytes) {
    for (ptrdiff_t i = 0; i < bytes; i += VECTOR_BYTES) vi_store(to + i, vi_set((int32_t)word));
}

/* Stages `lines` lines of `width` pixels; the first is line `top` of the image, which may lie in the padding. */
PG_SHARED void stage_strip(const pg_layer *layer, char *to, const char *image, int32_t zero_point, int64_t top,
                           int64_t lines, int64_t width) {
    const pg_window *w = &layer->window;
    const ptrdiff_t channels = (ptrdiff_t)layer->groups * layer->in_channels;
    const ptrdiff_t step = channels * pg_read_size(layer), in_step = channels * pg_type_size(layer->in_type);
    const uint32_t pad = (uint32_t)(zero_point + layer->in_offset);
    const uint32_t word = layer->arithmetic == PG_FLOAT   ? 0
                          : layer->arithmetic == PG_PAIRS ? (pad & 0xffff) * 0x10001u
                                                          : (pad & 0xff) * 0x1010101u;
    const int64_t left = pg_clamp(w->pad_left, 0, width);
    const int64_t right = pg_clamp((int64_t)w->pad_left + w->width, left, width);
    if (w->pad_left == 0 && width == w->width && top >= 0 && top + lines <= w->height) {
        stage_values(layer, to, image + top * width * in_step, lines * width * channels);
        return;
    }
    for (int64_t y = top; y < top + lines; y++, to += width * step) {
        if (y < 0 || y >= w->height || left == right) {
            stage_padding(to, word, width * step);
            continue;
        }
        stage_padding(to, word, left * step);
        stage_values(layer, to + left * step, image + (y * w->width + left - w->pad_left) * in_step,
                     (right - left) * channels);
        stage_padding(to + right * step, word, (width - right) * step);
    }
}

/* The left matrix for output lines `first` to `first + count` of a layer, staged in `space` if it has to be. */
PG_INLINE left_matrix left_of_lines(const pg_layer *layer, const char *image, int32_t zero_point, int32_t first,
                                    int32_t count, char *space) {
    const pg_window *w = &layer->window;
    const int64_t top = (int64_t)first * w->stride_y - w->pad_top;
    const ptrdiff_t step = (ptrdiff_t)layer->groups * layer->in_channels * pg_read_size(layer);
    ptrdiff_t line = w->width * step;
    const char *data = space;
    if (pg_is_staged(layer, TILING)) {
        line = pg_span_x(w, w->out_width) * step;
        stage_strip(layer, space, image, zero_point, top, pg_span_y(w, count), pg_span_x(w, w->out_width));
    } else {
        data = image + top * line;
    }
    return (left_matrix){
        .data = data, .pitch = {w->stride_y * line, w->stride_x * step}, .width = w->out_width,
        .count = count * w->out_width, .runs_down = w->kernel_y, .runs_across = pg_runs_across(layer),
        .steps = (int32_t)pg_run_steps(layer, TILING), .run_pitch = {w->dilation_y * line, w->dilation_x * step},
    };
}

#endif
