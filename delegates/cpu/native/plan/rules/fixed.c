/* The nodes that `fixed` rounding changes, or whose usual kernel would bring floating point into a build. */
#include "rules.h"

/* A softmax adds its powers with 12 bits before the point. */
#define LONGEST_SOFTMAX 4095

static void lower_binary(pg_planner *p, const pg_node *node) {
    const pg_value *a = node->inputs[0], *b = node->inputs[1], *out = node->outputs[0];
    pg_fixed_binary params = {
        .op = pg_binary_op_of(p, node),
        .a = pg_stored_as(a, PG_UNBOUNDED),
        .b = pg_stored_as(b, PG_UNBOUNDED),
        .result = pg_stored_as(out, pg_bounds_attribute(p, node, "clamp")),
        .multiplier = pg_fixed_product_multiplier(node, 0),
    };
    if (params.op != PG_MUL) {
        const double common = 2.0 * fmaxf(pg_scale(a, 0), pg_scale(b, 0));
        params.headroom = a->type == PG_I16 || b->type == PG_I16 ? 15 : 20;
        params.a_multiplier = pg_fixed_multiplier(pg_scale(a, 0) / common);
        params.b_multiplier = pg_fixed_multiplier(pg_scale(b, 0) / common);
        params.multiplier = pg_fixed_multiplier(common / ldexp(pg_scale(out, 0), params.headroom));
    }
    const pg_elementwise job = {
        PG_KERNEL_binary_fixed, &params, 2, {pg_stored_array(p, a), pg_stored_array(p, b)}, .cycles = 12};
    pg_define(p, out, pg_map(p, job, out->type));
}

static void pool(pg_planner *p, const pg_node *node, pg_array x, int32_t images, pg_window w, int op, pg_array table) {
    const int32_t channels = (int32_t)(pg_count(&x) / images / w.height / w.width);
    const double cycles = (double)w.out_width * channels * (3 * (double)pg_window_taps(&w) + 8);
    pg_need(p, op == PG_MAXIMUM || pg_window_taps(&w) < 1LL << (31 - 8 * pg_type_size(x.type)),
            "its sums may be too large");
    const pg_fixed_pool params = {
        .window = w,
        .split = pg_split_lines(p, images, w.out_height, cycles),
        .channels = channels,
        .op = op,
        .input = pg_stored_as(node->inputs[0], PG_UNBOUNDED),
        .out = pg_stored_as(node->outputs[0], PG_UNBOUNDED),
    };
    const pg_array out = pg_result(p, node->outputs[0]);
    pg_emit(p, &(pg_call){PG_KERNEL_pool_fixed, &params, {out, x, table}, (double)images * w.out_height * cycles, {0}});
}

static void lower_max_pool(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_dense(p, pg_stored_array(p, node->inputs[0]));
    pool(p, node, x, x.shape.at[0], pg_window_of(p, node), PG_MAXIMUM, PG_NO_ARRAY);
}

/* Within one quantization it divides; otherwise it multiplies. */
static void lower_average_pool(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_dense(p, pg_stored_array(p, node->inputs[0]));
    const pg_window w = pg_window_of(p, node);
    const bool divides = pg_stored_alike(node->inputs[0], node->outputs[0]);
    const int64_t *counts = pg_pool_counts(p, node);
    void *numbers;
    const pg_array table = pg_new_constant(p, PG_I32, PG_SHAPE(w.out_height, w.out_width, divides ? 1 : 2), &numbers);
    for (int32_t i = 0; i < w.out_height * w.out_width; i++) {
        if (divides) ((int32_t *)numbers)[i] = (int32_t)counts[i];
        else ((pg_multiplier *)numbers)[i] = pg_fixed_average_multiplier(node, counts[i]);
    }
    pool(p, node, x, x.shape.at[0], w, divides ? PG_DIV : PG_MUL, table);
}

/* A requantization is a sum over no axes. */
static void lower_sum(pg_planner *p, const pg_node *node) {
    const pg_reduction r = pg_gather_axes(p, node, pg_stored_array(p, node->inputs[0]));
    pg_multiplier *multiplier;
    const pg_array table = pg_new_constant(p, PG_I32, PG_SHAPE(2), &multiplier);
    *multiplier = pg_fixed_average_multiplier(node, pg_is(node, "mean") ? r.length : 1);
    const pg_window column = {r.length, 1, 1, 1, r.length, 1, 1, 1, 1, 1, 0, 0};
    pool(p, node, r.x, r.length > 1 ? r.outer : 1, column, PG_MUL, table);
}

/* The stored table has tflite-micro's powers after the usual ones, for the quantizations that it takes. */
static bool has_fixed_powers(pg_planner *p, const pg_node *node) {
    const pg_shape shape = pg_input_shape(p, node, 0);
    const bool has_bytes = node->inputs[0]->type == PG_I8 && node->outputs[0]->type == PG_I8;
    return has_bytes && node->table && pg_element_count(node->table) == 2 * 256 &&
           shape.at[pg_axis_attribute(p, node, shape.rank)] <= LONGEST_SOFTMAX;
}

static void lower_softmax(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_stored_array(p, node->inputs[0]), powers = pg_softmax_powers(p, node, 256, INT32_MAX);
    const int axis = pg_axis_attribute(p, node, x.shape.rank), last = x.shape.rank - 1;
    pg_fixed_softmax params;
    const pg_call call = {PG_KERNEL_softmax_fixed, &params, {[1] = pg_swapped(x, axis, last), powers}, 12, {0}};
    pg_define(p, node->outputs[0], pg_swapped(pg_on_rows(p, call, PG_I8), axis, last));
}

static pg_lowering fixed_rule(pg_planner *p, const pg_node *node) {
    if (pg_is(node, "conv") || pg_is(node, "linear") || pg_is(node, "conv_transpose"))
        return pg_mode_of(p, node) == PG_INTEGERS && pg_is_quantized(node->outputs[0]) ? pg_lower_direct_layer : NULL;
    if (!pg_has_only_activations(node)) return NULL;
    if (pg_is(node, "matmul")) return pg_lower_direct_matmul;
    if (pg_is(node, "binary")) return pg_binary_op_of(p, node) <= PG_MUL ? lower_binary : NULL;
    if (pg_is(node, "quantize") || pg_is(node, "mean") || pg_is(node, "sum")) return lower_sum;
    if (pg_is(node, "average_pool")) return lower_average_pool;
    if (pg_is(node, "max_pool")) return pg_stored_alike(node->inputs[0], node->outputs[0]) ? lower_max_pool : NULL;
    return pg_is(node, "softmax") && has_fixed_powers(p, node) ? lower_softmax : NULL;
}

pg_lowering pg_target_rule(pg_planner *p, const pg_node *node) {
    if (p->model->has_fixed_rounding) return fixed_rule(p, node);
    return p->target->lean && pg_is_int8_layer(p, node) ? pg_lower_direct_layer : NULL;
}
