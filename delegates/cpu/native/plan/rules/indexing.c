/* Ops that take their positions from a tensor. */
#include "rules.h"

static pg_shape index_shape(pg_planner *p, const pg_node *node, int input) {
    const pg_value *indices = node->inputs[input];
    const bool is_plain = !pg_is_quantized(indices) && (indices->type == PG_I32 || indices->type == PG_I64);
    pg_expect(&p->guard, is_plain, "indices are not int32 or int64");
    return pg_shape_of(p, indices);
}

/* Appends the axes of `from`, from `first` up to `end`. */
static void append_axes(pg_planner *p, pg_shape *to, const pg_shape *from, int first, int end) {
    pg_need(p, to->rank + end - first <= PG_MAX_RANK, "it has too many axes");
    for (int axis = first; axis < end; axis++) to->at[to->rank++] = from->at[axis];
}

pg_array pg_take(pg_planner *p, pg_array x, int axis, pg_array indices, int depth) {
    pg_need(p, depth <= PG_RANK, "it indexes too many axes");
    x = pg_dense(p, x);
    indices = pg_dense(p, indices);
    pg_gather params = {
        .outer = (int32_t)pg_elements_between(&x.shape, 0, axis),
        .count = (int32_t)(pg_count(&indices) / depth),
        .depth = depth,
        .bytes = pg_size(p, pg_elements_between(&x.shape, axis + depth, x.shape.rank) * pg_type_size(x.type)),
        .index_type = indices.type,
    };
    memcpy(params.sizes, x.shape.at + axis, (size_t)depth * sizeof *params.sizes);
    const int64_t rows = (int64_t)params.outer * params.count;
    const double cycles = 8 + params.bytes / 8.0;
    params.share = pg_task_share(p, rows, cycles, 1);

    pg_shape shape = {0};
    append_axes(p, &shape, &x.shape, 0, axis);
    shape.at[shape.rank++] = params.count;
    append_axes(p, &shape, &x.shape, axis + depth, x.shape.rank);
    const pg_array out = pg_new_array(p, x.type, shape);
    pg_emit(p, &(pg_call){PG_KERNEL_gather, &params, {out, x, indices}, (double)rows * cycles, {0}});
    return out;
}

/* A table is widened after its elements are picked, so that it stays small. */
static void define_taken(pg_planner *p, const pg_node *node, int axis, pg_array indices, int depth) {
    const pg_value *table = node->inputs[0], *out = node->outputs[0];
    const bool widens_later = !pg_is_quantized(table) || (pg_has_one_scale(table) && pg_type_size(table->type) <= 2);
    const pg_array source = widens_later ? pg_stored_array(p, table) : pg_real_array(p, table);
    const pg_array taken = pg_reshaped(pg_take(p, source, axis, indices, depth), pg_output_shape(p, node));
    if (pg_stored_alike(table, out)) pg_define(p, out, taken);
    else pg_define_real(p, out, widens_later ? pg_widened(p, taken, table) : taken);
}

/* ---- Gather ---- */

static void infer_gather(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), indices = index_shape(p, node, 1);
    const int axis = pg_axis_attribute(p, node, x.rank);
    pg_shape shape = {0};
    append_axes(p, &shape, &x, 0, axis);
    append_axes(p, &shape, &indices, 0, indices.rank);
    append_axes(p, &shape, &x, axis + 1, x.rank);
    pg_give_moved(p, node, shape);
}

/* Whether it is a matrix of int8 or int4 with a scale for each row, or for each whole block of a row. */
static bool has_row_scales(const pg_value *table) {
    const pg_quantization *q = &table->quantization;
    if (!table->data || !q->count || table->shape.count != 2) return false;
    if (q->half_scales) return pg_is_block_weight(table);
    const int64_t width = table->shape.numbers[1];
    const bool is_by_row = q->block_size ? q->axis == 1 && width % q->block_size == 0 : q->axis == 0;
    return is_by_row && (table->type == PG_I8 || (table->type == PG_I4 && width % 2 == 0));
}

static pg_array take_integers(pg_planner *p, const pg_value *table, pg_array indices) {
    if (table->type == PG_I8) return pg_cast(p, pg_take(p, pg_stored_array(p, table), 0, indices, 1), PG_F32);
    const pg_shape shape = pg_shape_of(p, table);
    const int32_t half = shape.at[1] / 2;
    const pg_array pairs =
        pg_take(p, pg_constant_at(p, table->data, PG_U8, PG_SHAPE(shape.at[0], half)), 0, indices, 1);
    const pg_array out = pg_new_array(p, PG_F32, PG_SHAPE(pairs.shape.at[0], shape.at[1]));
    for (int first = 0; first < 2; first++) {
        pg_rescale params = {.in_type = first ? PG_HIGH_I4 : PG_LOW_I4, .out_type = PG_F32};
        pg_emit_walk(p, &(pg_elementwise){PG_KERNEL_cast, &params, 1, {pairs}, .cycles = 3},
                     pg_along(out, 1, first, half, 2));
    }
    return out;
}

static pg_array embed(pg_planner *p, const pg_value *table, pg_array indices) {
    const pg_quantization *q = &table->quantization;
    if (q->half_scales) return pg_embed_blocks(p, table, indices);
    const pg_shape shape = pg_shape_of(p, table), by_row = PG_SHAPE(shape.at[0], q->count / shape.at[0], 1);
    pg_array x = take_integers(p, table, indices);
    x = pg_reshaped(x, PG_SHAPE(x.shape.at[0], by_row.at[1], shape.at[1] / by_row.at[1]));
    if (q->zero_point_count > 1) {
        const pg_array zero_points = pg_take(p, pg_constant_at(p, q->zero_points, PG_I32, by_row), 0, indices, 1);
        x = pg_combine(p, PG_SUB, x, pg_cast(p, zero_points, PG_F32), PG_UNBOUNDED);
    } else if (*q->zero_points) {
        x = pg_combine(p, PG_SUB, x, pg_scalar_constant(p, PG_F32, &(float){(float)*q->zero_points}), PG_UNBOUNDED);
    }
    return pg_combine(p, PG_MUL, x, pg_take(p, pg_constant_at(p, q->scales, PG_F32, by_row), 0, indices, 1),
                      PG_UNBOUNDED);
}

static void lower_gather(pg_planner *p, const pg_node *node) {
    const pg_value *table = node->inputs[0];
    const pg_array indices = pg_stored_array(p, node->inputs[1]);
    const int axis = pg_axis_attribute(p, node, table->shape.count);
    if (axis || !has_row_scales(table)) define_taken(p, node, axis, indices, 1);
    else pg_define_real(p, node->outputs[0], pg_reshaped(embed(p, table, indices), pg_output_shape(p, node)));
}

/* ---- Rows of coordinates ---- */

/* Along its last axis `given` has some coordinates, which go in at column `place`. The other `depth` columns are each
 * position's own along the axis of that number. */
static pg_array all_coordinates(pg_planner *p, pg_array given, int place, int depth) {
    const int last = given.shape.rank - 1, given_count = given.shape.at[last];
    if (given_count == depth) return given;
    pg_shape shape = given.shape;
    shape.at[last] = depth;
    const pg_array out = pg_new_array(p, given.type, shape);
    pg_copy_into(p, given, pg_along(out, last, place, given_count, 1));
    for (int axis = 0; axis < depth; axis++) {
        if (axis >= place && axis < place + given_count) continue;
        void *numbers;
        const pg_array column = pg_along(out, last, axis, 1, 1);
        pg_array own = pg_new_constant(p, given.type, PG_SHAPE(shape.at[axis]), &numbers);
        for (int32_t i = 0; i < shape.at[axis]; i++) {
            if (given.type == PG_I32) ((int32_t *)numbers)[i] = i;
            else ((int64_t *)numbers)[i] = i;
        }
        own.shape = column.shape;
        for (int i = 0; i <= last; i++) own.strides[i] = i == axis;
        pg_copy_into(p, own, column);
    }
    return out;
}

/* The shape of what the rows pick. */
static pg_shape nd_shape(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), indices = index_shape(p, node, 1);
    const int64_t shared = pg_integer_attribute(p, node, "batch_axes", 0);
    bool fits =
        shared >= 0 && shared < indices.rank && pg_last_size(&indices) && pg_last_size(&indices) <= x.rank - shared;
    for (int axis = 0; fits && axis < shared; axis++) fits = x.at[axis] == indices.at[axis];
    pg_check(p, fits, "its indices do not fit its input");
    pg_shape shape = {0};
    append_axes(p, &shape, &indices, 0, indices.rank - 1);
    append_axes(p, &shape, &x, (int)shared + pg_last_size(&indices), x.rank);
    return shape;
}

static pg_shape elements_shape(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), indices = index_shape(p, node, 1);
    const int axis = pg_axis_attribute(p, node, x.rank);
    bool fits = indices.rank == x.rank;
    for (int i = 0; fits && i < x.rank; i++) fits = i == axis || indices.at[i] <= x.at[i];
    pg_check(p, fits, "its indices do not fit its input");
    return indices;
}

static bool is_by_element(const pg_node *node) {
    return pg_is(node, "gather_elements") || pg_is(node, "scatter_elements");
}

static pg_shape picked_shape(pg_planner *p, const pg_node *node) {
    return is_by_element(node) ? elements_shape(p, node) : nd_shape(p, node);
}

static pg_array coordinates_of(pg_planner *p, const pg_node *node) {
    pg_array indices = pg_stored_array(p, node->inputs[1]);
    const int rank = indices.shape.rank;
    if (!is_by_element(node)) {
        const int shared = (int)pg_integer_attribute(p, node, "batch_axes", 0);
        return all_coordinates(p, indices, shared, shared + pg_last_size(&indices.shape));
    }
    indices.shape.at[rank] = indices.strides[rank] = 1;
    indices.shape.rank++;
    return all_coordinates(p, indices, pg_axis_attribute(p, node, rank), rank);
}

static void infer_gather_rows(pg_planner *p, const pg_node *node) { pg_give_moved(p, node, picked_shape(p, node)); }

static void lower_gather_rows(pg_planner *p, const pg_node *node) {
    const pg_array rows = coordinates_of(p, node);
    define_taken(p, node, 0, rows, pg_last_size(&rows.shape));
}

static void infer_scatter(pg_planner *p, const pg_node *node) {
    pg_check_shape(p, node->inputs[2], picked_shape(p, node));
    pg_expect(&p->guard, pg_real_type(node->inputs[0]) == pg_real_type(node->inputs[2]), "a node's inputs mix types");
    pg_give_moved(p, node, pg_input_shape(p, node, 0));
}

static void lower_scatter(pg_planner *p, const pg_node *node) {
    static const int ops[] = {PG_REPLACE, PG_ADD, PG_MUL, PG_MAXIMUM, PG_MINIMUM};
    const int op = ops[pg_choice_attribute(p, node, "combine", "replace add multiply maximum minimum ")];
    const pg_shape picked = pg_input_shape(p, node, 2);
    const pg_array x = pg_real_array(p, node->inputs[0]), out = pg_new_array(p, x.type, x.shape);
    pg_copy_into(p, x, out);
    if (pg_elements(&picked)) {
        const pg_array rows = pg_dense(p, coordinates_of(p, node)),
                       updates = pg_dense(p, pg_real_array(p, node->inputs[2]));
        pg_scatter params = {.depth = pg_last_size(&rows.shape), .index_type = rows.type, .type = x.type, .op = op};
        pg_need(p, params.depth <= PG_RANK, "it indexes too many axes");
        memcpy(params.sizes, x.shape.at, (size_t)params.depth * sizeof *params.sizes);
        params.count = (int32_t)(pg_count(&rows) / params.depth);
        params.length = (int32_t)pg_elements_between(&x.shape, params.depth, x.shape.rank);
        pg_emit(p, &(pg_call){PG_KERNEL_scatter, &params, {out, updates, rows}, 0, {0}});
    }
    pg_define_real(p, node->outputs[0], out);
}

/* ---- Windows at a computed corner ---- */

static void check_window(pg_planner *p, const pg_node *node, int starts, pg_shape window) {
    const pg_shape x = pg_input_shape(p, node, 0), corner = index_shape(p, node, starts);
    bool fits = corner.rank == 1 && corner.at[0] == x.rank && window.rank == x.rank;
    for (int axis = 0; fits && axis < x.rank; axis++) fits = window.at[axis] <= x.at[axis];
    pg_check(p, fits, "its window does not fit in its input");
}

static void copy_window(pg_planner *p, pg_array out, pg_array x, const pg_value *starts, bool into) {
    pg_need(p, x.shape.rank <= PG_RANK, "it has too many axes");
    pg_copy_window params = {
        .rank = x.shape.rank, .size = (int32_t)pg_type_size(x.type), .index_type = starts->type, .into = into};
    memcpy(params.whole, into ? out.shape.at : x.shape.at, (size_t)params.rank * sizeof *params.whole);
    memcpy(params.window, into ? x.shape.at : out.shape.at, (size_t)params.rank * sizeof *params.window);
    const pg_array corner = pg_dense(p, pg_stored_array(p, starts));
    pg_emit(p, &(pg_call){PG_KERNEL_copy_window, &params, {out, pg_dense(p, x), corner}, 0, {0}});
}

static void infer_dynamic_slice(pg_planner *p, const pg_node *node) {
    const pg_shape window = pg_shape_attribute(p, node, "shape");
    check_window(p, node, 1, window);
    pg_give_moved(p, node, window);
}

static void lower_dynamic_slice(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_as_output(p, node, 0);
    copy_window(p, pg_result(p, node->outputs[0]), x, node->inputs[1], false);
}

static void infer_update_slice(pg_planner *p, const pg_node *node) {
    check_window(p, node, 2, pg_input_shape(p, node, 1));
    pg_give(p, node->outputs[0], pg_common_type(p, node, 0, 2), pg_input_shape(p, node, 0));
}

static void lower_update_slice(pg_planner *p, const pg_node *node) {
    const pg_shape window = pg_input_shape(p, node, 1);
    const pg_array x = pg_as_output(p, node, 0), out = pg_result(p, node->outputs[0]);
    pg_copy_into(p, x, out);
    if (pg_elements(&window)) copy_window(p, out, pg_as_output(p, node, 1), node->inputs[2], true);
}

const pg_rule pg_indexing_rules[] = {
    {"gather", "axis ", 2, 2, 1, infer_gather, lower_gather, false},
    {"gather_nd", "batch_axes ", 2, 2, 1, infer_gather_rows, lower_gather_rows, false},
    {"gather_elements", "axis ", 2, 2, 1, infer_gather_rows, lower_gather_rows, false},
    {"scatter_nd", "combine ", 3, 3, 1, infer_scatter, lower_scatter, true},
    {"scatter_elements", "axis combine ", 3, 3, 1, infer_scatter, lower_scatter, true},
    {"dynamic_slice", "shape ", 2, 2, 1, infer_dynamic_slice, lower_dynamic_slice, true},
    {"update_slice", "", 3, 3, 1, infer_update_slice, lower_update_slice, true},
    {0},
};
