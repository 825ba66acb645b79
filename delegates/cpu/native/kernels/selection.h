/* Kernels that select among their elements, as the end of a detector does. All give int64 positions. */
#ifndef PG_SELECTION_H
#define PG_SELECTION_H

#include "scalar.h"

/* Whether position `i` of a row ranks after `j`. NaN is the greatest number, and ties keep their order. */
static inline int ranks_after(const pg_top *p, const void *row, int64_t i, int64_t j) {
    const ptrdiff_t high = (ptrdiff_t)(p->largest ? j : i), low = (ptrdiff_t)(p->largest ? i : j);
    return beats(row, p->type, PG_ARGMAX, high, low) || (i > j && !beats(row, p->type, PG_ARGMAX, low, high));
}

/* Puts `position` into the hole at `at` of a heap whose top ranks last. */
static void sift_down(const pg_top *p, const void *row, int64_t *heap, ptrdiff_t size, ptrdiff_t at, int64_t position) {
    for (ptrdiff_t child; (child = 2 * at + 1) < size; heap[at] = heap[child], at = child) {
        child += child + 1 < size && ranks_after(p, row, heap[child + 1], heap[child]);
        if (!ranks_after(p, row, heap[child], position)) break;
    }
    heap[at] = position;
}

PG_KERNEL(top_k) {
    (void)space;
    const pg_top *p = params;
    const ptrdiff_t size = pg_type_size(p->type), k = p->k;
    EACH_SHARED(index, p->rows, p->share) {
        const char *row = (const char *)operands[1] + index * p->length * size;
        int64_t *heap = (int64_t *)operands[2] + index * k;
        for (ptrdiff_t i = k - 1; i >= 0; i--) sift_down(p, row, heap, k, i, i);
        for (ptrdiff_t i = k; i < p->length; i++)
            if (ranks_after(p, row, heap[0], i)) sift_down(p, row, heap, k, 0, i);
        for (ptrdiff_t i = k - 1; i >= 0; i--) {
            const int64_t last = heap[0];
            sift_down(p, row, heap, i, 0, heap[i]);
            heap[i] = last;
            memcpy((char *)operands[0] + (index * k + i) * size, row + last * size, (size_t)size);
        }
    }
    return PG_OK;
}

PG_INLINE float lesser(float a, float b) { return a < b || a != a ? a : b; }
PG_INLINE float greater(float a, float b) { return a > b || a != a ? a : b; }

/* Intersection over union of boxes that are each two opposite corners. */
static inline float overlap(const float *a, const float *b) {
    float area = 1, other_area = 1, shared = 1;
    for (int axis = 0; axis < 2; axis++) {
        const float low = lesser(a[axis], a[axis + 2]), high = greater(a[axis], a[axis + 2]);
        const float other_low = lesser(b[axis], b[axis + 2]), other_high = greater(b[axis], b[axis + 2]);
        area *= high - low, other_area *= other_high - other_low;
        shared *= greater(lesser(high, other_high) - greater(low, other_low), 0);
    }
    return shared / (area + other_area - shared);
}

static inline int is_better(const float *scores, int32_t box, int32_t other) {
    return scores[box] > scores[other] || (scores[box] == scores[other] && box < other);
}

/* Puts `box` into the hole at `at` of a heap whose top is the best. */
static void sift_box(const float *scores, int32_t *heap, ptrdiff_t size, ptrdiff_t at, int32_t box) {
    for (ptrdiff_t child; (child = 2 * at + 1) < size; heap[at] = heap[child], at = child) {
        child += child + 1 < size && is_better(scores, heap[child + 1], heap[child]);
        if (!is_better(scores, heap[child], box)) break;
    }
    heap[at] = box;
}

/* Working space holds a heap of the boxes that wait, so those after the last that is chosen cost almost nothing. */
PG_KERNEL(suppress) {
    (void)task;
    const pg_suppress *p = params;
    const float *boxes = operands[1], *scores = operands[2];
    int64_t *chosen = operands[0], count = 0;
    int32_t *waiting = (void *)space, left = 0;
    for (int32_t i = 0; i < p->boxes; i++)
        if (scores[i] > p->score_threshold) waiting[left++] = i;
    for (int32_t i = left / 2 - 1; i >= 0; i--) sift_box(scores, waiting, left, i, waiting[i]);
    memset(chosen, 0, sizeof *chosen * (size_t)p->limit);
    while (left && count < p->limit) {
        const ptrdiff_t best = waiting[0];
        left--;
        sift_box(scores, waiting, left, 0, waiting[left]);
        int64_t clear = 0;
        while (clear < count && !(overlap(boxes + 4 * best, boxes + 4 * chosen[clear]) > p->iou_threshold)) clear++;
        if (clear == count) chosen[count++] = best;
    }
    *(int64_t *)operands[3] = count;
    return PG_OK;
}

PG_KERNEL(non_zero) {
    (void)space, (void)task;
    const ptrdiff_t length = ((const pg_mask *)params)->length;
    const char *mask = operands[1];
    int64_t *positions = operands[0], count = 0;
    for (ptrdiff_t i = 0; i < length; i++) {
        positions[count] = i;
        count += mask[i] != 0;
    }
    memset(positions + count, 0, sizeof *positions * (size_t)(length - count));
    *(int64_t *)operands[2] = count;
    return PG_OK;
}

#endif
