/* Products of tensors that are known only at run time, attention, and recurrent layers. */
#include "rules.h"

#define PLAIN_FLOATS ((pg_epilogue){.type = PG_F32, .low = -INFINITY, .high = INFINITY})

/* Of an array of up to four axes. */
static pg_strides strides_of(const pg_array *x) {
    const int rank = x->shape.rank;
    return (pg_strides){
        .outer = rank > 3 ? x->strides[rank - 4] : 0,
        .inner = rank > 2 ? x->strides[rank - 3] : 0,
        .row = x->shape.at[rank - 2] > 1 ? x->strides[rank - 2] : 1,
        .column = x->shape.at[rank - 1] > 1 ? x->strides[rank - 1] : 1,
    };
}

static pg_array with_forward_strides(pg_planner *p, pg_array x) {
    for (int axis = 0; axis < x.shape.rank; axis++) {
        if (x.shape.at[axis] == 1) x.strides[axis] = 0;
        if (x.strides[axis] < 0) return pg_reshaped(pg_dense(p, x), x.shape);
    }
    return x;
}

static pg_array with_contiguous_rows(pg_planner *p, pg_array x) {
    const bool has_them = !x.shape.rank || pg_last_size(&x.shape) == 1 || x.strides[x.shape.rank - 1] == 1;
    return with_forward_strides(p, has_them ? x : pg_dense(p, x));
}

static pg_array matrices_swapped(pg_array x) { return pg_swapped(x, x.shape.rank - 2, x.shape.rank - 1); }

/* An array that is laid out so that a transpose that follows, such as the merging of heads, moves nothing. */
static pg_array result_for_reader(pg_planner *p, const pg_value *value, int type) {
    const pg_node *reader = value->sole_reader;
    const pg_shape shape = pg_shape_of(p, value);
    if (!pg_is(reader, "transpose")) return pg_new_array(p, type, shape);
    const pg_shape order = pg_shape_attribute(p, reader, "permutation");
    if (pg_last_size(&order) != shape.rank - 1) return pg_new_array(p, type, shape);
    int32_t inverse[PG_MAX_RANK];
    for (int axis = 0; axis < order.rank; axis++) inverse[order.at[axis]] = axis;
    return pg_transposed(pg_new_array(p, type, pg_output_shape(p, reader)), inverse);
}

/* ---- Matrix products ---- */

enum { OUT, FIRST, SECOND, CHANNELS };

/* The inputs hold floats, or pairs of int16 along their depth as int32. `given` has the output's batch axes. */
static void multiply_batch(pg_planner *p, const pg_array given[CHANNELS + 1], const pg_epilogue *epilogue) {
    pg_call call = {.operands = {given[OUT], given[FIRST], given[SECOND], given[CHANNELS]}};
    pg_array *arrays = call.operands;
    pg_merge_axes(arrays, CHANNELS, arrays[OUT].shape.rank - 2);
    const pg_shape out = arrays[OUT].shape;
    for (int32_t index = 0; out.rank > 4 && index < out.at[0]; index++) {
        const pg_array part[] = {pg_entry_of(arrays[OUT], index), pg_entry_of(arrays[FIRST], index),
                                 pg_entry_of(arrays[SECOND], index), arrays[CHANNELS]};
        multiply_batch(p, part, epilogue);
    }
    if (out.rank > 4) return;

    const bool has_floats = arrays[FIRST].type == PG_F32;
    const int32_t count = (int32_t)pg_elements_between(&out, 0, out.rank - 2), rows = out.at[out.rank - 2];
    const int32_t depth = pg_last_size(&arrays[FIRST].shape), columns = pg_last_size(&out);
    const double cycles = depth * (double)pg_divide_up(columns, p->tiling.lanes) / 2;
    const int64_t shared_lines = pg_max(pg_task_share(p, (int64_t)count * rows, cycles, 1), PG_TILE_ROWS);
    const int64_t lines = pg_min(pg_min(shared_lines, rows), pg_max(p->target->cache_bytes / 8 / depth, 96));
    pg_matmul params = {
        .layer = {.arithmetic = has_floats ? PG_FLOAT : PG_PAIRS, .epilogue = *epilogue},
        .split = {count, (int32_t)lines, 1},
        .inner = out.at[out.rank - 3],
        .rows = rows,
        .depth = depth,
        .columns = columns,
        .out = strides_of(&arrays[OUT]),
        .a = strides_of(&arrays[FIRST]),
        .b = strides_of(&arrays[SECOND]),
    };
    pg_choose_chunks(&params.layer, depth, lines, p->target);
    call.kernel = has_floats ? PG_KERNEL_matmul_float : PG_KERNEL_matmul_integer;
    call.params = &params;
    call.cycles = (double)count * rows * cycles;
    pg_emit(p, &call);
}

static void multiply(pg_planner *p, pg_array out, pg_array x, pg_array y, pg_epilogue epilogue, float scale) {
    const int lanes = p->tiling.lanes, columns = lanes * p->tiling.panel;
    float *numbers;
    pg_array arrays[] = {out, x, y, pg_new_constant(p, PG_F32, PG_SHAPE(columns, PG_CHANNEL_FIELDS), &numbers)};
    for (int i = 0; i < columns; i++) numbers[pg_channel_index(i, PG_SCALE_FIELD, lanes)] = scale;
    for (int i = FIRST; i <= SECOND; i++) {
        pg_shape shape = out.shape;
        memcpy(shape.at + shape.rank - 2, arrays[i].shape.at + arrays[i].shape.rank - 2, 2 * sizeof *shape.at);
        arrays[i] = pg_broadcast(arrays[i], shape);
    }
    multiply_batch(p, arrays, &epilogue);
}

/* The integers less their zero point, as int16, two to a word along the last axis. */
static pg_array in_pairs(pg_planner *p, pg_array x, const pg_value *like) {
    const int last = x.shape.rank - 1;
    const int32_t depth = x.shape.at[last];
    x = pg_rescaled(p, x, PG_I16, pg_zero_point(like, 0), 1, 0);
    pg_shape shape = x.shape;
    if (depth % 2) {
        shape.at[last]++;
        const pg_array even = pg_new_array(p, PG_I16, shape), end = pg_along(even, last, depth, 1, 1);
        pg_copy_into(p, x, pg_along(even, last, 0, depth, 1));
        pg_copy_into(p, pg_broadcast(pg_new_constant(p, PG_I16, PG_SCALAR, NULL), end.shape), end);
        x = even;
    }
    x.type = PG_I32;
    shape.at[last] /= 2;
    return pg_reshaped(x, shape);
}

static void infer_matmul(pg_planner *p, const pg_node *node) {
    pg_shape a = pg_input_shape(p, node, 0), b = pg_input_shape(p, node, 1);
    pg_expect(&p->guard, a.rank >= 2 && b.rank >= 2, "a matrix has fewer than two axes");
    a.rank -= 2;
    b.rank -= 2;
    const bool is_transposed = pg_integer_attribute(p, node, "transpose_b", 0);
    pg_check(p, a.at[a.rank + 1] == b.at[b.rank + is_transposed], "its matrices cannot be multiplied");
    pg_shape shape = pg_broadcast_shapes(p, a, b);
    shape.at[shape.rank++] = a.at[a.rank];
    shape.at[shape.rank++] = b.at[b.rank + !is_transposed];
    pg_give(p, node->outputs[0], pg_common_type(p, node, 0, 2), shape);
}

static void lower_integer_matmul(pg_planner *p, const pg_node *node, bool is_transposed) {
    const pg_value *a = node->inputs[0], *b = node->inputs[1], *output = node->outputs[0];
    const pg_array x = pg_stored_array(p, a), y = pg_stored_array(p, b);
    const bool fits = a->type != PG_I16 && b->type != PG_I16 && pg_last_size(&x.shape) <= INT32_MAX / (255 * 255);
    pg_need(p, fits, "its sums may not fit in 32 bits");
    pg_need(p, output->type != PG_U8 && output->type != PG_F16, "its output is unsigned or float16");
    pg_epilogue epilogue = PLAIN_FLOATS;
    if (pg_is_quantized(output)) {
        const pg_stored stored = pg_stored_as(output, PG_UNBOUNDED);
        epilogue = (pg_epilogue){stored.type, (float)stored.low, (float)stored.high, .zero_point = stored.zero_point};
    }
    const pg_array out = result_for_reader(p, output, output->type), first = in_pairs(p, x, a);
    const pg_array second = matrices_swapped(in_pairs(p, is_transposed ? y : matrices_swapped(y), b));
    multiply(p, out, first, second, epilogue, pg_product_multiplier(node, 0));
    pg_define(p, output, out);
}

static void lower_matmul(pg_planner *p, const pg_node *node) {
    const bool is_transposed = pg_integer_attribute(p, node, "transpose_b", 0);
    if (pg_is_activation(node->inputs[0]) && pg_is_activation(node->inputs[1])) {
        const bool is_wide = node->inputs[0]->type == PG_I16 || node->inputs[1]->type == PG_I16;
        if (is_wide && pg_has_only_activations(node)) pg_lower_direct_matmul(p, node);
        else lower_integer_matmul(p, node, is_transposed);
        return;
    }
    pg_need(p, pg_real_type(node->inputs[0]) == PG_F32, "its elements are plain integers");
    const pg_array out = result_for_reader(p, node->outputs[0], PG_F32);
    const pg_array x = with_contiguous_rows(p, pg_real_array(p, node->inputs[0]));
    const pg_array y = with_forward_strides(p, pg_real_array(p, node->inputs[1]));
    multiply(p, out, x, is_transposed ? matrices_swapped(y) : y, PLAIN_FLOATS, 0);
    pg_define_real(p, node->outputs[0], out);
}

void pg_lower_computed_linear(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_dense(p, pg_real_array(p, node->inputs[0]));
    const pg_array weight = with_forward_strides(p, pg_real_array(p, node->inputs[1]));
    const int32_t depth = weight.shape.at[1], rows = (int32_t)(pg_count(&x) / depth);
    const pg_bounds clamp = pg_bounds_attribute(p, node, "clamp");
    pg_array out = pg_new_array(p, PG_F32, PG_SHAPE(rows, weight.shape.at[0]));
    multiply(p, out, pg_reshaped(x, PG_SHAPE(rows, depth)), matrices_swapped(weight), PLAIN_FLOATS, 0);
    if (node->input_count > 2) out = pg_combine(p, PG_ADD, out, pg_real_array(p, node->inputs[2]), clamp);
    else if (!pg_is_unbounded(clamp))
        out = pg_combine(p, PG_ADD, out, pg_new_constant(p, PG_F32, PG_SCALAR, NULL), clamp);
    pg_define_real(p, node->outputs[0], pg_reshaped(out, pg_output_shape(p, node)));
}

/* ---- Attention ---- */

static void infer_attention(pg_planner *p, const pg_node *node) {
    const pg_shape query = pg_input_shape(p, node, 0), key = pg_input_shape(p, node, 1),
                   value = pg_input_shape(p, node, 2);
    pg_check_floats(p, node);
    pg_expect(&p->guard, query.rank == 4 && key.rank == 4 && value.rank == 4, "attention needs four axes");
    pg_check_shape(p, node->inputs[1], PG_SHAPE(query.at[0], query.at[1], key.at[2], query.at[3]));
    pg_check_shape(p, node->inputs[2], PG_SHAPE(key.at[0], key.at[1], key.at[2], value.at[3]));
    if (node->input_count > 3) {
        const pg_shape scores = PG_SHAPE(query.at[0], query.at[1], query.at[2], key.at[2]);
        const pg_shape both = pg_broadcast_shapes(p, scores, pg_input_shape(p, node, 3));
        pg_check(p, pg_same_shape(&both, &scores), "its mask does not broadcast to its scores");
    }
    pg_give_moved(p, node, PG_SHAPE(query.at[0], query.at[1], query.at[2], value.at[3]));
}

static void lower_attention(pg_planner *p, const pg_node *node) {
    const pg_array query = with_contiguous_rows(p, pg_real_array(p, node->inputs[0]));
    const pg_array key = with_forward_strides(p, pg_real_array(p, node->inputs[1]));
    const pg_array value = with_forward_strides(p, pg_real_array(p, node->inputs[2]));
    const pg_array out = result_for_reader(p, node->outputs[0], PG_F32);
    pg_attention params = {
        .heads = query.shape.at[1],
        .queries = query.shape.at[2],
        .keys = key.shape.at[2],
        .depth = query.shape.at[3],
        .value_depth = value.shape.at[3],
        .out = strides_of(&out),
        .query = strides_of(&query),
        .key = strides_of(&key),
        .value = strides_of(&value),
        .scale = (float)pg_float_attribute(p, node, "scale", 1),
        .has_mask = node->input_count > 3,
        .causal = pg_integer_attribute(p, node, "causal", 0) != 0,
    };
    pg_array mask = PG_NO_ARRAY;
    if (params.has_mask) {
        const pg_shape scores = PG_SHAPE(query.shape.at[0], params.heads, params.queries, params.keys);
        mask = pg_broadcast(with_contiguous_rows(p, pg_real_array(p, node->inputs[3])), scores);
        params.mask = strides_of(&mask);
    }
    const int32_t images = query.shape.at[0] * params.heads;
    const int64_t rows = (int64_t)images * params.queries;
    const double cycles = params.keys * (((double)params.depth + params.value_depth) / 2 + 12) / p->tiling.lanes;
    const int64_t lines = pg_min(pg_max(pg_task_share(p, rows, cycles, 1), PG_TILE_ROWS), params.queries);
    params.split = (pg_split){images, (int32_t)lines, 1};
    pg_emit(p, &(pg_call){PG_KERNEL_attention, &params, {out, query, key, value, mask}, (double)rows * cycles, {0}});
    pg_define_real(p, node->outputs[0], out);
}

/* ---- Recurrent layers. An LSTM takes a cell after its hidden state, and a GRU a second bias after its first. ---- */

static void infer_recurrent(pg_planner *p, const pg_node *node) {
    const int has_cell = pg_is(node, "lstm");
    const pg_shape x = pg_input_shape(p, node, 0), hidden = pg_input_shape(p, node, 1);
    pg_check_floats(p, node);
    pg_check(p, x.rank == 3 && hidden.rank == 2 && x.at[1] && hidden.at[0] == x.at[0],
             "its state does not suit its input");
    const int32_t size = hidden.at[1], width = pg_size(p, (3LL + has_cell) * size);
    pg_check_shape(p, node->inputs[1 + has_cell], hidden);
    pg_check_shape(p, node->inputs[2 + has_cell], PG_SHAPE(width, x.at[2]));
    pg_check_shape(p, node->inputs[3 + has_cell], PG_SHAPE(width, size));
    for (int32_t i = 4 + has_cell; i < node->input_count; i++) pg_check_shape(p, node->inputs[i], PG_SHAPE(width));
    pg_give_moved(p, node, PG_SHAPE(x.at[0], x.at[1], size));
    for (int32_t i = 1; i < node->output_count; i++) pg_give(p, node->outputs[i], PG_F32, hidden);
}

static pg_fused_layer float_layer(const pg_node *node, int weight, const pg_value *bias) {
    return (pg_fused_layer){.node = node,
                            .weight = node->inputs[weight],
                            .bias = bias,
                            .mode = PG_FLOATS,
                            .groups = 1,
                            .clamp = PG_UNBOUNDED};
}

/* All times' inputs go through their weight at once, and one kernel does the rest. */
static void lower_recurrent(pg_planner *p, const pg_node *node) {
    const int has_cell = pg_is(node, "lstm"), weights = 2 + has_cell;
    pg_need(p, pg_integer_attribute(p, node, "reset_after", 1), "its reset gate comes before the recurrent product");
    for (int32_t i = weights; i < node->input_count; i++)
        pg_need(p, node->inputs[i]->data, "its weights are not constants");
    const pg_fused_layer projection = float_layer(node, weights, node->inputs[weights + 2]);
    const pg_fused_layer recurrence = float_layer(node, weights + 1, has_cell ? NULL : node->inputs[weights + 3]);
    const pg_shape shape = pg_output_shape(p, node);
    const int32_t rows = shape.at[0] * shape.at[1], width = pg_input_shape(p, node, weights).at[0];

    pg_layer_arrays arrays = {.input = pg_dense(p, pg_real_array(p, node->inputs[0]))};
    arrays.out = pg_new_array(p, PG_F32, PG_SHAPE(1, rows, 1, width));
    const pg_algorithm all_times = pg_choose_product(p, &projection, 1, pg_rows_window(rows), NULL);
    pg_convolve(p, &all_times, &arrays);

    const pg_algorithm one_time = pg_choose_tiles(p, &recurrence, 1, pg_rows_window(1), NULL);
    pg_recurrent params = {.batch = shape.at[0], .length = shape.at[1], .size = shape.at[2]};
    params.reverse = pg_integer_attribute(p, node, "reverse", 0) != 0;
    params.clip = has_cell ? (float)pg_float_attribute(p, node, "cell_clip", INFINITY) : 0;
    pg_call call = {has_cell ? PG_KERNEL_lstm : PG_KERNEL_gru, &params, {[1] = arrays.out}, 0, {0}};
    call.cycles = rows * pg_product_cycles(&one_time.product, p->target);
    params.layer = pg_apply_algorithm(p, &one_time, 1, call.operands);
    for (int i = 1; i < weights; i++) call.operands[1 + i] = pg_dense(p, pg_real_array(p, node->inputs[i]));
    for (int32_t i = 0; i < node->output_count; i++)
        call.operands[i ? PG_EXTRA + i : 0] = pg_new_array(p, PG_F32, pg_shape_of(p, node->outputs[i]));
    pg_emit(p, &call);
    for (int32_t i = 0; i < node->output_count; i++)
        pg_define_real(p, node->outputs[i], call.operands[i ? PG_EXTRA + i : 0]);
}

const pg_rule pg_product_rules[] = {
    {"matmul", "transpose_b ", 2, 2, 1, infer_matmul, lower_matmul, false},
    {"attention", "scale causal ", 3, 4, 1, infer_attention, lower_attention, false},
    {"lstm", "reverse cell_clip ", 6, 6, 3, infer_recurrent, lower_recurrent, false},
    {"gru", "reverse reset_after ", 6, 6, 2, infer_recurrent, lower_recurrent, false},
    {0},
};
