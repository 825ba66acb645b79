/* Ops that rearrange elements by rules known before a run, and ops that make tensors from sizes.
 * They move the stored elements where input and output are stored alike. */
#include "rules.h"

pg_array pg_as_output(pg_planner *p, const pg_node *node, int input) {
    const pg_value *value = node->inputs[input];
    if (pg_stored_alike(value, node->outputs[0])) return pg_stored_array(p, value);
    return pg_narrowed(p, pg_real_array(p, value), node->outputs[0]);
}

void pg_give_moved(pg_planner *p, const pg_node *node, pg_shape shape) {
    pg_give(p, node->outputs[0], pg_real_type(node->inputs[0]), shape);
}

static void infer_reshape(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), shape = pg_shape_attribute(p, node, "shape");
    pg_give_moved(p, node, shape);
    pg_check(p, pg_elements(&x) == pg_elements(&shape), "its input has another number of elements than its shape");
}

static void lower_reshape(pg_planner *p, const pg_node *node) {
    const pg_shape shape = pg_output_shape(p, node);
    pg_array x = pg_as_output(p, node, 0);
    pg_define(p, node->outputs[0], pg_try_reshape(&x, shape) ? x : pg_reshaped(pg_dense(p, x), shape));
}

static void infer_transpose(pg_planner *p, const pg_node *node) {
    const pg_shape order = pg_shape_attribute(p, node, "permutation"), x = pg_input_shape(p, node, 0);
    unsigned seen = 0;
    for (int i = 0; i < order.rank; i++) seen |= order.at[i] < x.rank ? 1u << order.at[i] : 0;
    pg_expect(&p->guard, order.rank == x.rank && seen == (1u << x.rank) - 1, "a permutation is no order of the axes");
    pg_give_moved(p, node, pg_transposed((pg_array){.shape = x}, order.at).shape);
}

static void lower_transpose(pg_planner *p, const pg_node *node) {
    const pg_shape order = pg_shape_attribute(p, node, "permutation");
    pg_define(p, node->outputs[0], pg_transposed(pg_as_output(p, node, 0), order.at));
}

static void infer_broadcast(pg_planner *p, const pg_node *node) {
    const pg_shape shape = pg_shape_attribute(p, node, "shape");
    const pg_shape both = pg_broadcast_shapes(p, shape, pg_input_shape(p, node, 0));
    pg_check(p, pg_same_shape(&both, &shape), "its input does not broadcast to its shape");
    pg_give_moved(p, node, shape);
}

static void lower_broadcast(pg_planner *p, const pg_node *node) {
    pg_define(p, node->outputs[0], pg_broadcast(pg_as_output(p, node, 0), pg_output_shape(p, node)));
}

static void infer_slice(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), shape = pg_shape_attribute(p, node, "shape");
    int64_t starts[PG_MAX_RANK], steps[PG_MAX_RANK];
    pg_expect(&p->guard, shape.rank == x.rank, "a slice needs a range for each axis");
    pg_integer_attributes(p, node, "starts", x.rank, 0, starts);
    pg_integer_attributes(p, node, "steps", x.rank, 1, steps);
    for (int axis = 0; axis < x.rank; axis++) {
        const int64_t first = starts[axis], last = first + (shape.at[axis] - 1) * steps[axis];
        const bool is_inside = pg_min(first, last) >= 0 && pg_max(first, last) < x.at[axis];
        pg_check(p, steps[axis] && (is_inside || !shape.at[axis]), "its range is not in its input");
    }
    pg_give_moved(p, node, shape);
}

static void lower_slice(pg_planner *p, const pg_node *node) {
    const pg_shape shape = pg_output_shape(p, node);
    pg_array x = pg_as_output(p, node, 0);
    int64_t starts[PG_MAX_RANK], steps[PG_MAX_RANK];
    pg_integer_attributes(p, node, "starts", shape.rank, 0, starts);
    pg_integer_attributes(p, node, "steps", shape.rank, 1, steps);
    for (int axis = 0; axis < shape.rank; axis++) x = pg_along(x, axis, starts[axis], shape.at[axis], steps[axis]);
    pg_define(p, node->outputs[0], x);
}

static void infer_concat(pg_planner *p, const pg_node *node) {
    pg_shape shape = pg_input_shape(p, node, 0);
    const int axis = pg_axis_attribute(p, node, shape.rank);
    int64_t length = 0;
    for (int32_t i = 0; i < node->input_count; i++) {
        shape.at[axis] = pg_input_shape(p, node, i).at[axis];
        pg_check_shape(p, node->inputs[i], shape);
        length += shape.at[axis];
    }
    shape.at[axis] = pg_size(p, length);
    pg_give(p, node->outputs[0], pg_common_type(p, node, 0, node->input_count), shape);
}

static void lower_concat(pg_planner *p, const pg_node *node) {
    const pg_array out = pg_result(p, node->outputs[0]);
    const int axis = pg_axis_attribute(p, node, out.shape.rank);
    for (int32_t i = 0, start = 0; i < node->input_count; i++) {
        const int32_t length = pg_input_shape(p, node, i).at[axis];
        if (length) pg_copy_into(p, pg_as_output(p, node, i), pg_along(out, axis, start, length, 1));
        start += length;
    }
}

/* ---- Padding ---- */

enum { CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP };
#define PAD_MODES "constant reflect symmetric edge wrap "

static void infer_pad(pg_planner *p, const pg_node *node) {
    const pg_shape before = pg_shape_attribute(p, node, "before"), after = pg_shape_attribute(p, node, "after");
    pg_shape shape = pg_input_shape(p, node, 0);
    pg_expect(&p->guard, before.rank == shape.rank && after.rank == shape.rank,
              "padding needs an amount for each axis");
    pg_check(p, pg_choice_attribute(p, node, "mode", PAD_MODES) == CONSTANT || pg_elements(&shape),
             "its input is empty");
    for (int axis = 0; axis < shape.rank; axis++)
        shape.at[axis] = pg_size(p, (int64_t)before.at[axis] + shape.at[axis] + after.at[axis]);
    pg_give_moved(p, node, shape);
}

/* The element that stands at `position`, which may lie outside the axis. */
static int32_t padded_source(int mode, int64_t position, int64_t size) {
    if (mode == EDGE || size == 1) return (int32_t)pg_clamp(position, 0, size - 1);
    const int64_t period = mode == WRAP ? size : mode == REFLECT ? 2 * size - 2 : 2 * size;
    const int64_t within = (position % period + period) % period;
    return (int32_t)(within < size ? within : period - within - (mode == SYMMETRIC));
}

static pg_array fill_of(pg_planner *p, const pg_node *node) {
    const pg_value *out = node->outputs[0];
    const double value = pg_float_attribute(p, node, "value", 0);
    if (out->type == PG_F32) return pg_scalar_constant(p, PG_F32, &(float){(float)value});
    pg_need(p, out->type != PG_F16, "its output is float16");
    int64_t integer = fabs(value) < 0x1p63 ? (int64_t)value : value > 0 ? INT64_MAX : INT64_MIN;
    if (out->type == PG_BOOL) integer = value != 0;
    if (pg_is_quantized(out)) integer = pg_quantize(out, value);
    return pg_scalar_constant(p, out->type, &integer);
}

static void pad_with_constant(pg_planner *p, const pg_node *node, pg_shape before) {
    const pg_shape inner = pg_input_shape(p, node, 0);
    const pg_array fill = fill_of(p, node);
    pg_array rest = pg_result(p, node->outputs[0]);
    for (int axis = 0; axis < inner.rank; axis++) {
        const int32_t end = before.at[axis] + inner.at[axis];
        const pg_array head = pg_along(rest, axis, 0, before.at[axis], 1);
        const pg_array tail = pg_along(rest, axis, end, rest.shape.at[axis] - end, 1);
        pg_copy_into(p, pg_broadcast(fill, head.shape), head);
        pg_copy_into(p, pg_broadcast(fill, tail.shape), tail);
        rest = pg_along(rest, axis, before.at[axis], inner.at[axis], 1);
    }
    if (pg_elements(&inner)) pg_copy_into(p, pg_as_output(p, node, 0), rest);
}

static void lower_pad(pg_planner *p, const pg_node *node) {
    const pg_shape before = pg_shape_attribute(p, node, "before"), shape = pg_output_shape(p, node);
    const int mode = pg_choice_attribute(p, node, "mode", PAD_MODES);
    if (mode == CONSTANT) {
        pad_with_constant(p, node, before);
        return;
    }
    pg_array x = pg_as_output(p, node, 0);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.at[axis] == x.shape.at[axis]) continue;
        int32_t *sources;
        const pg_array indices = pg_new_constant(p, PG_I32, PG_SHAPE(shape.at[axis]), &sources);
        for (int32_t i = 0; i < shape.at[axis]; i++)
            sources[i] = padded_source(mode, i - before.at[axis], x.shape.at[axis]);
        x = pg_take(p, x, axis, indices, 1);
    }
    pg_define(p, node->outputs[0], x);
}

/* ---- Sizes as tensors ---- */

static void infer_size(pg_planner *p, const pg_node *node) { pg_give(p, node->outputs[0], PG_I64, PG_SCALAR); }

static void lower_size(pg_planner *p, const pg_node *node) {
    const int64_t size = pg_integer_attribute(p, node, "size", 0);
    pg_need(p, !pg_is_saturated(size), "the size does not fit in 62 bits");
    pg_define(p, node->outputs[0], pg_scalar_constant(p, PG_I64, &size));
}

static void infer_arange(pg_planner *p, const pg_node *node) {
    pg_give(p, node->outputs[0], PG_I64, PG_SHAPE(pg_size(p, pg_integer_attribute(p, node, "length", 0))));
}

static void lower_arange(pg_planner *p, const pg_node *node) {
    int64_t *numbers;
    const pg_array out = pg_new_constant(p, PG_I64, pg_output_shape(p, node), &numbers);
    for (int32_t i = 0; i < out.shape.at[0]; i++) numbers[i] = i;
    pg_define(p, node->outputs[0], out);
}

const pg_rule pg_movement_rules[] = {
    {"reshape", "shape ", 1, 1, 1, infer_reshape, lower_reshape, false},
    {"transpose", "permutation ", 1, 1, 1, infer_transpose, lower_transpose, false},
    {"broadcast", "shape ", 1, 1, 1, infer_broadcast, lower_broadcast, false},
    {"slice", "starts shape steps ", 1, 1, 1, infer_slice, lower_slice, false},
    {"concat", "axis ", 1, PG_ANY_NUMBER, 1, infer_concat, lower_concat, true},
    {"pad", "before after mode value ", 1, 1, 1, infer_pad, lower_pad, true},
    {"size", "size ", 0, 0, 1, infer_size, lower_size, false},
    {"arange", "length ", 0, 0, 1, infer_arange, lower_arange, false},
    {0},
};
