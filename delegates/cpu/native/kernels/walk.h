/* The loop of elementwise kernels: a task's share of the elements, as rows along the last axis. */
#ifndef PG_WALK_H
#define PG_WALK_H

#include "common.h"

/* Where a row starts in each operand, in elements, and its length. */
typedef struct {
    ptrdiff_t out, a, b, c, count;
} row_place;

/* A task's progress. It deals out the rows a sheet at a time: those that differ only in the last axis but one. */
typedef struct {
    const pg_walk *walk;
    int32_t index[PG_RANK], left; /* The next element, and how many are still to deal. */
    row_place row;                /* The first of the sheet. */
    int32_t rows;
} walker;

#define LAST_STRIDE(view) ((ptrdiff_t)(view).strides[PG_RANK - 1])
#define ROW_STRIDE(view) ((ptrdiff_t)(view).strides[PG_RANK - 2])

PG_SHARED void start_walk(walker *w, const pg_walk *p, int32_t task) {
    int32_t first = task * p->share, size = 1;
    for (int axis = PG_RANK - 1; axis >= 0; axis--) {
        size *= p->sizes[axis], w->index[axis] = 0;
        if (first) w->index[axis] = first % p->sizes[axis], first /= p->sizes[axis];
    }
    w->walk = p, w->left = (int32_t)pg_min(p->share, size - task * p->share);
}

/* A row that the task has only part of is a sheet by itself. */
PG_SHARED int next_sheet(walker *w) {
    if (!w->left) return 0;
    const pg_walk *p = w->walk;
    const int32_t length = p->sizes[PG_RANK - 1], count = (int32_t)pg_min(w->left, length - w->index[PG_RANK - 1]);
    row_place row = {p->out.start, p->a.start, p->b.start, p->c.start, count};
    for (int axis = 0; axis < PG_RANK; axis++) {
        const ptrdiff_t i = w->index[axis];
        if (!i) continue;
        row.out += i * p->out.strides[axis], row.a += i * p->a.strides[axis];
        row.b += i * p->b.strides[axis], row.c += i * p->c.strides[axis];
    }
    w->row = row, w->rows = count < length ? 1 : p->sizes[PG_RANK - 2] - w->index[PG_RANK - 2];
    if (w->rows * count > w->left) w->rows = w->left / count;
    w->left -= w->rows * count, w->index[PG_RANK - 1] = 0, w->index[PG_RANK - 2] += w->rows;
    for (int axis = PG_RANK - 2; axis > 0 && w->index[axis] == p->sizes[axis]; axis--)
        w->index[axis] = 0, w->index[axis - 1]++;
    return 1;
}

PG_INLINE row_place next_row(row_place row, const pg_walk *p) {
    return (row_place){row.out + ROW_STRIDE(p->out), row.a + ROW_STRIDE(p->a), row.b + ROW_STRIDE(p->b),
                       row.c + ROW_STRIDE(p->c), row.count};
}

/* Runs the statement that follows for each row `w` of the task. Use it once in a block. */
#define EACH_ROW(w, params)                                                                                            \
    walker walker_;                                                                                                    \
    for (start_walk(&walker_, &(params)->walk, task); next_sheet(&walker_);)                                           \
        for (row_place w = walker_.row; walker_.rows--; w = next_row(w, &(params)->walk))

/* For kernels that work on whole rows, `share` to a task. */
#define EACH_SHARED(i, total, share)                                                                                   \
    for (ptrdiff_t i = (ptrdiff_t)task * (share), end_ = (ptrdiff_t)pg_min(total, i + (share)); i < end_; i++)

#endif
