/* A depthwise convolution, with the convolution before it and the pointwise one after it where there are such.
 *
 * A task is a strip of output lines. For each panel of channels, the strip's input is written to padded planes,
 * [vector][line][pixel][lane] in floats, by the first convolution or from the input tensor. The depthwise results go to
 * the output, or to a strip of [pixel][channel] that the last convolution reads. The wide tensors between the three
 * layers never exist whole.
 *
 * Int8 runs in floats too: a product has 16 bits, so sums are exact, and one multiply-add does a whole vector with no
 * shuffle. Weights are floats, [vector][tap][lane]. */
#ifndef PG_DEPTHWISE_H
#define PG_DEPTHWISE_H

#include "engines.h"
#include "stage.h"

typedef struct {
    const pg_window *window;
    ptrdiff_t line; /* Bytes from one line of a plane to the next. */
    const char *weights;
    const char *bias;
} filter;

typedef void (*filter_function)(const filter *, const char *in, char *sums, int32_t lines);

/* Sums for `lines` output lines, packed together, `pixels` at a time. Each input is loaded once for all the taps of a
 * line of the window. The end of a line reads and writes up to `pixels` too far. A `kernel` of 0 means any window. */
PG_INLINE void filter_lines(const filter *f, const char *in, char *sums, int32_t lines, const int kernel,
                            const int stride, const int pixels) {
    const pg_window w = *f->window;
    const ptrdiff_t step = (kernel ? stride : w.stride_x) * (ptrdiff_t)VECTOR_BYTES, line = f->line;
    const char *const weights = f->weights;
    const vf bias = vf_load(f->bias);
    for (; lines > 0; lines--, in += w.stride_y * line, sums += (ptrdiff_t)w.out_width * VECTOR_BYTES) {
        for (ptrdiff_t x = 0; x < w.out_width; x += pixels) {
            vf sum[PG_FILTER_PIXELS];
            PG_UNROLL for (int i = 0; i < pixels; i++) sum[i] = bias;
            const char *tap = weights, *row = in + x * step;
            for (int32_t y = 0; y < w.kernel_y; y++, row += w.dilation_y * line) {
                if (kernel) {
                    vf weight[7];
                    PG_UNROLL for (int k = 0; k < kernel; k++) weight[k] = vf_load(tap + k * VECTOR_BYTES);
                    tap += kernel * VECTOR_BYTES;
                    PG_UNROLL for (int j = 0; j < (pixels - 1) * stride + kernel; j++) {
                        vf value = vf_load(row + j * VECTOR_BYTES);
                        PG_KEEP_IN_REGISTER(value);
                        PG_UNROLL for (int k = 0; k < kernel; k++) {
                            const int i = (j - k) / stride;
                            if (j >= k && (j - k) % stride == 0 && i < pixels) sum[i] = vf_fma(value, weight[k], sum[i]);
                        }
                    }
                    continue;
                }
                for (ptrdiff_t k = 0; k < w.kernel_x; k++, tap += VECTOR_BYTES) {
                    const char *first = row + k * w.dilation_x * VECTOR_BYTES;
                    PG_UNROLL for (int i = 0; i < pixels; i++) sum[i] = vf_fma(vf_load(first + i * step), vf_load(tap), sum[i]);
                }
            }
            PG_UNROLL for (int i = 0; i < pixels; i++) vf_store(sums + (x + i) * VECTOR_BYTES, sum[i]);
        }
    }
}

#define DEFINE_FILTER(kernel, stride)                                                                                  \
    static void filter_##kernel##_##stride(const filter *f, const char *in, char *sums, int32_t lines) {               \
        const int32_t width = f->window->out_width;                                                                    \
        if (kernel && pg_round_up(width, PG_FILTER_PIXELS - 1) < pg_round_up(width, PG_FILTER_PIXELS))                 \
            filter_lines(f, in, sums, lines, kernel, stride, PG_FILTER_PIXELS - 1);                                    \
        else filter_lines(f, in, sums, lines, kernel, stride, PG_FILTER_PIXELS);                                       \
    }
DEFINE_FILTER(0, 1)
#if PG_LANES > 1
DEFINE_FILTER(3, 1)
DEFINE_FILTER(3, 2)
DEFINE_FILTER(5, 1)
DEFINE_FILTER(5, 2)
DEFINE_FILTER(7, 1)
#endif

static inline filter_function filter_for(const pg_window *w) {
#if PG_LANES > 1
    if (w->dilation_x == 1 && w->stride_x <= 2) {
        if (w->kernel_x == 3) return w->stride_x == 1 ? filter_3_1 : filter_3_2;
        if (w->kernel_x == 5) return w->stride_x == 1 ? filter_5_1 : filter_5_2;
        if (w->kernel_x == 7 && w->stride_x == 1) return filter_7_1;
    }
#endif
    (void)w;
    return filter_0_1;
}

/* Copies lines of a tensor's channels, from `from` on, to planes. */
static inline void fill_planes(const pg_layer *layer, const sink *planes, const char *from, int vectors, int32_t columns,
                               int32_t lines) {
    const ptrdiff_t size = pg_type_size(layer->in_type), step = layer->groups * size, width = layer->window.width;
    const vi zero_point = vi_set(layer->in_zero_point);
    for (int32_t y = 0; y < lines; y++) {
        for (int v = 0; v < vectors; v++) {
            const char *in = from + y * width * step + v * PG_LANES * size;
            char *to = planes->data + y * planes->pitch.line + v * planes->vector;
            const int n = lanes_left(columns - v * PG_LANES);
            if (layer->in_type == PG_F32) {
                for (ptrdiff_t x = 0; x < width; x++) vf_store(to + x * VECTOR_BYTES, vf_read(in + x * step, n));
            } else {
                for (ptrdiff_t x = 0; x < width; x++)
                    vf_store(to + x * VECTOR_BYTES, vf_from_int(vi_read(in + x * step, PG_I8, n) - zero_point));
            }
        }
    }
}

/* Clears all of the planes but `count` lines from line `first`, which are filled for each panel. */
static inline void clear_borders(const pg_window *w, const pg_block_layout *at, char *planes, int vectors, int64_t first,
                                 int64_t count) {
    for (int v = 0; v < vectors; v++) {
        char *plane = planes + v * at->plane;
        ptrdiff_t from = 0;
        for (int64_t y = first; y < first + count; y++) {
            const ptrdiff_t start = y * at->line + (ptrdiff_t)w->pad_left * VECTOR_BYTES;
            stage_padding(plane + from, 0, start - from);
            from = start + (ptrdiff_t)w->width * VECTOR_BYTES;
        }
        stage_padding(plane + from, 0, at->plane - from);
    }
}

/* One plane through the depthwise convolution and its epilogue. */
static inline void filter_plane(const pg_block *p, const filter *f, finish_function finish, const char *plane, char *sums,
                                int32_t lines, const sink *out) {
    const pg_window *w = f->window;
    const filter_function run = filter_for(w);
    const int32_t at_once = (int32_t)pg_filter_lines(w);
    for (int32_t y = 0; y < lines; y += at_once) {
        const int32_t now = (int32_t)pg_min(at_once, lines - y), count = now * w->out_width;
        run(f, plane + (ptrdiff_t)y * w->stride_y * f->line, sums, now);
        if (p->whole_sums) {
            const vu bias = (vu)vi_load(channel_field(out->channels, 0, BIAS));
            for (char *sum = sums; sum != sums + (ptrdiff_t)count * VECTOR_BYTES; sum += VECTOR_BYTES)
                vi_store(sum, (vi)((vu)vi_round(vf_load(sum)) + bias));
        }
        finish(out, sums, count, y * out->pitch.line, 0);
    }
}

PG_INLINE sink with_constants(sink s, void *const *layer_operands) {
    s.channels = layer_operands[PG_CHANNELS];
    s.table = s.how->has_table ? layer_operands[PG_EXTRA] : NULL;
    return s;
}

PG_SHARED void run_block(const engine *before, finish_function finish, const engine *after, const pg_block *p,
                         void *const *operands, char *space, int32_t task) {
    const pg_layer *middle = &p->depthwise, *first = p->has_expand ? &p->expand : middle;
    const pg_layer *last = p->has_project ? &p->project : middle;
    const pg_window *w = &middle->window;
    void *const *expand = operands + PG_EXPAND_OPERANDS, *const *project = operands + PG_PROJECT_OPERANDS;
    const pg_block_layout at = pg_block_layout_of(p, TILING);
    const pg_share share = pg_share_of(&p->split, w->out_height, task);
    const int32_t channels = middle->groups, vectors = (int32_t)pg_divide_up(channels, PG_LANES);
    const int32_t panels = (int32_t)pg_divide_up(vectors, PG_PANEL);

    /* The lines of the depthwise convolution's input that this strip needs and that exist. */
    const int64_t top = (int64_t)share.first * w->stride_y - w->pad_top;
    const int32_t start = (int32_t)pg_clamp(top, 0, w->height);
    const int32_t lines = (int32_t)pg_clamp(top + pg_span_y(w, share.count), start, w->height) - start;
    const int64_t skipped = lines ? start - top : 0;
    char *planes = space + at.planes;
    clear_borders(w, &at, planes, (int)pg_min(PG_PANEL, vectors), skipped, lines);

    const char *image = (const char *)operands[PG_IN] + share.image * pg_image_bytes(first);
    left_matrix left = {0};
    if (p->has_expand && lines) left = left_of_lines(first, image, first->in_zero_point, start, lines, space + at.staged);
    const right_matrix widening = right_matrix_of(first, expand[PG_WEIGHTS], expand[PG_EXTRA], space);
    sink to_planes = {
        .how = &first->epilogue, .form = middle->in_type == PG_F32 ? PG_F32 : CENTERED, .offset = -middle->in_zero_point,
        .data = planes + skipped * at.line + (ptrdiff_t)w->pad_left * VECTOR_BYTES, .pitch = {at.line, VECTOR_BYTES},
        .vector = at.plane, .columns = PG_PANEL * PG_LANES,
    };

    sink out = tensor_sink(&last->epilogue, operands[PG_OUT], w->out_width, p->has_project ? last->out_channels : channels);
    const ptrdiff_t out_at = ((ptrdiff_t)share.image * w->out_height + share.first) * out.pitch.line;
    out.data += out_at;
    if (last->epilogue.has_residual) out.residual = (const char *)operands[PG_RESIDUAL] + out_at;
    sink filtered = out;
    if (p->has_project) {
        const ptrdiff_t size = pg_read_size(last);
        filtered = (sink){
            .how = &middle->epilogue, .form = size == 4 ? PG_F32 : size == 2 ? PG_I16 : PG_I8, .offset = last->in_offset,
            .data = space + at.filtered, .pitch = {w->out_width * at.pixel, at.pixel}, .vector = PG_LANES * size,
            .columns = vectors * PG_LANES,
        };
    }
    filtered = with_constants(filtered, operands);

    for (int32_t i = pg_part(panels, share.part, p->split.parts); i < pg_part(panels, share.part + 1, p->split.parts); i++) {
        const ptrdiff_t vector = (ptrdiff_t)i * PG_PANEL;
        const int wide = (int)pg_min(PG_PANEL, vectors - vector);
        if (!p->has_expand) {
            const ptrdiff_t first_value = (ptrdiff_t)start * w->width * channels + vector * PG_LANES;
            if (lines) fill_planes(middle, &to_planes, image + first_value * pg_type_size(middle->in_type), wide,
                                   channels - (int32_t)vector * PG_LANES, lines);
        } else if (lines) {
            to_planes = with_constants(to_planes, expand);
            to_planes.channels = channel_field(to_planes.channels, vector, BIAS);
            multiply_panel(before, &left, &widening, vector, wide, &to_planes);
        }
        for (int v = 0; v < wide; v++) {
            const sink column = sink_from(filtered, vector + v);
            const char *weights = (const char *)operands[PG_WEIGHTS] + (vector + v) * w->kernel_y * w->kernel_x * VECTOR_BYTES;
            const filter f = {w, at.line, weights, channel_field(column.channels, 0, REAL_BIAS)};
            filter_plane(p, &f, finish, planes + v * at.plane, space + at.sums, share.count, &column);
        }
    }
    if (!p->has_project) return;

    const int32_t out_vectors = (int32_t)pg_divide_up(last->out_channels, PG_LANES), pixels = share.count * w->out_width;
    const right_matrix narrowing = right_matrix_of(last, project[PG_WEIGHTS], project[PG_EXTRA], space);
    left = (left_matrix){.data = filtered.data, .pitch = filtered.pitch, .width = w->out_width, .count = pixels,
                         .runs_down = 1, .runs_across = 1, .steps = (int32_t)pg_run_steps(last, TILING)};
    out = with_constants(out, project);
    for (int32_t vector = 0; vector < out_vectors; vector += PG_PANEL) {
        const sink to = sink_from(out, vector);
        multiply_panel(after, &left, &narrowing, vector, (int)pg_min(PG_PANEL, out_vectors - vector), &to);
    }
}

PG_KERNEL(block_float) {
    const engine e = float_engine();
    run_block(&e, finish_real, &e, params, operands, space, task);
    return PG_OK;
}

PG_KERNEL(block_quantized) {
    const pg_block *p = params;
    const engine before = integer_engine(&p->expand, finish_quantized), after = integer_engine(&p->project, finish_quantized);
    run_block(&before, p->whole_sums ? finish_quantized : finish_exact, &after, p, operands, space, task);
    return PG_OK;
}

#endif
