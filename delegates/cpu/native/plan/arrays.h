/* Strided views of buffers. Reshapes, transposes, slices and broadcasts are views until a kernel needs otherwise. */
#ifndef PG_ARRAYS_H
#define PG_ARRAYS_H

#include "plan.h"

/* An operand that is left out has no buffer. */
typedef struct {
    pg_buffer *buffer;
    int type;
    pg_shape shape;
    int32_t strides[PG_MAX_RANK + 1];
    int64_t start; /* Like the strides, in elements. */
} pg_array;

#define PG_NO_ARRAY ((pg_array){0})
#define PG_SHAPE(...) ((pg_shape){sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t), {__VA_ARGS__}})
#define PG_SCALAR ((pg_shape){0})

bool pg_same_shape(const pg_shape *, const pg_shape *);

/* Of the axes from `first` up to `end`. */
int64_t pg_elements_between(const pg_shape *, int first, int end);

static inline int64_t pg_count(const pg_array *x) { return pg_elements(&x->shape); }
static inline int32_t pg_last_size(const pg_shape *shape) { return shape->at[shape->rank - 1]; }

bool pg_is_dense(const pg_array *);

/* Whether it is all of its buffer, in order. */
bool pg_fills_buffer(const pg_array *);
bool pg_same_view(const pg_array *, const pg_array *);

/* Axis `i` of the result is axis `order[i]`. */
pg_array pg_transposed(pg_array, const int32_t *order);
pg_array pg_swapped(pg_array, int axis, int other);
pg_array pg_broadcast(pg_array, pg_shape);
pg_array pg_along(pg_array, int axis, int64_t start, int32_t length, int64_t step);

/* Entry `index` of the first axis. */
pg_array pg_entry_of(pg_array, int32_t index);

/* Of a dense array. */
pg_array pg_reshaped(pg_array, pg_shape);

/* Gives false, and changes nothing, if no strides can say it. */
bool pg_try_reshape(pg_array *, pg_shape);

/* Makes the first `axes` axes, which the arrays share, as few as give the same walk, and at least one.
 * The arrays' later axes follow those. */
void pg_merge_axes(pg_array *arrays, int count, int axes);

#endif
