/* Where each value lies, and the forms that are made of it. */
#include "weights.h"

struct pg_dense_copy {
    struct pg_dense_copy *next;
    int32_t scope;
    pg_array view, copy;
};

struct pg_derived {
    struct pg_derived *next;
    int32_t scope;
    int64_t form;
    pg_array arrays[2];
};

static int64_t bytes_of(pg_planner *p, int type, const pg_shape *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) count = pg_size(p, count * shape->at[axis]);
    return count * pg_type_size(type);
}

static pg_array in_buffer(pg_planner *p, pg_buffer contents, int type, pg_shape shape) {
    pg_buffer *buffer = PG_NEW(&p->guard, &p->plan->region, 1, pg_buffer);
    *buffer = contents;
    return pg_reshaped((pg_array){.buffer = buffer, .type = type}, shape);
}

pg_array pg_constant_at(pg_planner *p, const void *data, int type, pg_shape shape) {
    return in_buffer(p, (pg_buffer){.home = PG_CONSTANT, .bytes = bytes_of(p, type, &shape), .data = data}, type,
                     shape);
}

pg_array pg_cached_bytes(pg_planner *p, const pg_cached *cached) {
    return in_buffer(p, (pg_buffer){.home = PG_CONSTANT, .bytes = cached->bytes, .data = cached->data}, PG_U8,
                     PG_SCALAR);
}

pg_array pg_new_constant(pg_planner *p, int type, pg_shape shape, void *data_address) {
    void *data = pg_allocate(&p->guard, &p->plan->region, bytes_of(p, type, &shape), 1);
    if (data_address) memcpy(data_address, &data, sizeof data);
    return pg_constant_at(p, data, type, shape);
}

pg_array pg_scalar_constant(pg_planner *p, int type, const void *number) {
    void *data;
    const pg_array constant = pg_new_constant(p, type, PG_SCALAR, &data);
    memcpy(data, number, (size_t)pg_type_size(type));
    return constant;
}

pg_array pg_new_array(pg_planner *p, int type, pg_shape shape) {
    if (p->scope == PG_FOLDING) return pg_new_constant(p, type, shape, NULL);
    return in_buffer(p, (pg_buffer){.home = PG_ARENA, .bytes = bytes_of(p, type, &shape)}, type, shape);
}

pg_array *pg_derived_form(pg_planner *p, const pg_value *value, int64_t form) {
    if (value->data) return PG_TEMPORARY(p, 2, pg_array);
    struct pg_derived **first = &pg_slot_of(p, value)->derived;
    for (struct pg_derived *each = *first; each; each = each->next)
        if (each->scope == p->scope && each->form == form) return each->arrays;
    struct pg_derived *added = PG_TEMPORARY(p, 1, struct pg_derived);
    *added = (struct pg_derived){.next = *first, .scope = p->scope, .form = form};
    *first = added;
    return added->arrays;
}

pg_array pg_stored_array(pg_planner *p, const pg_value *value) {
    if (!value->data) return pg_slot_of(p, value)->stored;
    if (value->type != PG_I4) return pg_constant_at(p, value->data, value->type, pg_shape_of(p, value));
    return pg_constant_at(p, pg_converted_constant(p, value, PG_AS_SIGNED_BYTES), PG_I8, pg_shape_of(p, value));
}

pg_array pg_real_array(pg_planner *p, const pg_value *value) {
    if (pg_real_type(value) == value->type) return pg_stored_array(p, value);
    if (value->data)
        return pg_constant_at(p, pg_converted_constant(p, value, PG_AS_REAL), PG_F32, pg_shape_of(p, value));
    pg_array *real = pg_derived_form(p, value, PG_REAL_FORM);
    if (!real->buffer) *real = pg_widened(p, pg_stored_array(p, value), value);
    return *real;
}

pg_array pg_widened(pg_planner *p, pg_array x, const pg_value *like) {
    if (pg_is_quantized(like)) return pg_rescaled(p, x, PG_F32, pg_zero_point(like, 0), pg_scale(like, 0), 0);
    return x.type == PG_F16 ? pg_cast(p, x, PG_F32) : x;
}

pg_array pg_narrowed(pg_planner *p, pg_array x, const pg_value *like) {
    if (pg_is_quantized(like)) return pg_rescaled(p, x, like->type, 0, 1 / pg_scale(like, 0), pg_zero_point(like, 0));
    return like->type == PG_F16 ? pg_cast(p, x, PG_F16) : x;
}

void pg_define(pg_planner *p, const pg_value *value, pg_array x) {
    pg_slot *slot = pg_slot_of(p, value);
    pg_need(p, x.type == value->type && pg_same_shape(&x.shape, &slot->shape), "its output is stored in another way");
    slot->stored = x;
}

void pg_define_real(pg_planner *p, const pg_value *value, pg_array x) { pg_define(p, value, pg_narrowed(p, x, value)); }

pg_array pg_result(pg_planner *p, const pg_value *value) {
    pg_slot *slot = pg_slot_of(p, value);
    if (!slot->stored.buffer) slot->stored = pg_new_array(p, value->type, slot->shape);
    return slot->stored;
}

pg_array pg_destination(pg_planner *p, const pg_value *value) {
    const pg_node *concat = value->sole_reader;
    const pg_shape shape = pg_shape_of(p, value);
    if (!pg_is(concat, "concat") || !pg_stored_alike(value, concat->outputs[0]) || p->scope == PG_FOLDING)
        return pg_new_array(p, value->type, shape);

    const int axis = pg_axis_attribute(p, concat, shape.rank);
    int64_t start = 0, uses = 0;
    for (int32_t i = 0; i < concat->input_count; i++) {
        if (concat->inputs[i] == value) uses++;
        else if (!uses) start += pg_input_shape(p, concat, i).at[axis];
    }
    const bool has_even_pixels = axis == shape.rank - 1 || pg_elements_between(&shape, 0, axis) == 1;
    if (uses > 1 || !has_even_pixels) return pg_new_array(p, value->type, shape);
    return pg_along(pg_result(p, concat->outputs[0]), axis, start, shape.at[axis], 1);
}

/* Only the latest few copies are looked at, so that thousands of slices of one tensor take no quadratic time. */
pg_array pg_dense(pg_planner *p, pg_array x) {
    if (pg_is_dense(&x)) return x;
    const struct pg_dense_copy *each = x.buffer->dense_copies;
    for (int looks = 0; each && looks < 16; each = each->next, looks++)
        if (each->scope == p->scope && pg_same_view(&each->view, &x)) return each->copy;
    struct pg_dense_copy *added = PG_TEMPORARY(p, 1, struct pg_dense_copy);
    *added = (struct pg_dense_copy){x.buffer->dense_copies, p->scope, x, pg_new_array(p, x.type, x.shape)};
    pg_copy_into(p, x, added->copy);
    x.buffer->dense_copies = added;
    return added->copy;
}
