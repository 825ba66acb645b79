#include "arrays.h"

bool pg_same_shape(const pg_shape *a, const pg_shape *b) {
    return a->rank == b->rank && !memcmp(a->at, b->at, (size_t)a->rank * sizeof *a->at);
}

int64_t pg_elements_between(const pg_shape *shape, int first, int end) {
    int64_t count = 1;
    for (int axis = first; axis < end; axis++) count *= shape->at[axis];
    return count;
}

bool pg_is_dense(const pg_array *x) {
    int64_t stride = 1;
    for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
        if (x->shape.at[axis] != 1 && x->strides[axis] != stride) return false;
        stride *= x->shape.at[axis];
    }
    return true;
}

bool pg_fills_buffer(const pg_array *x) {
    return pg_count(x) * pg_type_size(x->type) == x->buffer->bytes && pg_is_dense(x);
}

bool pg_same_view(const pg_array *a, const pg_array *b) {
    return a->buffer == b->buffer && a->type == b->type && a->start == b->start &&
           pg_same_shape(&a->shape, &b->shape) &&
           !memcmp(a->strides, b->strides, (size_t)a->shape.rank * sizeof *a->strides);
}

pg_array pg_transposed(pg_array x, const int32_t *order) {
    pg_array result = x;
    for (int axis = 0; axis < x.shape.rank; axis++) {
        result.shape.at[axis] = x.shape.at[order[axis]];
        result.strides[axis] = x.strides[order[axis]];
    }
    return result;
}

pg_array pg_swapped(pg_array x, int axis, int other) {
    int32_t order[PG_MAX_RANK + 1];
    for (int i = 0; i < x.shape.rank; i++) order[i] = i == axis ? other : i == other ? axis : i;
    return pg_transposed(x, order);
}

pg_array pg_broadcast(pg_array x, pg_shape shape) {
    if (pg_same_shape(&x.shape, &shape)) return x;
    pg_array result = x;
    result.shape = shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        const int own = axis - (shape.rank - x.shape.rank);
        result.strides[axis] = own < 0 || x.shape.at[own] == 1 ? 0 : x.strides[own];
    }
    return result;
}

pg_array pg_along(pg_array x, int axis, int64_t start, int32_t length, int64_t step) {
    x.start += start * x.strides[axis];
    x.shape.at[axis] = length;
    if (length > 1) x.strides[axis] = (int32_t)(x.strides[axis] * step);
    return x;
}

pg_array pg_entry_of(pg_array x, int32_t index) {
    x.start += (int64_t)index * x.strides[0];
    x.shape.rank--;
    memmove(x.shape.at, x.shape.at + 1, (size_t)x.shape.rank * sizeof *x.shape.at);
    memmove(x.strides, x.strides + 1, (size_t)x.shape.rank * sizeof *x.strides);
    return x;
}

pg_array pg_reshaped(pg_array x, pg_shape shape) {
    int64_t stride = 1;
    x.shape = shape;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        x.strides[axis] = (int32_t)stride;
        stride *= shape.at[axis];
    }
    return x;
}

bool pg_try_reshape(pg_array *x, pg_shape shape) {
    if (pg_is_dense(x)) {
        *x = pg_reshaped(*x, shape);
        return true;
    }
    pg_array runs = *x, result = *x;
    pg_merge_axes(&runs, 1, runs.shape.rank);
    result.shape = shape;
    int run = runs.shape.rank;
    int64_t left = 1, stride = 0;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        if (left == 1 && shape.at[axis] > 1) {
            left = runs.shape.at[--run];
            stride = runs.strides[run];
        }
        if (left % shape.at[axis]) return false;
        result.strides[axis] = shape.at[axis] > 1 ? (int32_t)stride : 0;
        left /= shape.at[axis];
        stride *= shape.at[axis];
    }
    *x = result;
    return true;
}

void pg_merge_axes(pg_array *arrays, int count, int axes) {
    int kept = 0;
    for (int axis = 0; axis < axes; axis++) {
        const int32_t size = arrays[0].shape.at[axis];
        if (size == 1) continue;
        bool continues = kept > 0;
        for (int i = 0; continues && i < count; i++)
            continues = arrays[i].strides[kept - 1] == (int64_t)arrays[i].strides[axis] * size;
        if (!continues) kept++;
        for (int i = 0; i < count; i++) {
            arrays[i].shape.at[kept - 1] = continues ? arrays[i].shape.at[kept - 1] * size : size;
            arrays[i].strides[kept - 1] = arrays[i].strides[axis];
        }
    }
    for (int i = 0; i < count; i++) {
        pg_array *x = &arrays[i];
        const int later = x->shape.rank - axes, first_later = kept ? kept : 1;
        memmove(x->shape.at + first_later, x->shape.at + axes, (size_t)later * sizeof *x->shape.at);
        memmove(x->strides + first_later, x->strides + axes, (size_t)later * sizeof *x->strides);
        x->shape.rank = first_later + later;
        if (!kept) x->shape.at[0] = x->strides[0] = 1;
    }
}
