/* A depthwise convolution, with the convolution before it and the pointwise one after it where there are such.
 *
 * A task is a strip of output lines. For each panel of channels, the strip's input is written to padded planes,
 * [vector][line][pixel][lane] in floats or int8, by the first convolution or from the input tensor. The depthwise
 * results go to the output, or to a strip of [pixel][channel] that the last convolution reads. The wide tensors
 * between the three layers never exist whole. */
#ifndef PG_DEPTHWISE_H
#define PG_DEPTHWISE_H

#include "byte_filter.h"
#include "engines.h"
#include "stage.h"

/* The outputs that the planes of a panel share should stay in the first-level cache. */
#define BAND_BYTES (32 << 10)

/* What one task works on. */
typedef struct {
    const pg_block *block;
    void *const *operands;
    char *space;
    pg_block_layout at;
    pg_share share;
    int32_t start, lines; /* The lines of the depthwise convolution's input that it needs and that exist. */
    int64_t skipped;      /* Lines of padding above those. */
    int32_t band;         /* Output lines that each plane gives in its turn. */
} strip;

PG_INLINE multiply_function multiply_of(const engine *e) { return e->multiply ? e->multiply : multiply_panel; }
PG_INLINE int has_byte_planes(const pg_block *p) { return PG_DOT && p->depthwise.arithmetic == PG_BYTES; }

PG_INLINE sink with_constants(sink s, void *const *layer_operands) {
    s.channels = layer_operands[PG_CHANNELS];
    s.table = s.how->has_table ? layer_operands[PG_EXTRA] : NULL;
    return s;
}

/* The inside of the planes. */
static inline sink plane_sink(const strip *s) {
    const pg_layer *middle = &s->block->depthwise;
    const int bytes = has_byte_planes(s->block);
    const ptrdiff_t step = bytes ? PG_LANES : VECTOR_BYTES;
    return (sink){
        .how = &s->block->expand.epilogue, .form = bytes ? PG_I8 : middle->in_type == PG_F32 ? PG_F32 : CENTERED,
        .offset = bytes ? 0 : -middle->in_zero_point, .pitch = {s->at.line, step}, .vector = s->at.plane,
        .data = s->space + s->at.planes + s->skipped * s->at.line + middle->window.pad_left * step,
        .columns = PG_PANEL * PG_LANES,
    };
}

/* Pads all of the planes but their inside, which is filled for each panel. It writes up to a vector too far. */
static inline void pad_planes(const strip *s, const sink *inside, int vectors) {
    const pg_layer *middle = &s->block->depthwise;
    const uint32_t word = inside->form == PG_I8 ? ((uint32_t)middle->in_zero_point & 0xff) * 0x01010101u : 0;
    for (int v = 0; v < vectors; v++) {
        char *plane = s->space + s->at.planes + v * s->at.plane, *from = plane;
        for (ptrdiff_t y = 0; y < s->lines; y++) {
            char *line = inside->data + v * inside->vector + y * inside->pitch.line;
            stage_padding(from, word, line - from);
            from = line + middle->window.width * inside->pitch.step;
        }
        stage_padding(from, word, plane + s->at.plane - from);
    }
}

/* One vector's int8 of each pixel. */
PG_INLINE void copy_pixels(char *to, const char *from, ptrdiff_t step, ptrdiff_t count) {
#if PG_NARROWS
    for (vi four = vi_set(0); count >= 4; count -= 4, to += VECTOR_BYTES) {
        from = vi_load_words(&four, from, step);
        vi_store(to, four);
    }
#endif
    for (ptrdiff_t x = 0; x < count; x++) memcpy(to + x * PG_LANES, from + x * step, PG_LANES);
}

/* Copies the input tensor's channels from `first` on to the planes. */
static inline void fill_planes(const strip *s, const sink *planes, ptrdiff_t first, int vectors) {
    const pg_layer *layer = &s->block->depthwise;
    const ptrdiff_t size = pg_type_size(layer->in_type);
    const ptrdiff_t step = layer->groups * size, width = layer->window.width;
    const char *image = (const char *)s->operands[PG_IN] + s->share.image * pg_image_bytes(layer);
    const vi zero_point = vi_set(layer->in_zero_point);
    for (ptrdiff_t y = 0; y < s->lines; y++) {
        for (int v = 0; v < vectors; v++) {
            const char *in = image + (s->start + y) * width * step + (first + v * PG_LANES) * size;
            char *to = planes->data + y * planes->pitch.line + v * planes->vector;
            const int n = lanes_left(layer->groups - first - v * PG_LANES);
#define EACH_PIXEL for (ptrdiff_t x = 0; x < width; x++)
            if (planes->form == PG_F32) EACH_PIXEL vf_store(to + x * VECTOR_BYTES, vf_read(in + x * step, n));
            else if (planes->form == CENTERED)
                EACH_PIXEL vf_store(to + x * VECTOR_BYTES, vf_from_int(vi_read(in + x * step, PG_I8, n) - zero_point));
            else if (n == PG_LANES) copy_pixels(to, in, step, width);
            else EACH_PIXEL vi_store_i8(to + x * PG_LANES, vi_load_i8_n(in + x * step, n));
#undef EACH_PIXEL
        }
    }
}

/* A filter can end its pixels in registers, unless they have a residual. */
PG_INLINE register_epilogue filter_epilogue(const sink *out) {
    return out->residual ? (register_epilogue){.kind = KEEP_SUMS} : register_epilogue_for(out);
}

/* Some lines of one plane, by way of sums in working space. `out` stands at their first channel. */
PG_SHARED void filter_and_finish(const strip *s, filter f, filter_function run, finish_function finish, const char *in,
                                 const sink *out, int32_t first, int32_t lines) {
    const pg_window *w = f.window;
    f.end = (register_epilogue){.kind = KEEP_SUMS};
    f.out_pitch = (pixel_pitch){(ptrdiff_t)w->out_width * VECTOR_BYTES, VECTOR_BYTES};
    char *const sums = s->space + s->at.sums;
    const int32_t at_once = pg_filter_lines(w);
    for (int32_t y = 0; y < lines; y += at_once) {
        const int32_t count = (int32_t)pg_min(at_once, lines - y);
        run(&f, in + (ptrdiff_t)y * w->stride_y * f.line, sums, count);
        finish(out, sums, count * w->out_width, (first + y) * out->pitch.line, 0);
    }
}

/* The planes of one panel through the depthwise convolution. They take turns, a band of lines each, so that the
 * outputs which they share stay in the first-level cache. */
static inline void filter_planes(const strip *s, filter *f, filter_function run, finish_function finish,
                                 ptrdiff_t first_vector, int vectors, const sink *out) {
    const pg_window *w = f->window;
    const ptrdiff_t weight_bytes = (ptrdiff_t)pg_filter_words(&s->block->depthwise) * VECTOR_BYTES;
    for (int32_t y = 0; y < s->share.count; y += s->band) {
        const int32_t lines = (int32_t)pg_min(s->band, s->share.count - y);
        for (ptrdiff_t vector = first_vector; vector < first_vector + vectors; vector++) {
            const char *in =
                s->space + s->at.planes + (vector - first_vector) * s->at.plane + y * (w->stride_y * f->line);
            f->weights = (const char *)s->operands[PG_WEIGHTS] + vector * weight_bytes;
            f->channels = channel_field(out->channels, vector, BIAS);
#if PG_DOT
            if (has_byte_planes(s->block) && !is_three_by_three(w)) {
                group_pixels(s->space + s->at.grouped, in, pg_span_y(w, lines) * f->line);
                in = s->space + s->at.grouped;
            }
#endif
            if (f->end.kind != KEEP_SUMS && out->columns >= (vector + 1) * PG_LANES) {
                run(f, in, out->data + vector * out->vector + y * out->pitch.line, lines);
            } else {
                const sink column = sink_from(*out, vector);
                filter_and_finish(s, *f, run, finish, in, &column, y, lines);
            }
        }
    }
}

/* The first two layers, a panel at a time. */
static inline void filter_strip(const strip *s, const engine *e, finish_function finish, const sink *out) {
    const pg_block *p = s->block;
    const int32_t vectors = (int32_t)pg_divide_up(p->depthwise.groups, PG_LANES);
    const int32_t panels = (int32_t)pg_divide_up(vectors, PG_PANEL);
    const int32_t end = pg_part(panels, s->share.part + 1, p->split.parts);
    void *const *constants = s->operands + PG_EXPAND_OPERANDS;
    sink planes = plane_sink(s);
    pad_planes(s, &planes, (int)pg_min(PG_PANEL, vectors));

    const pg_window *w = &p->depthwise.window;
    filter f = {w, s->at.line, .split_biases = p->split_biases, .end = filter_epilogue(out), .out_pitch = out->pitch,
                .has_scales = p->depthwise.in_type != PG_F32, .seen = out->seen};
    filter_function run = float_filter_for(w);
#if PG_DOT
    if (has_byte_planes(p)) run = byte_filter_for(w);
#endif

    const ptrdiff_t weight_bytes = (ptrdiff_t)pg_filter_words(&p->depthwise) * VECTOR_BYTES;
    left_matrix left = {0};
    const right_matrix right = right_matrix_of(&p->expand, constants[PG_WEIGHTS], constants[PG_EXTRA], s->space);
    if (p->has_expand && s->lines) {
        const char *image = (const char *)s->operands[PG_IN] + s->share.image * pg_image_bytes(&p->expand);
        left = left_of_lines(&p->expand, image, p->expand.in_zero_point, s->start, s->lines, s->space + s->at.staged);
        planes = with_constants(planes, constants);
    }
    for (int32_t panel = pg_part(panels, s->share.part, p->split.parts); panel < end; panel++) {
        const ptrdiff_t vector = (ptrdiff_t)panel * PG_PANEL;
        const int wide = (int)pg_min(PG_PANEL, vectors - vector);
        prefetch_bytes(out->channels, panel * (ptrdiff_t)PANEL_CHANNEL_BYTES, PANEL_CHANNEL_BYTES);
        prefetch_bytes(s->operands[PG_WEIGHTS], vector * weight_bytes, wide * weight_bytes);
        if (left.count) {
            planes.channels = channel_field(constants[PG_CHANNELS], vector, BIAS);
            multiply_of(e)(e, &left, &right, vector, wide, &planes);
        } else {
            fill_planes(s, &planes, vector * PG_LANES, wide);
        }
        filter_planes(s, &f, run, finish, vector, wide, out);
    }
}

static inline void project_strip(const strip *s, const engine *e, const sink *filtered, const sink *out) {
    const pg_layer *layer = &s->block->project;
    const int32_t vectors = (int32_t)pg_divide_up(layer->out_channels, PG_LANES);
    const int32_t width = s->block->depthwise.window.out_width;
    void *const *constants = s->operands + PG_PROJECT_OPERANDS;
    const right_matrix right = right_matrix_of(layer, constants[PG_WEIGHTS], constants[PG_EXTRA], s->space);
    const left_matrix left = {
        .data = filtered->data, .pitch = filtered->pitch, .width = width, .count = s->share.count * width,
        .runs_down = 1, .runs_across = 1, .steps = (int32_t)pg_run_steps(layer, TILING),
    };
    for (int32_t vector = 0; vector < vectors; vector += PG_PANEL) {
        const sink to = sink_from(with_constants(*out, constants), vector);
        multiply_of(e)(e, &left, &right, vector, (int)pg_min(PG_PANEL, vectors - vector), &to);
    }
}

PG_SHARED int run_block(const engine *before, finish_function finish, const engine *after, const pg_block *p,
                        void *const *operands, char *space, int32_t task) {
    const pg_layer *middle = &p->depthwise, *last = p->has_project ? &p->project : middle;
    const pg_window *w = &middle->window;
    strip s = {p, operands, space, pg_block_layout_of(p, TILING), pg_share_of(&p->split, w->out_height, task),
               0, 0, 0, 0};
    const int64_t top = (int64_t)s.share.first * w->stride_y - w->pad_top;
    s.start = (int32_t)pg_clamp(top, 0, w->height);
    s.lines = (int32_t)pg_clamp(top + pg_span_y(w, s.share.count), s.start, w->height) - s.start;
    s.skipped = s.lines ? s.start - top : 0;

    sink out = tensor_sink(&last->epilogue, operands[PG_OUT], w->out_width, p->out_step);
    const ptrdiff_t out_at = ((ptrdiff_t)s.share.image * w->out_height + s.share.first) * out.pitch.line;
    out.data += out_at;
    out.columns = last->groups * last->out_channels;
    if (last->epilogue.has_residual) out.residual = (const char *)operands[PG_RESIDUAL] + out_at;

    sink filtered = out;
    if (p->has_project) {
        const ptrdiff_t size = pg_read_size(last);
        filtered = (sink){
            .how = &middle->epilogue, .form = size == 4 ? PG_F32 : size == 2 ? PG_I16 : PG_I8,
            .offset = last->in_offset, .data = space + s.at.filtered,
            .pitch = {w->out_width * s.at.pixel, s.at.pixel}, .vector = PG_LANES * size,
            .columns = (int32_t)pg_round_up(middle->groups, PG_LANES),
        };
    }
    const int64_t touched = w->out_width * pg_min(filtered.pitch.step, PG_CACHE_LINE);
    s.band = (int32_t)pg_max(BAND_BYTES / touched, 4) & -2; /* The 3x3 byte filter takes lines in pairs. */
    char seen[VECTOR_BYTES] = {0};
    filtered = with_constants(filtered, operands);
    if (middle->epilogue.has_rounding && middle->in_type == PG_F32) filtered.seen = seen;
    filter_strip(&s, before, finish, &filtered);
    if (p->has_project) project_strip(&s, after, &filtered, &out);
    return filtered.seen && any_nan(vf_load(seen)) ? PG_NOT_A_NUMBER : PG_OK;
}

/* A depthwise convolution whose window is its whole input, as in a streaming model. It needs no planes. */
PG_KERNEL(depthwise_pixel) {
    (void)space;
    const pg_block *p = params;
    const pg_layer *layer = &p->depthwise;
    const int real = layer->in_type == PG_F32;
    const ptrdiff_t size = real ? 4 : 1, taps = (ptrdiff_t)pg_filter_words(layer), step = layer->groups * size;
    const char *image = (const char *)operands[PG_IN] + task * taps * step;
    const char *weights = operands[PG_WEIGHTS];
    char *pixel = (char *)operands[PG_OUT] + (ptrdiff_t)task * p->out_step * size;
    const sink out = with_constants(tensor_sink(&layer->epilogue, pixel, 1, layer->groups), operands);
    filter f = {.split_biases = p->split_biases, .has_scales = !real, .end = filter_epilogue(&out)};
    const vi zero_point = vi_set(layer->in_zero_point);
    EACH_VECTOR(layer->groups, {
        f.channels = channel_field(out.channels, i / PG_LANES, BIAS);
        const char *in = image + i * size;
        vf sum[1][PG_PANEL] = {{vf_load(channel_field(f.channels, 0, REAL_BIAS))}};
        for (ptrdiff_t k = 0; k < taps; k++, weights += VECTOR_BYTES) {
            const vf x = real ? vf_read(in + k * step, n) : vf_from_int(vi_read(in + k * step, PG_I8, n) - zero_point);
            sum[0][0] = vf_fma(x, vf_load(weights), sum[0][0]);
        }
        if (n < PG_LANES) f.end = (register_epilogue){.kind = KEEP_SUMS};
        char kept[VECTOR_BYTES];
        end_pixels(&f, sum, f.end.kind == KEEP_SUMS ? kept : pixel + i * size, 1, 1);
        if (f.end.kind == KEEP_SUMS) {
            const sink column = sink_from(out, i / PG_LANES);
            (real ? finish_floats : finish_exact)(&column, kept, 1, 0, 0);
        }
    });
    return PG_OK;
}

PG_KERNEL(block_float) {
    const engine e = float_engine();
    return run_block(&e, finish_floats, &e, params, operands, space, task);
}

PG_KERNEL(block_quantized) {
    const pg_block *p = params;
    const engine before = integer_engine(&p->expand, finish_quantized);
    const engine after = integer_engine(&p->project, finish_quantized);
    return run_block(&before, finish_exact, &after, p, operands, space, task);
}

PG_INLINE engine engine_for(const pg_layer *layer) {
    if (layer->in_type == PG_F32) return float_engine();
    return integer_engine(layer, has_real_results(&layer->epilogue) ? finish_dequantized : finish_quantized);
}

/* Each layer reads floats or int8, and gives either. */
PG_KERNEL(block_mixed) {
    const pg_block *p = params;
    const engine before = engine_for(&p->expand), after = engine_for(&p->project);
    const finish_function of_integers = has_real_results(&p->depthwise.epilogue) ? finish_exact_floats : finish_exact;
    return run_block(&before, p->depthwise.in_type == PG_F32 ? finish_floats : of_integers, &after, p, operands, space,
                     task);
}

#endif
