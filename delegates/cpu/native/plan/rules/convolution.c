/* Convolutions, transposed convolutions and linear layers. Those with constant weights come here as fused groups. */
#include "rules.h"

#define MOST_PHASES 1024
#define FEWEST_UPRIGHT_CHANNELS 32

/* ---- Shapes ---- */

static void check_bias(pg_planner *p, const pg_node *node) {
    pg_check_floats(p, node);
    pg_bounds_attribute(p, node, "clamp");
    if (node->input_count > 2) pg_check_shape(p, node->inputs[2], PG_SHAPE(pg_input_shape(p, node, 1).at[0]));
}

static void infer_linear(pg_planner *p, const pg_node *node) {
    pg_shape shape = pg_input_shape(p, node, 0);
    const pg_shape weight = pg_input_shape(p, node, 1);
    pg_check(p, shape.rank && weight.rank == 2 && pg_last_size(&shape) == weight.at[1],
             "its weight does not suit its input");
    check_bias(p, node);
    shape.at[shape.rank - 1] = weight.at[0];
    pg_give(p, node->outputs[0], PG_F32, shape);
}

/* Gives the number of output channels. */
static int32_t check_filter(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), weight = pg_input_shape(p, node, 1);
    const int64_t groups = pg_integer_attribute(p, node, "groups", 1);
    const bool is_filter = x.rank == 4 && weight.rank == 4 && pg_elements(&weight) && groups >= 1;
    pg_check(p, is_filter && weight.at[0] % groups == 0 && x.at[3] == weight.at[3] * groups,
             "its weight does not suit its input");
    check_bias(p, node);
    return weight.at[0];
}

static void infer_conv(pg_planner *p, const pg_node *node) {
    pg_give(p, node->outputs[0], PG_F32, pg_slid_shape(p, node, check_filter(p, node)));
}

static void infer_conv_transpose(pg_planner *p, const pg_node *node) {
    const int32_t channels = check_filter(p, node);
    const pg_sliding s = pg_sliding_of(p, node);
    pg_shape shape = pg_input_shape(p, node, 0);
    for (int i = 0; i < 2; i++) {
        pg_check(p, shape.at[1 + i], "its input is empty");
        const int64_t full = (shape.at[1 + i] - 1) * s.strides[i] + (s.kernel[i] - 1) * s.dilations[i] + 1;
        shape.at[1 + i] = pg_size(p, full - s.padding[2 * i] - s.padding[2 * i + 1]);
    }
    shape.at[3] = channels;
    pg_give(p, node->outputs[0], PG_F32, shape);
}

static void lower_computed(pg_planner *p, const pg_node *node) {
    pg_need(p, pg_is(node, "linear") && pg_mode_of(p, node) == PG_FLOATS, "its weight or bias is not a constant");
    pg_lower_computed_linear(p, node);
}

/* ---- A layer's tensors ---- */

/* The integers and each row's range; or, for a depthwise kernel, the floats that the integers would stand for. */
static const pg_array *quantized_rows(pg_planner *p, const pg_value *value, int32_t rows, int type) {
    pg_array *made = pg_derived_form(p, value, 2LL * rows + (type == PG_F32));
    if (made->buffer) return made;
    const pg_array x = pg_dense(p, pg_real_array(p, value));
    const int32_t length = (int32_t)(pg_count(&x) / rows);
    made[0] = pg_new_array(p, type, x.shape);
    if (type == PG_I8) made[1] = pg_new_array(p, PG_I32, PG_SHAPE(rows, 2));
    const pg_quantize_rows params = {rows, length, pg_task_share(p, rows, length / 3.0, 1), type};
    pg_emit(p, &(pg_call){PG_KERNEL_quantize_rows, &params, {made[0], x, made[1]}, (double)pg_count(&x) / 3, {0}});
    return made;
}

/* What a kernel reads for the layer `first`, and writes for the layer `last`. */
static pg_layer_arrays arrays_of(pg_planner *p, const pg_fused_layer *first, const pg_fused_layer *last) {
    pg_layer_arrays arrays = {0};
    const pg_shape shape = pg_shape_of(p, first->input);
    if (first->mode == PG_DYNAMIC) {
        const int64_t rows =
            pg_is(first->node, "linear") ? pg_elements_between(&shape, 0, shape.rank - 1) : shape.at[0];
        const pg_array *quantized =
            quantized_rows(p, first->input, (int32_t)rows, first->is_depthwise ? PG_F32 : PG_I8);
        arrays.input = quantized[0];
        arrays.ranges = quantized[1];
    } else {
        arrays.input = pg_dense(p, (first->mode == PG_INTEGERS ? pg_stored_array : pg_real_array)(p, first->input));
    }
    const int type = last->mode == PG_INTEGERS || last->scaling.rounding ? last->output->type : PG_F32;
    const bool is_final = !last->residual && type == last->output->type;
    arrays.out = is_final ? pg_destination(p, last->output) : pg_new_array(p, type, pg_shape_of(p, last->output));
    if (last->residual) arrays.residual = pg_dense(p, pg_stored_array(p, last->residual));
    return arrays;
}

static int32_t pixel_step(const pg_array *out) {
    return pg_is_dense(out) ? pg_last_size(&out->shape) : out->strides[out->shape.rank - 2];
}

static void define_output(pg_planner *p, const pg_fused_layer *layer, pg_array out) {
    (out.type == layer->output->type ? pg_define : pg_define_real)(p, layer->output, out);
}

static pg_call call_on(const pg_layer_arrays *arrays, const void *params) {
    pg_call call = {.params = params, .operands = {arrays->out, arrays->input, arrays->residual, arrays->ranges}};
    pg_allow_reuse(&call, PG_RESIDUAL, 1);
    return call;
}

/* ---- Single layers ---- */

static int kernel_of(const pg_algorithm *a) {
    if (a->method == PG_WINOGRAD && a->has_half_sums) return PG_KERNEL_winograd_half;
    if (a->method == PG_WINOGRAD) return a->has_floats ? PG_KERNEL_winograd_float : PG_KERNEL_winograd_integer;
    if (a->method == PG_THIN) return PG_KERNEL_conv_thin;
    if (a->has_floats) return a->has_half_sums ? PG_KERNEL_conv_half : PG_KERNEL_conv_float;
    if (a->is_wide) return PG_KERNEL_conv_wide;
    return a->layer->product->type == PG_F32 ? PG_KERNEL_conv_dequantized : PG_KERNEL_conv_quantized;
}

void pg_convolve(pg_planner *p, const pg_algorithm *a, const pg_layer_arrays *arrays) {
    const int tile = a->packing.winograd_tile;
    pg_conv params = {
        .split = tile ? pg_split_winograd(&a->product, tile, p->target) : pg_split_product(&a->product, p->target),
        .out_image = arrays->out.strides[0],
        .out_line = arrays->out.strides[1],
        .out_step = arrays->out.strides[2],
        .dynamic = arrays->ranges.buffer != NULL,
        .tile = tile,
        .wide = a->is_wide,
    };
    pg_call call = call_on(arrays, &params);
    call.kernel = kernel_of(a);
    call.cycles = pg_product_cycles(&a->product, p->target);
    params.layer = pg_apply_algorithm(p, a, (int64_t)params.split.lines * a->product.window.out_width, call.operands);
    pg_emit(p, &call);
}

/* Strips, which stay in the cache and which threads share, are made of whole lines. So a long signal, which is one
 * line, is read as a column. Each tap is then a run of its own, which only enough channels pay for. */
static pg_window upright(pg_window w, int32_t channels) {
    if (w.height != 1 || w.out_height != 1 || w.kernel_y != 1 || w.pad_top || channels < FEWEST_UPRIGHT_CHANNELS)
        return w;
    return (pg_window){w.width, 1, w.out_width, 1, w.kernel_x, 1, w.stride_x, 1, w.dilation_x, 1, w.pad_left, 0};
}

static void lower_plain(pg_planner *p, const pg_fused_layer *layer, pg_layer_arrays arrays) {
    const pg_shape shape = arrays.input.shape;
    const int32_t pixels = (int32_t)pg_elements_between(&shape, 0, shape.rank - 1), step = pixel_step(&arrays.out);
    int32_t images = 1;
    pg_window w = pg_rows_window(pixels);
    if (pg_is(layer->node, "conv")) {
        const pg_window own = pg_window_of(p, layer->node);
        images = pg_is_pointwise(&own) && layer->mode != PG_DYNAMIC ? 1 : shape.at[0];
        w = pg_is_pointwise(&own) ? pg_rows_window(pixels / images)
                                  : upright(own, pg_last_size(&shape) / layer->groups);
    }
    arrays.out.shape = PG_SHAPE(images, w.out_height, w.out_width, pg_last_size(&arrays.out.shape));
    const int32_t strides[] = {w.out_height * w.out_width * step, w.out_width * step, step, 1};
    memcpy(arrays.out.strides, strides, sizeof strides);
    const pg_algorithm algorithm = pg_choose_product(p, layer, images, w, NULL);
    pg_convolve(p, &algorithm, &arrays);
}

/* Along one axis, the outputs `first`, `first + stride`, ... of a transposed convolution are a plain convolution. */
typedef struct {
    pg_taps taps;
    int32_t outputs, dilation, padding;
} phase;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static phase phase_of(pg_planner *p, const pg_sliding *s, int axis, int32_t size, int32_t out_size, int32_t first) {
    const int64_t stride = s->strides[axis], dilation = s->dilations[axis], start = first + s->padding[2 * axis];
    const int64_t common = common_divisor(dilation, stride), apart = stride / common, end = s->kernel[axis];
    int64_t last = end - 1;
    while (last >= pg_max(end - apart, 0) && (start - last * dilation) % stride) last--;
    phase result = {.outputs = (int32_t)pg_divide_up(out_size - first, stride), .dilation = 1, .padding = -size};
    if (last < pg_max(end - apart, 0)) return result;

    const int64_t padding = (last * dilation - start) / stride;
    pg_need(p, padding < INT32_MAX / 2, "its window is too long");
    result.taps = (pg_taps){(int32_t)last, (int32_t)-apart, (int32_t)(last / apart + 1)};
    result.padding = (int32_t)padding;
    if (result.taps.count > 1) result.dilation = (int32_t)(dilation / common);
    return result;
}

static pg_array part_of(pg_array x, const pg_sliding *s, int32_t y, int32_t z, const pg_window *w) {
    if (!x.buffer) return x;
    return pg_along(pg_along(x, 1, y, w->out_height, s->strides[0]), 2, z, w->out_width, s->strides[1]);
}

static void lower_transposed(pg_planner *p, const pg_fused_layer *layer, const pg_layer_arrays *arrays) {
    const pg_sliding s = pg_sliding_of(p, layer->node);
    const pg_shape in = arrays->input.shape, out = arrays->out.shape;
    pg_need(p, s.strides[0] * s.strides[1] <= MOST_PHASES, "its strides are too long");
    for (int32_t y = 0; y < pg_min(s.strides[0], out.at[1]); y++) {
        for (int32_t x = 0; x < pg_min(s.strides[1], out.at[2]); x++) {
            const phase down = phase_of(p, &s, 0, in.at[1], out.at[1], y);
            const phase across = phase_of(p, &s, 1, in.at[2], out.at[2], x);
            pg_window w = {in.at[1], in.at[2], down.outputs, across.outputs, 1, 1, 1, 1,
                           1,        1,        down.padding, across.padding};
            if (down.taps.count && across.taps.count) {
                w.kernel_y = down.taps.count;
                w.kernel_x = across.taps.count;
                w.dilation_y = down.dilation;
                w.dilation_x = across.dilation;
            }
            const pg_algorithm algorithm =
                pg_choose_product(p, layer, in.at[0], w, (pg_taps[]){down.taps, across.taps});
            pg_layer_arrays part = *arrays;
            part.out = part_of(arrays->out, &s, y, x, &w);
            part.residual = part_of(arrays->residual, &s, y, x, &w);
            pg_convolve(p, &algorithm, &part);
        }
    }
}

static void work_on_layers(pg_planner *p, const pg_fused_layer *expand, const pg_fused_layer *layer,
                           const pg_fused_layer *project) {
    pg_nodes nodes = {0};
    pg_add_nodes(&nodes, expand);
    pg_add_nodes(&nodes, layer);
    pg_add_nodes(&nodes, project);
    pg_work_on(p, nodes);
}

void pg_lower_layer(pg_planner *p, const pg_fused_layer *layer) {
    work_on_layers(p, NULL, layer, NULL);
    if (layer->mode == PG_BLOCKS) {
        pg_lower_block_layer(p, layer);
        return;
    }
    const pg_layer_arrays arrays = arrays_of(p, layer, layer);
    if (pg_is(layer->node, "conv_transpose")) lower_transposed(p, layer, &arrays);
    else lower_plain(p, layer, arrays);
    define_output(p, layer, arrays.out);
}

/* ---- Blocks around a depthwise layer ---- */

/* The kernel runs along lines, so an image that is one column is read as one line. */
static pg_window turned(pg_window w) {
    if (w.width != 1 || w.out_width != 1 || w.kernel_x != 1 || w.pad_left) return w;
    return (pg_window){1, w.height, 1, w.out_height, 1, w.kernel_y, 1, w.stride_y, 1, w.dilation_y, 0, w.pad_top};
}

/* Whether it goes from integers to floats, or from floats to integers, or both. */
static bool changes_type(const pg_fused_layer *layer) {
    return layer && (layer->scaling.rounding || (layer->mode == PG_INTEGERS && layer->product->type == PG_F32));
}

void pg_lower_block(pg_planner *p, const pg_fused_layer *expand, const pg_fused_layer *layer,
                    const pg_fused_layer *project) {
    work_on_layers(p, expand, layer, project);
    const int32_t images = pg_shape_of(p, layer->input).at[0];
    const pg_window w = turned(pg_window_of(p, layer->node));
    pg_algorithm before = {0}, after = {0};
    if (expand) before = pg_choose_tiles(p, expand, images, pg_window_of(p, expand->node), NULL);
    if (project) after = pg_choose_tiles(p, project, images, pg_window_of(p, project->node), NULL);
    if (before.is_wide) {
        pg_lower_layer(p, expand);
        pg_lower_block(p, NULL, layer, project);
        return;
    }
    const bool is_one_pixel = !expand && !project && !layer->sum && !changes_type(layer) && pg_covers_image(&w);
    const pg_algorithm middle = pg_choose_filter(p, layer, images, w, !is_one_pixel && pg_has_byte_filter(&w));
    const pg_product *first = expand ? &before.product : NULL, *last = project ? &after.product : NULL;
    pg_block params = {
        .has_expand = expand != NULL, .has_project = project != NULL, .split_biases = middle.has_split_biases};
    if (!pg_split_block(first, &middle.product, last, p->target, &params.split) || after.is_wide) {
        pg_lower_block(p, expand, layer, NULL);
        pg_lower_layer(p, project);
        return;
    }
    if (is_one_pixel) params.split.parts = 1;

    const pg_layer_arrays arrays = arrays_of(p, expand ? expand : layer, project ? project : layer);
    const int64_t lines = params.split.lines, read_lines = pg_min(lines * w.stride_y + pg_halo(&w), w.height);
    const bool is_mixed = changes_type(expand) || changes_type(layer) || changes_type(project);
    if (is_mixed) before.has_half_sums = after.has_half_sums = false;
    const bool has_half_sums = before.has_half_sums || after.has_half_sums;
    pg_call call = call_on(&arrays, &params);
    call.kernel = is_one_pixel        ? PG_KERNEL_depthwise_pixel
                  : is_mixed          ? PG_KERNEL_block_mixed
                  : has_half_sums     ? PG_KERNEL_block_half
                  : middle.has_floats ? PG_KERNEL_block_float
                                      : PG_KERNEL_block_quantized;
    call.cycles = pg_block_cycles(first, &middle.product, last, p->target);
    params.out_step = pixel_step(&arrays.out);
    params.depthwise = pg_apply_algorithm(p, &middle, 1, call.operands);
    if (expand)
        params.expand = pg_apply_algorithm(p, &before, read_lines * w.width, call.operands + PG_EXPAND_OPERANDS);
    if (project)
        params.project = pg_apply_algorithm(p, &after, lines * w.out_width, call.operands + PG_PROJECT_OPERANDS);
    pg_emit(p, &call);
    define_output(p, project ? project : layer, arrays.out);
}

const pg_rule pg_convolution_rules[] = {
    {"conv", "strides padding dilations groups clamp dynamic ", 2, 3, 1, infer_conv, lower_computed, false},
    {"linear", "clamp dynamic ", 2, 3, 1, infer_linear, lower_computed, false},
    {"conv_transpose", "strides crop dilations groups clamp ", 2, 3, 1, infer_conv_transpose, lower_computed, false},
    {0},
};
