/* Nodes that have nothing to read, and yet something to give: a sum of no terms, or a count of no boxes. */
#include "rules.h"

static void define_filled(pg_planner *p, const pg_value *value, double number) {
    const int type = pg_real_type(value);
    const int64_t integer = number > 1 ? pg_greatest(type) : number < 0 ? pg_least(type) : number == 1;
    const pg_array one =
        type == PG_F32 ? pg_scalar_constant(p, type, &(float){(float)number}) : pg_scalar_constant(p, type, &integer);
    pg_define(p, value, pg_broadcast(pg_narrowed(p, one, value), pg_shape_of(p, value)));
}

static double reduction_of_nothing(const pg_node *node) {
    if (pg_is(node, "mean")) return pg_is_quantized(node->outputs[0]) ? 0 : NAN;
    return pg_is(node, "max") ? -INFINITY : pg_is(node, "min") ? INFINITY : pg_is(node, "prod");
}

bool pg_lower_on_nothing(pg_planner *p, const pg_node *node) {
    if (pg_is(node, "reduce")) {
        define_filled(p, node->outputs[0], reduction_of_nothing(node));
    } else if (pg_is(node, "linear")) {
        const pg_array zero = pg_scalar_constant(p, PG_F32, &(float){0});
        const pg_array bias = node->input_count > 2 ? pg_real_array(p, node->inputs[2]) : zero;
        const pg_array sums = pg_combine(p, PG_ADD, bias, zero, pg_bounds_attribute(p, node, "clamp"));
        pg_define_real(p, node->outputs[0], pg_broadcast(sums, pg_output_shape(p, node)));
    } else if (pg_is(node, "matmul") || pg_is(node, "non_zero") || pg_is(node, "non_max_suppression")) {
        for (int32_t i = 0; i < node->output_count; i++) define_filled(p, node->outputs[i], 0);
    } else {
        return false;
    }
    return true;
}
