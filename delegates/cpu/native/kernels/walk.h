/* The loop of elementwise kernels: a task's share of the elements, as rows along the last axis. */
#ifndef PG_WALK_H
#define PG_WALK_H

#include "common.h"

typedef struct {
    const pg_walk *walk;
    int32_t index[PG_RANK], left;
    ptrdiff_t out, a, b, c; /* Where the row starts in each operand, in elements. */
    ptrdiff_t count;
} walker;

#define LAST_STRIDE(view) ((ptrdiff_t)(view).strides[PG_RANK - 1])

PG_INLINE void walk_by(walker *w, int axis, ptrdiff_t steps) {
    const pg_walk *p = w->walk;
    w->out += steps * p->out.strides[axis], w->a += steps * p->a.strides[axis];
    w->b += steps * p->b.strides[axis], w->c += steps * p->c.strides[axis];
}

PG_SHARED walker first_row(const pg_walk *p, int32_t task) {
    walker w = {.walk = p, .out = p->out.start, .a = p->a.start, .b = p->b.start, .c = p->c.start, .left = 1};
    int32_t first = task * p->share;
    for (int axis = PG_RANK - 1; axis >= 0; axis--) {
        w.left *= p->sizes[axis];
        if (!first) continue;
        w.index[axis] = first % p->sizes[axis], first /= p->sizes[axis];
        walk_by(&w, axis, w.index[axis]);
    }
    w.left = (int32_t)pg_min(p->share, w.left - task * p->share);
    w.count = (ptrdiff_t)pg_min(w.left, p->sizes[PG_RANK - 1] - w.index[PG_RANK - 1]);
    return w;
}

PG_INLINE void next_row(walker *w) {
    const pg_walk *p = w->walk;
    w->left -= (int32_t)w->count;
    w->count = (ptrdiff_t)pg_min(w->left, p->sizes[PG_RANK - 1]);
    if (w->index[PG_RANK - 1]) walk_by(w, PG_RANK - 1, -w->index[PG_RANK - 1]), w->index[PG_RANK - 1] = 0;
    for (int axis = PG_RANK - 2; axis >= 0; axis--) {
        walk_by(w, axis, 1);
        if (++w->index[axis] < p->sizes[axis]) break;
        walk_by(w, axis, -p->sizes[axis]), w->index[axis] = 0;
    }
}

#define EACH_ROW(w, params) for (walker w = first_row(&(params)->walk, task); w.count; next_row(&w))

/* For kernels that work on whole rows, `share` to a task. */
#define EACH_SHARED(i, total, share)                                                                                   \
    for (ptrdiff_t i = (ptrdiff_t)task * (share), end_ = (ptrdiff_t)pg_min(total, i + (share)); i < end_; i++)

#endif
