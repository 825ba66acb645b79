/* Ops that work on each element alone, and changes of type. */
#include "rules.h"

/* The sum of int16 tensors is worked out in two parts, which needs this many bits to shift out. */
#define LEAST_LONG_SHIFT 12
#define SHORTEST_AFFINE_ROW 32

/* ---- Functions of one tensor ---- */

static void infer_activation(pg_planner *p, const pg_node *node) {
    const int op = pg_activation_of(p, node).op, type = pg_real_type(node->inputs[0]);
    const bool takes_integers = op == PG_CLAMP || op == PG_ABS || op == PG_NEG || op == PG_SIGN;
    const bool suits = op == PG_NOT ? type != PG_F32 : type == PG_F32 || (takes_integers && type != PG_BOOL);
    pg_expect(&p->guard, suits, "a function does not take its input's type");
    pg_give_moved(p, node, pg_input_shape(p, node, 0));
}

/* The nearest that the type has. */
static pg_array integer_constant(pg_planner *p, int type, double number) {
    const int64_t least = pg_least(type), greatest = pg_greatest(type);
    const int64_t integer = number <= (double)least ? least : number >= (double)greatest ? greatest : (int64_t)number;
    return pg_scalar_constant(p, type, &integer);
}

static pg_array clamp_integers(pg_planner *p, pg_array x, pg_bounds bounds) {
    if (bounds.low > -INFINITY) x = pg_combine(p, PG_MAXIMUM, x, integer_constant(p, x.type, bounds.low), PG_UNBOUNDED);
    if (bounds.high < INFINITY)
        x = pg_combine(p, PG_MINIMUM, x, integer_constant(p, x.type, bounds.high), PG_UNBOUNDED);
    return x;
}

static pg_array function_of_integers(pg_planner *p, const pg_node *node, int op, pg_array x) {
    if (op == PG_CLAMP) return clamp_integers(p, x, pg_bounds_attribute(p, node, "bounds"));
    if (op == PG_SIGN) return clamp_integers(p, x, (pg_bounds){-1, 1});
    if (op == PG_NOT) {
        const int64_t all_bits = x.type == PG_BOOL ? 1 : -1;
        return pg_combine(p, PG_XOR, x, pg_scalar_constant(p, x.type, &all_bits), PG_UNBOUNDED);
    }
    if (op == PG_ABS && x.type == PG_U8) return x;
    const pg_array negated = pg_combine(p, PG_SUB, integer_constant(p, x.type, 0), x, PG_UNBOUNDED);
    return op == PG_NEG ? negated : pg_combine(p, PG_MAXIMUM, x, negated, PG_UNBOUNDED);
}

static pg_array function_of_floats(pg_planner *p, pg_activation function, pg_array x) {
    const bool has_vectors = function.op < PG_SIGN;
    const int kernel = has_vectors ? PG_KERNEL_unary : PG_KERNEL_unary_library;
    pg_unary params = {.function = function};
    return pg_map(p, (pg_elementwise){kernel, &params, 1, {x}, .cycles = has_vectors ? 0.7 : 20}, PG_F32);
}

static void lower_activation(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    if (pg_has_only_activations(node)) {
        pg_need(p, pg_type_size(input->type) == pg_type_size(output->type), "its input and output differ in width");
        const pg_array table = pg_table_of(p, node, output->type, 1LL << 8 * pg_type_size(input->type));
        pg_lookup params = {.type = input->type};
        const pg_elementwise job = {PG_KERNEL_lookup, &params, 1, {pg_stored_array(p, input)}, table, 0.25};
        pg_define(p, output, pg_map(p, job, output->type));
        return;
    }
    const pg_array x = pg_real_array(p, input);
    const pg_activation function = pg_activation_of(p, node);
    const bool has_floats = x.type == PG_F32;
    pg_define_real(p, output,
                   has_floats ? function_of_floats(p, function, x) : function_of_integers(p, node, function.op, x));
}

/* ---- Functions of several ---- */

static pg_shape broadcast_inputs(pg_planner *p, const pg_node *node) {
    pg_shape shape = PG_SCALAR;
    for (int32_t i = 0; i < node->input_count; i++) shape = pg_broadcast_shapes(p, shape, pg_input_shape(p, node, i));
    return shape;
}

static void infer_binary(pg_planner *p, const pg_node *node) {
    const int op = pg_binary_op_of(p, node), type = pg_common_type(p, node, 0, 2);
    const bool is_bitwise = op >= PG_AND && op <= PG_XOR, needs_floats = op == PG_DIV || op == PG_ATAN2;
    const bool suits = op >= PG_EQUAL || (is_bitwise     ? type != PG_F32
                                          : needs_floats ? type == PG_F32
                                                         : type != PG_BOOL);
    pg_expect(&p->guard, suits, "a function does not take its inputs' type");
    pg_give(p, node->outputs[0], op >= PG_EQUAL ? PG_BOOL : type, broadcast_inputs(p, node));
}

static void lower_quantized_arithmetic(pg_planner *p, const pg_node *node, int op) {
    const pg_value *a = node->inputs[0], *b = node->inputs[1], *out = node->outputs[0];
    pg_need(p, a->type == b->type && a->type != PG_U8 && out->type != PG_U8,
            "its integers are unsigned, or differ in width");
    const pg_stored stored = pg_stored_as(out, pg_bounds_attribute(p, node, "clamp"));
    pg_binary params = {
        .op = op == PG_MUL ? PG_MUL : PG_ADD,
        .type = a->type,
        .out_type = out->type,
        .low = (float)stored.low,
        .high = (float)stored.high,
        .multiplier = pg_product_multiplier(node, 0),
        .a_zero_point = pg_zero_point(a, 0),
        .b_zero_point = pg_zero_point(b, 0),
        .zero_point = stored.zero_point,
    };
    if (op != PG_MUL) params.sum = pg_sum_of(p, node, false);
    pg_need(p, op == PG_MUL || a->type == PG_I8 || params.sum.shift >= LEAST_LONG_SHIFT,
            "its scales are too far apart");
    const pg_elementwise job = {
        PG_KERNEL_binary_quantized, &params, 2, {pg_stored_array(p, a), pg_stored_array(p, b)}, .cycles = 0.4};
    pg_define(p, out, pg_map(p, job, out->type));
}

static bool is_two(pg_array exponent, pg_array base) {
    const bool is_one_number = exponent.buffer->home == PG_CONSTANT && pg_count(&exponent) == 1;
    if (!is_one_number || exponent.type != PG_F32 || exponent.shape.rank > base.shape.rank) return false;
    return ((const float *)(const void *)exponent.buffer->data)[exponent.start] == 2;
}

static void lower_binary(pg_planner *p, const pg_node *node) {
    const int op = pg_binary_op_of(p, node);
    if (op <= PG_MUL && pg_has_only_activations(node)) {
        lower_quantized_arithmetic(p, node, op);
        return;
    }
    const pg_array x = pg_real_array(p, node->inputs[0]), y = pg_real_array(p, node->inputs[1]);
    const pg_bounds clamp = pg_bounds_attribute(p, node, "clamp");
    const pg_array out =
        op == PG_POW && is_two(y, x) ? pg_combine(p, PG_MUL, x, x, clamp) : pg_combine(p, op, x, y, clamp);
    pg_define_real(p, node->outputs[0], out.type == PG_F32 ? out : clamp_integers(p, out, clamp));
}

static void infer_where(pg_planner *p, const pg_node *node) {
    pg_expect(&p->guard, node->inputs[0]->type == PG_BOOL, "a condition is no bool");
    pg_give(p, node->outputs[0], pg_common_type(p, node, 1, 3), broadcast_inputs(p, node));
}

static void lower_where(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_real_array(p, node->inputs[1]), y = pg_real_array(p, node->inputs[2]);
    pg_copy params = {.size = (int32_t)pg_type_size(x.type)};
    const pg_elementwise job = {PG_KERNEL_choose, &params, 3, {x, y, pg_stored_array(p, node->inputs[0])}, .cycles = 4};
    pg_define_real(p, node->outputs[0], pg_map(p, job, x.type));
}

/* Few channels are repeated, so that rows fill their vectors. */
static pg_array affine_rows(pg_planner *p, pg_array x) {
    const int32_t channels = pg_last_size(&x.shape), pixels = (int32_t)(pg_count(&x) / channels);
    pg_array rows = x;
    const bool is_long = channels >= SHORTEST_AFFINE_ROW;
    if (is_long && pg_try_reshape(&rows, PG_SHAPE(pixels, channels)) && rows.strides[0] >= 0 && rows.strides[1] == 1)
        return rows;
    const int32_t repeats = is_long ? 1 : (int32_t)pg_min(pixels & -pixels, SHORTEST_AFFINE_ROW);
    return pg_reshaped(pg_dense(p, x), PG_SHAPE(pixels / repeats, channels * repeats));
}

/* Without a constant, `neutral` stands for each channel. */
static pg_array repeated(pg_planner *p, const pg_value *constant, float neutral, int32_t length) {
    const int64_t count = constant ? pg_element_count(constant) : 0;
    if (count == length) return pg_stored_array(p, constant);
    float *numbers;
    const pg_array result = pg_new_constant(p, PG_F32, PG_SHAPE(length), &numbers);
    for (int32_t i = 0; i < length; i++) numbers[i] = constant ? ((const float *)constant->data)[i % count] : neutral;
    return result;
}

void pg_lower_affine(pg_planner *p, const pg_scaling *scaling) {
    pg_nodes nodes = {0};
    pg_add_scaling_nodes(&nodes, scaling);
    pg_work_on(p, nodes);
    const pg_array x = affine_rows(p, pg_stored_array(p, scaling->input));
    const int32_t rows = x.shape.at[0], length = x.shape.at[1];
    const pg_bounds clamp = scaling->sum ? pg_bounds_attribute(p, scaling->sum, "clamp") : PG_UNBOUNDED;
    pg_affine params = {.rows = rows,
                        .length = length,
                        .share = pg_task_share(p, rows, length / 4.0, 1),
                        .in_row = x.strides[0],
                        .low = (float)clamp.low,
                        .high = (float)clamp.high,
                        .has_rounding = scaling->rounding != NULL};
    if (scaling->rounding) params.rounding = pg_rounding_to(scaling->output);
    pg_call call = {PG_KERNEL_affine, &params, .cycles = (double)pg_count(&x) / 4};
    call.operands[0] = pg_result(p, scaling->output);
    call.operands[1] = x;
    call.operands[2] = repeated(p, scaling->factors, 1, length);
    call.operands[3] = repeated(p, scaling->offsets, 0, length);
    if (!scaling->rounding) pg_allow_reuse(&call, 1, 1);
    pg_emit(p, &call);
}

/* ---- Changes of type. The output's own type says to which. ---- */

static void infer_cast(pg_planner *p, const pg_node *node) {
    pg_give(p, node->outputs[0], pg_real_type(node->outputs[0]), pg_input_shape(p, node, 0));
}

static void lower_cast(pg_planner *p, const pg_node *node) {
    pg_define_real(p, node->outputs[0], pg_cast(p, pg_real_array(p, node->inputs[0]), pg_real_type(node->outputs[0])));
}

static void infer_conversion(pg_planner *p, const pg_node *node) {
    pg_check_floats(p, node);
    pg_give_moved(p, node, pg_input_shape(p, node, 0));
}

static void lower_conversion(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    if (!pg_has_only_activations(node) || !pg_is(node, "quantize")) {
        pg_define_real(p, output, pg_real_array(p, input));
        return;
    }
    const float multiplier = pg_average_multiplier(node, 1);
    const pg_array x = pg_stored_array(p, input);
    pg_define(p, output,
              pg_rescaled(p, x, output->type, pg_zero_point(input, 0), multiplier, pg_zero_point(output, 0)));
}

static void lower_reinterpret(pg_planner *p, const pg_node *node) {
    pg_define(p, node->outputs[0], pg_stored_array(p, node->inputs[0]));
}

const pg_rule pg_elementwise_rules[] = {
    {"unary", "kind ", 1, 1, 1, infer_activation, lower_activation, false},
    {"clamp", "bounds ", 1, 1, 1, infer_activation, lower_activation, false},
    {"leaky_relu", "slope ", 1, 1, 1, infer_activation, lower_activation, false},
    {"binary", "kind clamp ", 2, 2, 1, infer_binary, lower_binary, false},
    {"compare", "kind ", 2, 2, 1, infer_binary, lower_binary, false},
    {"where", "", 3, 3, 1, infer_where, lower_where, false},
    {"cast", "dtype ", 1, 1, 1, infer_cast, lower_cast, false},
    {"quantize", "", 1, 1, 1, infer_conversion, lower_conversion, false},
    {"dequantize", "", 1, 1, 1, infer_conversion, lower_conversion, false},
    {"reinterpret", "", 1, 1, 1, infer_cast, lower_reinterpret, false},
    {0},
};
