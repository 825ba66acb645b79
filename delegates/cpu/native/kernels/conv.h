/* Convolutions and fully connected layers, as matrix products over the image where it lies or a staged strip of it.
 *
 * Images are [line][pixel][channel]. Weights are [group][panel][step][column], the steps running over the window's
 * lines, pixels and channels. A task is a strip of output lines of one image, and a share of the panels. */
#ifndef PG_CONV_H
#define PG_CONV_H

#include "engines.h"
#include "stage.h"

/* The sink for lines `y` on of an image, and the zero point of that image. */
static inline sink conv_sink(const pg_conv *p, void *const *operands, int32_t image, int32_t y, int32_t *zero_point) {
    const pg_layer *layer = &p->layer;
    const ptrdiff_t size = pg_type_size(layer->epilogue.type);
    const ptrdiff_t at = ((ptrdiff_t)image * p->out_image + (ptrdiff_t)y * p->out_line) * size;
    sink out = tensor_sink(&layer->epilogue, (char *)operands[PG_OUT] + at, 0, layer->out_channels);
    out.pitch = (pixel_pitch){p->out_line * size, p->out_step * size};
    out.channels = operands[PG_CHANNELS];
    if (layer->epilogue.has_table) out.table = operands[PG_EXTRA];
    if (layer->epilogue.has_residual) out.residual = (const char *)operands[PG_RESIDUAL] + at;
    *zero_point = layer->in_zero_point;
    if (p->dynamic) {
        out.ranges = (const pg_range *)operands[PG_RANGES] + (layer->epilogue.range_for_each_pixel ? y : image);
        *zero_point = out.ranges->zero_point;
    }
    return out;
}

PG_SHARED void convolve(multiply_function multiply, const engine *e, const pg_conv *p, void *const *operands,
                        char *space, int32_t task) {
    const pg_layer *layer = &p->layer;
    const pg_window *w = &layer->window;
    const pg_share share = pg_share_of(&p->split, w->out_height, task);
    const int32_t vectors = (int32_t)pg_divide_up(layer->out_channels, PG_LANES);
    const int32_t panels = (int32_t)pg_divide_up(vectors, PG_PANEL), all = panels * layer->groups;

    int32_t zero_point;
    const sink out = conv_sink(p, operands, share.image, share.first, &zero_point);
    const right_matrix right = right_matrix_of(layer, operands[PG_WEIGHTS], operands[PG_EXTRA], space);
    const left_matrix left = left_of_lines(layer, (const char *)operands[PG_IN] + share.image * pg_image_bytes(layer),
                                           zero_point, share.first, share.count, space + pg_conv_space(p, TILING));

    const int32_t first = pg_part(all, share.part, p->split.parts), end = pg_part(all, share.part + 1, p->split.parts);
    if (left.count == 1 && layer->groups == 1) {
        const int32_t vector = first * PG_PANEL, count = (int32_t)pg_min(vectors, end * PG_PANEL) - vector;
        const sink to = sink_from(out, vector);
        if (multiply_one_row(e, &left, &right, vector, count, &to)) return;
    }
    ptrdiff_t group = first / panels, vector = first % panels * PG_PANEL;
    for (int32_t i = first; i < end; i++, vector += PG_PANEL) {
        if (vector >= vectors) vector = 0, group++;
        const ptrdiff_t skipped = group * layer->out_channels * pg_type_size(layer->epilogue.type);
        left_matrix group_left = left;
        group_left.data += group * layer->in_channels * pg_read_size(layer);
        sink to = sink_from(out, vector);
        to.data += skipped, to.channels = channel_field(to.channels, group * vectors, BIAS);
        if (to.residual) to.residual += skipped;
        multiply(e, &group_left, &right, group * vectors + vector, (int)pg_min(PG_PANEL, vectors - vector), &to);
    }
}

PG_KERNEL(conv_float) {
    const engine e = float_engine();
    convolve(multiply_panel, &e, params, operands, space, task);
    return PG_OK;
}

PG_KERNEL(conv_quantized) {
    const engine e = integer_engine(&((const pg_conv *)params)->layer, finish_quantized);
    convolve(multiply_panel, &e, params, operands, space, task);
    return PG_OK;
}

PG_KERNEL(conv_dequantized) {
    const engine e = integer_engine(&((const pg_conv *)params)->layer, finish_dequantized);
    convolve(multiply_panel, &e, params, operands, space, task);
    return PG_OK;
}

#endif
