/* 3x3 convolutions of stride 1 by Winograd's F(2x2, 3x3) and F(4x4, 3x3), which need 2.25 and 4 times fewer products.
 *
 * A task is a strip of rows of output tiles, and a share of the panels. Its input becomes [point][tile][channel]; for
 * each panel, one matrix product a point gives [vector][tile][point][lane]; those become output lines. Weights are
 * [panel][point][step][column], transformed beforehand.
 *
 * Int8 is exact. Transformed inputs and weights fit int16, everything after is computed modulo 2^32, and the result is
 * 4 or 576 times the true sum; the lowering checks that no sum is too large to be recovered from that. */
#ifndef PG_WINOGRAD_H
#define PG_WINOGRAD_H

#include "conv.h"

/* The transforms along one axis, in place on x[0], x[s], x[2s], ..., for floats and for wrapping integers. */
#define DEFINE_TRANSFORMS(T)                                                                                           \
    PG_INLINE void spread_##T(T *x, const int s, const int size) {                                                     \
        if (size == 2) {                                                                                               \
            const T a = x[0], b = x[s], c = x[2 * s], d = x[3 * s];                                                    \
            x[0] = a - c, x[s] = b + c, x[2 * s] = c - b, x[3 * s] = d - b;                                            \
            return;                                                                                                    \
        }                                                                                                              \
        const T even = x[4 * s] - x[2 * s], odd = x[3 * s] - x[s];                                                     \
        const T a = plus_##T(x[4 * s], x[2 * s], -4), b = plus_##T(x[3 * s], x[s], -4);                                \
        x[0] = plus_##T(even, x[0] - x[2 * s], 4), x[5 * s] = plus_##T(x[5 * s] - x[3 * s], odd, -4);                  \
        x[s] = a + b, x[2 * s] = a - b, x[3 * s] = plus_##T(even, odd, 2), x[4 * s] = plus_##T(even, odd, -2);         \
    }                                                                                                                  \
    PG_INLINE void collect_##T(T *x, const int s, const int size) {                                                    \
        const T sum = x[s] + x[2 * s], difference = x[s] - x[2 * s];                                                   \
        if (size == 2) {                                                                                               \
            x[0] += sum, x[s] = difference + x[3 * s];                                                                 \
            return;                                                                                                    \
        }                                                                                                              \
        const T far_sum = x[3 * s] + x[4 * s], far_difference = x[3 * s] - x[4 * s];                                   \
        x[0] += sum + far_sum, x[s] = plus_##T(difference, far_difference, 2), x[2 * s] = plus_##T(sum, far_sum, 4);   \
        x[3 * s] = plus_##T(plus_##T(difference, far_difference, 8), x[5 * s], 4);                                     \
    }

/* a + b * times. */
PG_INLINE vf plus_vf(vf a, vf b, const int times) { return vf_fma(b, vf_set((float)times), a); }
PG_INLINE vu plus_vu(vu a, vu b, const int times) {
    return times < 0 ? a - b * (uint32_t)-times : a + b * (uint32_t)times;
}
DEFINE_TRANSFORMS(vf)
DEFINE_TRANSFORMS(vu)

#define EACH_POINT(count) PG_UNROLL for (int i = 0; i < (count); i++)

/* One input tile, all channels. A lane of integers is two channels: staged values are not negative, so the lane is
 * the number high * 2^16 + low, which is transformed whole; a negative low half then gives back what it borrowed. */
PG_INLINE void spread_tile(const char *in, pixel_pitch pitch, char *out, ptrdiff_t point, const int real,
                           const int size) {
    const int side = size + 2;
    for (ptrdiff_t c = 0; c < pitch.step; c += VECTOR_BYTES) {
        vf x[36];
        vu q[36];
        PG_UNROLL for (int y = 0; y < side; y++) {
            const char *row = in + y * pitch.line + c;
            if (real) {
                EACH_POINT(side) x[y * side + i] = vf_load(row + i * pitch.step);
                spread_vf(x + y * side, 1, size);
            } else {
                EACH_POINT(side) q[y * side + i] = (vu)vi_load(row + i * pitch.step);
                spread_vu(q + y * side, 1, size);
            }
        }
        char *to = out + c;
        PG_UNROLL for (int column = 0; column < side; column++) {
            real ? spread_vf(x + column, side, size) : spread_vu(q + column, side, size);
            EACH_POINT(side) {
                const int at = i * side + column;
                real ? vf_store(to, x[at]) : vi_store(to, (vi)(q[at] + ((q[at] & 0x8000) << 1)));
                to += point;
            }
        }
    }
}

/* One output tile, one vector of channels, to lines `line` bytes apart. Points run down the columns. */
PG_INLINE void collect_tile(const char *in, const char *bias, char *out, ptrdiff_t line, const int real,
                            const int size) {
    const int side = size + 2;
    vf x[36];
    vu q[36];
    PG_UNROLL for (int column = 0; column < side; column++) {
        const char *from = in + column * side * VECTOR_BYTES;
        if (real) {
            EACH_POINT(side) x[i * side + column] = vf_load(from + i * VECTOR_BYTES);
            collect_vf(x + column, side, size);
        } else {
            EACH_POINT(side) q[i * side + column] = (vu)vi_load(from + i * VECTOR_BYTES);
            collect_vu(q + column, side, size);
        }
    }
    PG_UNROLL for (int y = 0; y < size; y++) {
        real ? collect_vf(x + y * side, 1, size) : collect_vu(q + y * side, 1, size);
        EACH_POINT(size) {
            char *to = out + y * line + i * VECTOR_BYTES;
            if (real) {
                vf_store(to, x[y * side + i] + vf_load(bias));
            } else {
                /* 576 is 64 times 9, and 0x38e38e39 is the inverse of 9. */
                const vi sum = size == 2 ? (vi)q[y * side + i] >> 2 : (vi)(q[y * side + i] * 0x38e38e39u) >> 6;
                vi_store(to, (vi)((vu)sum + (vu)vi_load(bias)));
            }
        }
    }
}

typedef struct {
    void (*spread)(const char *in, pixel_pitch pitch, char *out, ptrdiff_t point);
    void (*collect)(const char *in, const char *bias, char *out, ptrdiff_t line);
} transforms;

#define DEFINE_TILES(name, real, size)                                                                                 \
    static void spread_##name(const char *in, pixel_pitch pitch, char *out, ptrdiff_t point) {                         \
        spread_tile(in, pitch, out, point, real, size);                                                                \
    }                                                                                                                  \
    static void collect_##name(const char *in, const char *bias, char *out, ptrdiff_t line) {                          \
        collect_tile(in, bias, out, line, real, size);                                                                 \
    }

/* The product of one point, for the panel that starts at vector `first_vector`. `s` lacks only the weights. */
typedef void (*point_function)(const engine *, const right_matrix *, sweep *s, ptrdiff_t first_vector, int vectors,
                               int32_t point, int32_t points);

static void multiply_point(const engine *e, const right_matrix *right, sweep *s, ptrdiff_t first_vector, int vectors,
                           int32_t point, int32_t points) {
    const int32_t steps = s->left.steps;
    const char *panel = right->weights + first_vector * points * steps * VECTOR_BYTES;
    take_chunk(e, right, panel, NULL, s, vectors, point * steps, steps, s->left.count);
    sweep_rows(e->sweeps, s, vectors, 0, s->left.count);
}

PG_SHARED void winograd(point_function multiply, const engine *e, transforms t, const pg_conv *p,
                        void *const *operands, char *space, int32_t task) {
    const pg_layer *layer = &p->layer;
    const pg_window *w = &layer->window;
    const pg_winograd_layout at = pg_winograd_layout_of(p, TILING);
    const int32_t size = p->tile, points = (size + 2) * (size + 2), across = (int32_t)pg_divide_up(w->out_width, size);
    const pg_share share = pg_share_of(&p->split, (int32_t)pg_divide_up(w->out_height, size), task);
    const int32_t tiles = share.count * across, top = share.first * size;
    const int32_t steps = (int32_t)pg_channel_steps(layer, TILING);
    const int32_t vectors = (int32_t)pg_divide_up(layer->out_channels, PG_LANES);
    const int32_t panels = (int32_t)pg_divide_up(vectors, PG_PANEL);
    const int32_t end = pg_part(panels, share.part + 1, p->split.parts);

    int32_t zero_point;
    const sink out = conv_sink(p, operands, share.image, top, &zero_point);
    const char *image = (const char *)operands[PG_IN] + share.image * pg_image_bytes(layer);
    const ptrdiff_t step = layer->in_channels * pg_read_size(layer), width = across * size + 2;
    for (int32_t row = 0; row < share.count; row++) {
        stage_strip(layer, space + at.staged, image, zero_point, top + row * size - w->pad_top, size + 2, width);
        for (ptrdiff_t x = 0; x < across; x++)
            t.spread(space + at.staged + x * size * step, (pixel_pitch){width * step, step},
                     space + at.spread + (row * across + x) * at.tile, at.point);
    }

    const ptrdiff_t tile_sums = (ptrdiff_t)points * VECTOR_BYTES, line = (ptrdiff_t)across * size * VECTOR_BYTES;
    sweep s = {
        .left = {.pitch = {0, at.tile}, .width = tiles, .count = tiles,
                 .runs_down = 1, .runs_across = 1, .steps = steps},
        .channels = no_bias, .out_pitch = {0, tile_sums}, .out_vector = tiles * tile_sums + VECTOR_BYTES,
    };
    for (int32_t i = pg_part(panels, share.part, p->split.parts); i < end; i++) {
        const ptrdiff_t vector = (ptrdiff_t)i * PG_PANEL;
        const int wide = (int)pg_min(PG_PANEL, vectors - vector);
        const right_matrix right = {.layer = layer, .weights = operands[PG_WEIGHTS]};
        for (int32_t point = 0; point < points; point++) {
            s.left.data = space + at.spread + point * at.point;
            s.out = space + at.sums + point * VECTOR_BYTES;
            multiply(e, &right, &s, vector, wide, point, points);
        }
        for (int32_t row = 0; row < share.count; row++) {
            for (int v = 0; v < wide; v++) {
                const sink column = sink_from(out, vector + v);
                const char *sums = space + at.sums + v * s.out_vector + (ptrdiff_t)row * across * tile_sums;
                for (ptrdiff_t x = 0; x < across; x++)
                    t.collect(sums + x * tile_sums, channel_field(column.channels, 0, BIAS),
                              space + at.lines + x * size * VECTOR_BYTES, line);
                for (int32_t y = 0; y < size && top + row * size + y < w->out_height; y++)
                    e->finish(&column, space + at.lines + y * line, w->out_width, (row * size + y) * out.pitch.line, 0);
            }
        }
    }
}

DEFINE_TILES(real_2, 1, 2)
DEFINE_TILES(real_4, 1, 4)

PG_KERNEL(winograd_float) {
    const pg_conv *p = params;
    const engine e = float_engine();
    const transforms small = {spread_real_2, collect_real_2}, large = {spread_real_4, collect_real_4};
    winograd(multiply_point, &e, p->tile == 2 ? small : large, p, operands, space, task);
    return PG_OK;
}

DEFINE_TILES(whole_2, 0, 2)
DEFINE_TILES(whole_4, 0, 4)

PG_KERNEL(winograd_integer) {
    const pg_conv *p = params;
    const engine e =
        integer_engine(&p->layer, has_real_results(&p->layer.epilogue) ? finish_dequantized : finish_quantized);
    const transforms small = {spread_whole_2, collect_whole_2}, large = {spread_whole_4, collect_whole_4};
    winograd(multiply_point, &e, p->tile == 2 ? small : large, p, operands, space, task);
    return PG_OK;
}

#endif
