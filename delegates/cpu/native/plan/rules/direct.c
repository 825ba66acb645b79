/* Integer layers on the kernels of direct.h, which suit microcontrollers and have `fixed` rounding. */
#include <stdlib.h>

#include "rules.h"

#define LARGEST_SUM (1LL << 47)

static int64_t bias_of(const pg_node *node, int32_t channel) {
    return node->input_count > 2 ? pg_clamp(pg_stored_integer(node->inputs[2], channel), -LARGEST_SUM, LARGEST_SUM) : 0;
}

static const pg_weight_sums *sums_of(pg_planner *p, const pg_node *node) {
    const pg_packing all_taps = pg_plain_packing(p, node->inputs[1], PG_AS_STORED);
    return pg_sum_weights(p, node->inputs[1], &all_taps);
}

bool pg_is_int8_layer(pg_planner *p, const pg_node *node) {
    if (!pg_is_layer(p, node) || pg_mode_of(p, node) != PG_INTEGERS) return false;
    if (!pg_is_int8(node->inputs[0]) || !pg_is_int8(node->outputs[0])) return false;
    const pg_weight_sums *sums = sums_of(p, node);
    for (int32_t i = 0; i < pg_input_shape(p, node, 1).at[0]; i++)
        if (255 * sums->outputs[i].absolute_sum + llabs(bias_of(node, i)) > INT32_MAX) return false;
    return sums->is_narrow;
}

/* Each group's channels are padded to whole blocks. A depthwise layer's blocks run across its groups. */
static void set_int8_constants(pg_planner *p, const pg_node *node, int32_t groups, pg_array *operands) {
    const pg_shape weight = pg_input_shape(p, node, 1);
    pg_packing how = pg_plain_packing(p, node->inputs[1], PG_AS_CENTRED_BYTES);
    how.groups = weight.at[0] == groups && pg_last_size(&weight) == 1 ? 1 : groups;
    how.lanes = how.columns = PG_DIRECT_BLOCK;
    operands[PG_DIRECT_WEIGHTS] = pg_pack(p, node->inputs[1], &how);

    const bool is_fixed = p->model->has_fixed_rounding;
    const int32_t outputs = weight.at[0] / how.groups, padded = pg_size(p, pg_round_up(outputs, PG_DIRECT_BLOCK));
    int32_t *biases;
    void *multipliers;
    operands[PG_DIRECT_BIASES] = pg_new_constant(p, PG_I32, PG_SHAPE(how.groups, padded), &biases);
    operands[PG_DIRECT_MULTIPLIERS] =
        pg_new_constant(p, PG_I32, PG_SHAPE(how.groups, padded, 1 + is_fixed), &multipliers);
    for (int32_t i = 0; i < weight.at[0]; i++) {
        const int32_t at = i / outputs * padded + i % outputs;
        biases[at] = (int32_t)bias_of(node, i);
        if (is_fixed) ((pg_multiplier *)multipliers)[at] = pg_fixed_product_multiplier(node, i);
        else ((float *)multipliers)[at] = pg_product_multiplier(node, i);
    }
}

static void set_wide_channels(pg_planner *p, const pg_node *node, int64_t depth, pg_array *operands) {
    const pg_shape out = pg_output_shape(p, node);
    const int bits = 8 * (int)(pg_type_size(node->inputs[0]->type) + pg_type_size(node->inputs[1]->type));
    const int32_t outputs = pg_last_size(&out);
    int64_t *biases;
    pg_multiplier *multipliers;
    operands[PG_DIRECT_BIASES] = pg_new_constant(p, PG_I64, PG_SHAPE(outputs), &biases);
    operands[PG_DIRECT_MULTIPLIERS] = pg_new_constant(p, PG_I32, PG_SHAPE(outputs, 2), &multipliers);
    for (int32_t i = 0; i < outputs; i++) {
        biases[i] = bias_of(node, i);
        const float multiplier = pg_product_multiplier(node, i);
        if (p->model->has_fixed_rounding) multipliers[i] = pg_fixed_product_multiplier(node, i);
        else memcpy(&multipliers[i].significand, &multiplier, sizeof multiplier);
        pg_need(p, depth < (LARGEST_SUM - llabs(biases[i])) >> bits, "its sums may be too large");
    }
}

/* How many lines must wait for the output to take the input's place; 0 if it cannot, or little is saved. */
static int32_t held_lines(const pg_planner *p, const pg_node *node, const pg_direct *params, const pg_call *call) {
    const pg_array *out = &call->operands[PG_DIRECT_OUT], *x = &call->operands[PG_DIRECT_IN];
    const pg_window *w = &params->window;
    const int32_t held = (int32_t)pg_max(w->pad_top, 0) + 1;
    const bool dies = node->inputs[0]->sole_reader == node && x->buffer->home == PG_ARENA && pg_fills_buffer(x);
    const bool is_same_size = w->height == w->out_height && w->stride_y == 1 && x->buffer->bytes == out->buffer->bytes;
    const bool is_worth_it = p->target->threads == 1 && 2 * held <= w->height;
    return dies && is_same_size && is_worth_it && !params->transposed && !params->weights_for_each_image ? held : 0;
}

/* The call has its kernel, input and constants, and the parameters their window, groups and weights. */
static void finish(pg_planner *p, const pg_node *node, int32_t images, pg_direct *params, pg_call *call) {
    const pg_window *w = &params->window;
    const pg_array out = pg_result(p, node->outputs[0]);
    const pg_value *bias = node->input_count > 2 ? node->inputs[2] : NULL;
    call->operands[PG_DIRECT_OUT] = out;
    params->in_channels = pg_last_size(&call->operands[PG_DIRECT_IN].shape) / params->groups;
    params->out_channels = pg_last_size(&out.shape) / params->groups;
    params->input = pg_stored_as(node->inputs[0], PG_UNBOUNDED);
    params->out = pg_stored_as(node->outputs[0], pg_bounds_attribute(p, node, "clamp"));
    params->short_multipliers = node->inputs[0]->type == PG_I16 && (!bias || bias->type == PG_I64);
    params->float_multipliers = !p->model->has_fixed_rounding;
    params->held = held_lines(p, node, params, call);
    if (params->held) call->reusable[0] = call->operands[PG_DIRECT_IN].buffer;

    const double each_output = (double)pg_window_taps(w) * params->in_channels / 2 + 4;
    const double cycles = (double)w->out_width * pg_last_size(&out.shape) * each_output;
    params->split = pg_split_lines(p, images, w->out_height, cycles);
    call->params = params;
    call->cycles = (double)images * w->out_height * cycles;
    pg_emit(p, call);
}

static pg_window transposed_window(pg_planner *p, const pg_node *node) {
    const pg_sliding s = pg_sliding_of(p, node);
    const pg_shape in = pg_input_shape(p, node, 0), out = pg_output_shape(p, node);
    return (pg_window){
        in.at[1],
        in.at[2],
        out.at[1],
        out.at[2],
        (int32_t)s.kernel[0],
        (int32_t)s.kernel[1],
        (int32_t)s.strides[0],
        (int32_t)s.strides[1],
        (int32_t)s.dilations[0],
        (int32_t)s.dilations[1],
        (int32_t)s.padding[0],
        (int32_t)s.padding[2],
    };
}

void pg_lower_direct_layer(pg_planner *p, const pg_node *node) {
    pg_need(p, pg_is_layer(p, node), "its weight or bias is not a constant");
    const pg_array x = pg_dense(p, pg_stored_array(p, node->inputs[0]));
    const pg_shape weight = pg_input_shape(p, node, 1);
    pg_direct params = {.groups = (int32_t)pg_integer_attribute(p, node, "groups", 1), .weights.type = PG_I8};
    params.transposed = pg_is(node, "conv_transpose");
    if (!pg_is(node, "linear")) params.window = params.transposed ? transposed_window(p, node) : pg_window_of(p, node);
    const bool has_rows = pg_is(node, "linear") || (!params.transposed && pg_is_pointwise(&params.window));
    if (has_rows) params.window = pg_rows_window((int32_t)(pg_count(&x) / pg_last_size(&x.shape)));

    pg_call call = {.operands = {[PG_DIRECT_IN] = x}};
    if (pg_is_int8_layer(p, node)) {
        call.kernel = p->model->has_fixed_rounding ? PG_KERNEL_conv_fixed : PG_KERNEL_conv_direct;
        set_int8_constants(p, node, params.groups, call.operands);
    } else {
        const bool is_narrow = sums_of(p, node)->is_narrow;
        const pg_packing how =
            pg_plain_packing(p, node->inputs[1], is_narrow ? PG_AS_CENTRED_BYTES : PG_AS_CENTRED_SHORTS);
        call.kernel = PG_KERNEL_conv_fixed_wide;
        call.operands[PG_DIRECT_WEIGHTS] = pg_pack(p, node->inputs[1], &how);
        params.weights.type = is_narrow ? PG_I8 : PG_I16;
        set_wide_channels(p, node, pg_elements_between(&weight, 1, weight.rank), call.operands);
    }
    finish(p, node, has_rows ? 1 : x.shape.at[0], &params, &call);
}

/* Every matrix of the output's batch, dense. */
static pg_array whole_batch(pg_planner *p, pg_array x, pg_shape out) {
    memcpy(out.at + out.rank - 2, x.shape.at + x.shape.rank - 2, 2 * sizeof *out.at);
    pg_size(p, pg_elements_between(&out, 0, out.rank - 2) * pg_elements_between(&out, out.rank - 2, out.rank));
    return pg_dense(p, pg_broadcast(x, out));
}

/* A linear layer whose weights differ for each matrix. */
void pg_lower_direct_matmul(pg_planner *p, const pg_node *node) {
    const pg_shape out = pg_output_shape(p, node);
    pg_array second = pg_stored_array(p, node->inputs[1]);
    if (!pg_integer_attribute(p, node, "transpose_b", 0))
        second = pg_swapped(second, second.shape.rank - 2, second.shape.rank - 1);
    pg_direct params = {.window = pg_rows_window(out.at[out.rank - 2]), .groups = 1, .weights_for_each_image = true};
    params.weights = pg_stored_as(node->inputs[1], PG_UNBOUNDED);

    pg_call call = {.kernel = PG_KERNEL_conv_fixed_wide};
    call.operands[PG_DIRECT_IN] = whole_batch(p, pg_stored_array(p, node->inputs[0]), out);
    call.operands[PG_DIRECT_WEIGHTS] = whole_batch(p, second, out);
    set_wide_channels(p, node, pg_last_size(&second.shape), call.operands);
    finish(p, node, (int32_t)pg_elements_between(&out, 0, out.rank - 2), &params, &call);
}
