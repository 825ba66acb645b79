/* Reductions, rankings, softmax and normalization. */
#include "rules.h"

/* A bit for each axis that the node reduces. */
static unsigned reduced_axes(pg_planner *p, const pg_node *node, int rank) {
    if (pg_is(node, "arg_reduce")) return 1u << pg_axis_attribute(p, node, rank);
    if (!pg_is(node, "reduce")) return 0;
    const pg_shape axes = pg_shape_attribute(p, node, "axes");
    unsigned bits = 0;
    for (int i = 0; i < axes.rank; i++) {
        pg_expect(&p->guard, axes.at[i] < rank && !(bits >> axes.at[i] & 1), "an axis is not in its tensor");
        bits |= 1u << axes.at[i];
    }
    return bits;
}

static int reduction_op(pg_planner *p, const pg_node *node) {
    static const int ops[] = {PG_ADD, PG_ADD, PG_MUL, PG_MAXIMUM, PG_MINIMUM};
    if (pg_is(node, "arg_reduce")) return PG_ARGMAX + pg_choice_attribute(p, node, "kind", "argmax argmin ");
    return ops[pg_choice_attribute(p, node, "kind", "sum mean prod max min ")];
}

static void infer_reduce(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0);
    const unsigned axes = reduced_axes(p, node, x.rank);
    const bool keeps_axes = pg_integer_attribute(p, node, "keep_dims", 0);
    pg_shape shape = {0};
    for (int axis = 0; axis < x.rank; axis++)
        if (keeps_axes || !(axes >> axis & 1)) shape.at[shape.rank++] = axes >> axis & 1 ? 1 : x.at[axis];
    if (pg_is(node, "mean")) pg_check_floats(p, node);
    pg_give(p, node->outputs[0], reduction_op(p, node) >= PG_ARGMAX ? PG_I64 : pg_real_type(node->inputs[0]), shape);
}

pg_reduction pg_gather_axes(pg_planner *p, const pg_node *node, pg_array x) {
    unsigned axes = reduced_axes(p, node, x.shape.rank);
    int end = x.shape.rank, count = 0;
    for (int axis = 0; axis < x.shape.rank; axis++)
        if (x.shape.at[axis] == 1) axes &= ~(1u << axis);
    while (axes && !(axes >> (end - 1) & 1)) end--;

    int32_t order[PG_MAX_RANK];
    for (int axis = 0; axis < end; axis++)
        if (!(axes >> axis & 1)) order[count++] = axis;
    const int first = count;
    for (int axis = 0; axis < x.shape.rank; axis++)
        if (axes >> axis & 1 || axis >= end) order[count++] = axis;
    x = pg_dense(p, pg_transposed(x, order));
    return (pg_reduction){x, (int32_t)pg_elements_between(&x.shape, 0, first),
                          (int32_t)pg_elements_between(&x.shape, first, end),
                          (int32_t)pg_elements_between(&x.shape, end, x.shape.rank)};
}

static void check_signed(pg_planner *p, const pg_node *node) {
    pg_need(p, node->inputs[0]->type != PG_U8 && node->outputs[0]->type != PG_U8, "its integers are unsigned");
}

static void lower_reduce(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    const int op = reduction_op(p, node);
    const bool has_integers = op == PG_ADD && pg_has_only_activations(node);
    const pg_reduction r = pg_gather_axes(p, node, has_integers ? pg_stored_array(p, input) : pg_real_array(p, input));
    const pg_array out = pg_new_array(p, has_integers ? output->type : pg_real_type(output), pg_output_shape(p, node));
    const int32_t count = pg_is(node, "mean") ? r.length : 1;
    pg_reduce params = {
        r.outer, r.length, r.inner, .op = op, .type = r.x.type, .out_type = out.type, .scale = (float)count};
    int kernel = out.type == PG_F32 ? PG_KERNEL_reduce_float : PG_KERNEL_reduce_scalar;
    if (has_integers) {
        const pg_stored stored = pg_stored_as(output, PG_UNBOUNDED);
        check_signed(p, node);
        pg_need(p, r.length < 1LL << (31 - 8 * pg_type_size(input->type)), "its sums may not fit in 32 bits");
        kernel = PG_KERNEL_reduce_quantized;
        params.scale = pg_average_multiplier(node, count);
        params.in_zero_point = pg_zero_point(input, 0);
        params.zero_point = stored.zero_point;
        params.low = (float)stored.low;
        params.high = (float)stored.high;
    }
    const int64_t units = r.outer * pg_divide_up(r.inner, kernel == PG_KERNEL_reduce_scalar ? 1 : p->tiling.lanes);
    params.share = pg_task_share(p, units, r.length, 1);
    pg_emit(p, &(pg_call){kernel, &params, {out, r.x}, (double)units * r.length, {0}});
    (has_integers ? pg_define : pg_define_real)(p, output, out);
}

static void infer_along_axis(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0);
    pg_axis_attribute(p, node, x.rank);
    if (!pg_is(node, "cumsum")) pg_check_floats(p, node);
    pg_give_moved(p, node, x);
}

static void lower_cumsum(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_dense(p, pg_real_array(p, node->inputs[0])), out = pg_new_array(p, x.type, x.shape);
    const int axis = pg_axis_attribute(p, node, x.shape.rank);
    pg_reduce params = {.length = x.shape.at[axis], .type = x.type, .out_type = x.type};
    params.outer = (int32_t)pg_elements_between(&x.shape, 0, axis);
    params.inner = (int32_t)pg_elements_between(&x.shape, axis + 1, x.shape.rank);
    params.share = pg_task_share(p, params.outer, 4.0 * params.length * params.inner, 1);
    pg_emit(p, &(pg_call){PG_KERNEL_cumsum, &params, {out, x}, 4 * (double)pg_count(&x), {0}});
    pg_define_real(p, node->outputs[0], out);
}

/* ---- Along rows ---- */

pg_array pg_on_rows(pg_planner *p, pg_call call, int type) {
    const pg_array x = pg_dense(p, call.operands[1]);
    const int32_t length = pg_last_size(&x.shape), rows = (int32_t)(pg_count(&x) / length);
    const int32_t leading[] = {rows, length, pg_task_share(p, rows, length * call.cycles, 1)};
    memcpy((void *)call.params, leading, sizeof leading);
    call.operands[0] = pg_new_array(p, type, x.shape);
    call.operands[1] = x;
    call.cycles *= (double)pg_count(&x);
    pg_allow_reuse(&call, 1, 1);
    pg_emit(p, &call);
    return call.operands[0];
}

pg_array pg_softmax_powers(pg_planner *p, const pg_node *node, int64_t first, int32_t one) {
    const int32_t count = 1 << 8 * pg_type_size(node->inputs[0]->type);
    const int32_t *powers =
        (const int32_t *)(const void *)pg_table_of(p, node, PG_I32, first + count).buffer->data + first;
    bool is_sound = powers[0] == one;
    for (int32_t i = 0; i < count; i++) is_sound &= powers[i] >= 0 && powers[i] <= one;
    pg_expect(&p->guard, is_sound, "a softmax's table makes no sense");
    return pg_constant_at(p, powers, PG_I32, PG_SHAPE(count));
}

static void lower_softmax(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    const int last = input->shape.count - 1, axis = pg_axis_attribute(p, node, last + 1);
    pg_softmax params = {.logarithm = pg_is(node, "log_softmax"), .type = PG_F32, .out_type = PG_F32};
    if (params.logarithm || !pg_has_only_activations(node)) {
        const pg_call call = {
            PG_KERNEL_softmax_float, &params, {[1] = pg_swapped(pg_real_array(p, input), axis, last)}, 1, {0}};
        pg_define_real(p, output, pg_swapped(pg_on_rows(p, call, PG_F32), axis, last));
        return;
    }
    check_signed(p, node);
    const int64_t unit = llrint(fmin(0x1p32 / pg_scale(output, 0), 0x1p62));
    memcpy(params.unit, &unit, sizeof unit);
    params.type = input->type;
    params.out_type = output->type;
    params.zero_point = pg_zero_point(output, 0);
    params.low = (int32_t)pg_least(output->type);
    params.high = (int32_t)pg_greatest(output->type);
    const pg_array x = pg_swapped(pg_stored_array(p, input), axis, last),
                   powers = pg_softmax_powers(p, node, 0, 1 << 20);
    const pg_call call = {PG_KERNEL_softmax_quantized, &params, {[1] = x, powers}, 8, {0}};
    pg_define(p, output, pg_swapped(pg_on_rows(p, call, output->type), axis, last));
}

static void infer_norm(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0);
    pg_check_floats(p, node);
    pg_expect(&p->guard, x.rank, "a norm's input has no axes");
    for (int32_t i = 1; i < node->input_count; i++) pg_check_shape(p, node->inputs[i], PG_SHAPE(pg_last_size(&x)));
    pg_give_moved(p, node, x);
}

static float epsilon_of(pg_planner *p, const pg_node *node) {
    return (float)pg_float_attribute(p, node, "epsilon", 1e-5);
}

static void lower_integer_norm(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    pg_expect(&p->guard, pg_is_activation(input) && pg_is_activation(output), "a norm in float has a table");
    const pg_array x = pg_stored_array(p, input);
    const int64_t count = 2LL * pg_last_size(&x.shape);
    const int32_t *table = (const int32_t *)(const void *)pg_table_of(p, node, PG_I32, 3 + count).buffer->data;
    pg_integer_norm params = {.centre = pg_is(node, "layer_norm"), .epsilon = {table[0], table[1]}, .shift = table[2]};
    params.input = pg_stored_as(input, PG_UNBOUNDED);
    params.out = pg_stored_as(output, PG_UNBOUNDED);
    const pg_array factors = pg_constant_at(p, table + 3, PG_I32, PG_SHAPE((int32_t)count));
    const pg_call call = {PG_KERNEL_normalize_integer, &params, {[1] = x, factors}, 6, {0}};
    pg_define(p, output, pg_on_rows(p, call, output->type));
}

static void lower_norm(pg_planner *p, const pg_node *node) {
    if (node->table) {
        lower_integer_norm(p, node);
        return;
    }
    pg_normalize params = {.centre = pg_is(node, "layer_norm"), .epsilon = epsilon_of(p, node)};
    pg_call call = {PG_KERNEL_normalize, &params, .cycles = 0.5};
    for (int32_t i = 0; i < node->input_count; i++)
        call.operands[1 + i] = pg_dense(p, pg_real_array(p, node->inputs[i]));
    pg_define_real(p, node->outputs[0], pg_on_rows(p, call, PG_F32));
}

static void lower_batch_norm(pg_planner *p, const pg_node *node) {
    enum { X, WEIGHT, BIAS, MEAN, VARIANCE };
    pg_array given[VARIANCE + 1];
    for (int i = 0; i <= VARIANCE; i++) given[i] = pg_real_array(p, node->inputs[i]);
    const pg_array epsilon = pg_scalar_constant(p, PG_F32, &(float){epsilon_of(p, node)});
    const pg_array variance = pg_combine(p, PG_ADD, given[VARIANCE], epsilon, PG_UNBOUNDED);
    pg_unary root = {.function.op = PG_SQRT};
    const pg_array deviation = pg_map(p, (pg_elementwise){PG_KERNEL_unary, &root, 1, {variance}, .cycles = 1}, PG_F32);
    const pg_array factor = pg_combine(p, PG_DIV, given[WEIGHT], deviation, PG_UNBOUNDED);
    const pg_array centred = pg_combine(p, PG_SUB, given[X], given[MEAN], PG_UNBOUNDED);
    const pg_array scaled = pg_combine(p, PG_MUL, centred, factor, PG_UNBOUNDED);
    pg_define_real(p, node->outputs[0], pg_combine(p, PG_ADD, scaled, given[BIAS], PG_UNBOUNDED));
}

/* ---- Rankings ---- */

static void infer_top_k(pg_planner *p, const pg_node *node) {
    pg_shape shape = pg_input_shape(p, node, 0);
    const int axis = pg_axis_attribute(p, node, shape.rank);
    const int32_t k = pg_size(p, pg_integer_attribute(p, node, "k", 0));
    pg_check(p, k <= shape.at[axis], "k is more than its axis has");
    shape.at[axis] = k;
    pg_give_moved(p, node, shape);
    pg_give(p, node->outputs[1], PG_I64, shape);
}

static void lower_top_k(pg_planner *p, const pg_node *node) {
    const int last = node->inputs[0]->shape.count - 1, axis = pg_axis_attribute(p, node, last + 1);
    const pg_array x = pg_dense(p, pg_swapped(pg_real_array(p, node->inputs[0]), axis, last));
    const pg_shape shape = pg_swapped((pg_array){.shape = pg_output_shape(p, node)}, axis, last).shape;
    const pg_array values = pg_new_array(p, x.type, shape), positions = pg_new_array(p, PG_I64, shape);
    pg_top params = {.length = pg_last_size(&x.shape), .k = pg_last_size(&shape), .type = x.type};
    params.rows = (int32_t)(pg_count(&x) / params.length);
    params.share = pg_task_share(p, params.rows, 10.0 * params.length, 1);
    params.largest = pg_integer_attribute(p, node, "largest", 1) != 0;
    pg_emit(p, &(pg_call){PG_KERNEL_top_k, &params, {values, x, positions}, 10 * (double)pg_count(&x), {0}});
    pg_define_real(p, node->outputs[0], pg_swapped(values, axis, last));
    pg_define(p, node->outputs[1], pg_swapped(positions, axis, last));
}

static void infer_suppression(pg_planner *p, const pg_node *node) {
    const pg_shape scores = pg_input_shape(p, node, 1);
    pg_check_floats(p, node);
    pg_expect(&p->guard, scores.rank == 1, "scores are no vector");
    pg_check_shape(p, node->inputs[0], PG_SHAPE(scores.at[0], 4));
    pg_give(p, node->outputs[0], PG_I64, PG_SHAPE(pg_size(p, pg_integer_attribute(p, node, "limit", 0))));
    pg_give(p, node->outputs[1], PG_I64, PG_SCALAR);
}

static void lower_suppression(pg_planner *p, const pg_node *node) {
    const pg_array boxes = pg_dense(p, pg_real_array(p, node->inputs[0]));
    const pg_array scores = pg_dense(p, pg_real_array(p, node->inputs[1]));
    const pg_array chosen = pg_result(p, node->outputs[0]), count = pg_result(p, node->outputs[1]);
    const pg_suppress params = {
        .boxes = scores.shape.at[0],
        .limit = chosen.shape.at[0],
        .iou_threshold = (float)pg_float_attribute(p, node, "iou_threshold", 0),
        .score_threshold = (float)pg_float_attribute(p, node, "score_threshold", -INFINITY),
    };
    pg_emit(p, &(pg_call){PG_KERNEL_suppress, &params, {chosen, boxes, scores, count}, 0, {0}});
}

const pg_rule pg_reduction_rules[] = {
    {"reduce", "kind axes keep_dims ", 1, 1, 1, infer_reduce, lower_reduce, false},
    {"arg_reduce", "kind axis keep_dims ", 1, 1, 1, infer_reduce, lower_reduce, false},
    {"cumsum", "axis ", 1, 1, 1, infer_along_axis, lower_cumsum, false},
    {"softmax", "axis ", 1, 1, 1, infer_along_axis, lower_softmax, false},
    {"log_softmax", "axis ", 1, 1, 1, infer_along_axis, lower_softmax, false},
    {"layer_norm", "epsilon integer ", 3, 3, 1, infer_norm, lower_norm, false},
    {"rms_norm", "epsilon integer ", 2, 2, 1, infer_norm, lower_norm, false},
    {"batch_norm", "epsilon ", 5, 5, 1, infer_norm, lower_batch_norm, false},
    {"top_k", "k axis largest ", 1, 1, 2, infer_top_k, lower_top_k, false},
    {"non_max_suppression", "limit iou_threshold score_threshold ", 2, 2, 2, infer_suppression, lower_suppression,
     false},
    {0},
};
