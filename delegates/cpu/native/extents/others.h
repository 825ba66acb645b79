/* The extents of the kernels that work on elements, rows or windows. */
#ifndef PG_EXTENTS_OTHERS_H
#define PG_EXTENTS_OTHERS_H

#include "common.h"

/* What a kernel's rows may be like in an operand. */
typedef enum { CONTIGUOUS, OR_REPEATED, ANY_STRIDE } row_kind;

static int extents_of_view(const pg_walk *w, int operand, row_kind kind, int64_t size, pg_extents *e) {
    const pg_view *view = operand == 0 ? &w->out : operand == 1 ? &w->a : operand == 2 ? &w->b : &w->c;
    const int32_t last = view->strides[PG_RANK - 1];
    int64_t low = view->start, high = view->start, count = 1;
    for (int axis = 0; axis < PG_RANK; axis++) {
        REQUIRE(w->sizes[axis] > 0 && (count *= w->sizes[axis]) <= INT32_MAX);
        *(view->strides[axis] < 0 ? &low : &high) += (w->sizes[axis] - 1LL) * view->strides[axis];
    }
    REQUIRE(low >= 0 &&
            (kind == ANY_STRIDE || last == 1 || w->sizes[PG_RANK - 1] == 1 || (kind == OR_REPEATED && last == 0)));
    e->operands[operand] = TIMES(high + 1, size);
    return shared_tasks(count, w->share, e);
}

EXTENTS(pg_unary) {
    (void)t;
    const int32_t op = p->function.op;
    REQUIRE(kernel == PG_KERNEL_unary ? op > PG_IDENTITY && op < PG_SIGN : op >= PG_SIGN && op <= PG_LOG10);
    return extents_of_view(&p->walk, 0, CONTIGUOUS, 4, e) && extents_of_view(&p->walk, 1, CONTIGUOUS, 4, e);
}

EXTENTS(pg_binary) {
    (void)t;
    const row_kind kind = kernel == PG_KERNEL_binary_scalar ? ANY_STRIDE : OR_REPEATED;
    REQUIRE(kernel != PG_KERNEL_binary || (p->type == PG_F32 && p->out_type == PG_F32));
    return extents_of_view(&p->walk, 0, CONTIGUOUS, pg_type_size(p->out_type), e) &&
           extents_of_view(&p->walk, 1, kind, pg_type_size(p->type), e) &&
           extents_of_view(&p->walk, 2, kind, pg_type_size(p->type), e);
}

EXTENTS(pg_rescale) {
    (void)t;
    const row_kind kind = kernel == PG_KERNEL_cast ? ANY_STRIDE : CONTIGUOUS;
    return extents_of_view(&p->walk, 0, kind, pg_type_size(p->out_type), e) &&
           extents_of_view(&p->walk, 1, kind, pg_type_size(p->in_type), e);
}

EXTENTS(pg_lookup) {
    (void)t, (void)kernel;
    const int64_t size = p->type == PG_I16 ? 2 : 1;
    e->operands[2] = size << 8 * size;
    return extents_of_view(&p->walk, 0, CONTIGUOUS, size, e) && extents_of_view(&p->walk, 1, CONTIGUOUS, size, e);
}

static int is_size(int32_t size) { return size == 1 || size == 2 || size == 4 || size == 8; }

EXTENTS(pg_copy) {
    (void)t;
    const int chooses = kernel == PG_KERNEL_choose;
    REQUIRE(is_size(p->size));
    REQUIRE(!chooses ||
            (extents_of_view(&p->walk, 2, ANY_STRIDE, p->size, e) && extents_of_view(&p->walk, 3, ANY_STRIDE, 1, e)));
    return extents_of_view(&p->walk, 0, chooses ? CONTIGUOUS : ANY_STRIDE, p->size, e) &&
           extents_of_view(&p->walk, 1, ANY_STRIDE, p->size, e);
}

static int extents_of_rows(int32_t rows, int32_t length, int32_t share, int out_type, int in_type, pg_extents *e) {
    e->operands[0] = TIMES(rows, length, pg_type_size(out_type));
    e->operands[1] = TIMES(rows, length, pg_type_size(in_type));
    return length > 0 && shared_tasks(rows, share, e);
}

EXTENTS(pg_quantize_rows) {
    (void)t, (void)kernel;
    if (p->out_type != PG_F32) e->operands[2] = p->rows * (int64_t)sizeof(pg_range), e->written |= 1u << 2;
    return extents_of_rows(p->rows, p->length, p->share, p->out_type, PG_F32, e);
}

EXTENTS(pg_softmax) {
    (void)t;
    REQUIRE((kernel == PG_KERNEL_softmax_float) == (p->type == PG_F32) &&
            (p->type == PG_F32) == (p->out_type == PG_F32));
    e->operands[2] = p->type == PG_F32 ? 0 : p->type == PG_I8 ? 4 << 8 : 4 << 16;
    return extents_of_rows(p->rows, p->length, p->share, p->out_type, p->type, e);
}

EXTENTS(pg_normalize) {
    (void)t, (void)kernel;
    e->operands[2] = 4LL * p->length, e->operands[3] = p->centre ? 4LL * p->length : 0;
    return extents_of_rows(p->rows, p->length, p->share, PG_F32, PG_F32, e);
}

EXTENTS(pg_affine) {
    (void)t, (void)kernel;
    REQUIRE(p->in_row >= 0 && extents_of_rows(p->rows, p->length, p->share, PG_F32, PG_F32, e));
    if (p->has_rounding) e->operands[0] = TIMES(p->rows, p->length);
    e->operands[1] = TIMES(4, (p->rows - 1LL) * p->in_row + p->length);
    e->operands[2] = e->operands[3] = 4LL * p->length;
    return 1;
}

EXTENTS(pg_top) {
    (void)t, (void)kernel;
    REQUIRE(p->k > 0 && p->k <= p->length && extents_of_rows(p->rows, p->length, p->share, p->type, p->type, e));
    e->operands[0] = TIMES(p->rows, p->k, pg_type_size(p->type));
    e->operands[2] = TIMES(8, p->rows, p->k);
    return e->written |= 1u << 2;
}

EXTENTS(pg_suppress) {
    (void)t, (void)kernel;
    e->operands[0] = 8LL * p->limit, e->operands[1] = 16LL * p->boxes, e->operands[2] = 4LL * p->boxes;
    e->operands[3] = 8;
    e->written |= 1u << 3, e->tasks = 1, e->space = 4LL * p->boxes;
    return POSITIVE(p->boxes, p->limit);
}

EXTENTS(pg_mask) {
    (void)t, (void)kernel;
    e->operands[0] = 8LL * p->length, e->operands[1] = p->length, e->operands[2] = 8;
    e->written |= 1u << 2, e->tasks = 1;
    return POSITIVE(p->length);
}

EXTENTS(pg_regions) {
    (void)t, (void)kernel;
    REQUIRE(POSITIVE(p->images, p->height, p->width, p->channels, p->out_height, p->out_width));
    REQUIRE(p->samples >= 0 && p->samples <= p->most_samples && p->most_samples <= 1 << 15);
    REQUIRE(TIMES(p->out_height, p->out_width) <= INT32_MAX && (p->index_type == PG_I32 || p->index_type == PG_I64));
    e->operands[0] = TIMES(4, p->boxes, p->out_height, p->out_width, p->channels);
    e->operands[1] = TIMES(4, p->images, p->height, p->width, p->channels);
    e->operands[2] = TIMES(p->boxes, pg_type_size(p->index_type));
    e->operands[3] = TIMES(16, p->boxes);
    return shared_tasks(p->boxes, p->share, e);
}

EXTENTS(pg_draw) {
    (void)t, (void)kernel;
    e->operands[0] = 4LL * p->count, e->operands[1] = 16;
    return POSITIVE(p->count) && shared_tasks(pg_divide_up(p->count, 4), p->share, e);
}

EXTENTS(pg_transform) {
    (void)t, (void)kernel;
    e->operands[0] = TIMES(8, p->rows, p->length / 2 + 1);
    e->operands[1] = TIMES(4, p->rows, p->length);
    e->operands[2] = 16LL * p->length, e->space = 32LL * p->length;
    return POSITIVE(p->length) && shared_tasks(p->rows, p->share, e);
}

EXTENTS(pg_pooling) {
    (void)t;
    const pg_window *w = &p->window;
    const int64_t pixel = TIMES(p->split.images, p->channels, pg_type_size(p->type));
    REQUIRE(is_window(w) && p->channels > 0 && (kernel == PG_KERNEL_pool_float) == (p->type == PG_F32));
    e->operands[0] = TIMES(pixel, w->out_height, w->out_width);
    e->operands[1] = TIMES(pixel, w->height, w->width);
    e->operands[2] = p->average ? TIMES(4, w->out_height, w->out_width) : 0;
    return split_tasks(&p->split, w->out_height, e);
}

EXTENTS(pg_resize) {
    (void)t;
    const int64_t pixel = TIMES(p->split.images, p->channels, pg_type_size(p->type));
    REQUIRE(POSITIVE(p->height, p->width, p->out_height, p->out_width, p->channels, p->taps));
    REQUIRE(kernel == PG_KERNEL_resize_float ? p->type == PG_F32 : p->taps == 2);
    e->operands[0] = TIMES(pixel, p->out_height, p->out_width);
    e->operands[1] = TIMES(pixel, p->height, p->width);
    e->operands[2] = e->operands[3] = TIMES(4, p->out_height, p->taps);
    e->operands[4] = e->operands[5] = TIMES(4, p->out_width, p->taps);
    e->space = TIMES(4, p->width, p->channels) + PG_SLACK;
    return split_tasks(&p->split, p->out_height, e);
}

EXTENTS(pg_reduce) {
    const int64_t outputs = (int64_t)p->outer * p->inner;
    REQUIRE(POSITIVE(p->outer, p->length, p->inner) &&
            (kernel != PG_KERNEL_reduce_float || (p->type | p->out_type) == PG_F32));
    e->operands[0] = TIMES(outputs, pg_type_size(p->out_type));
    e->operands[1] = TIMES(outputs, p->length, pg_type_size(p->type));
    if (kernel == PG_KERNEL_cumsum) return e->operands[0] = e->operands[1], shared_tasks(p->outer, p->share, e);
    return shared_tasks(kernel == PG_KERNEL_reduce_scalar ? outputs : p->outer * pg_divide_up(p->inner, t.lanes),
                        p->share, e);
}

EXTENTS(pg_interleave) {
    (void)t, (void)kernel;
    REQUIRE(POSITIVE(p->planes, p->pixels) && (p->size == 1 || p->size == 4));
    e->operands[0] = e->operands[1] = TIMES(p->images, p->planes, p->pixels, p->size);
    return split_tasks(&(pg_split){p->images, p->share, 1}, p->pixels, e);
}

EXTENTS(pg_gather) {
    (void)t, (void)kernel;
    REQUIRE(POSITIVE(p->outer, p->count, p->depth, p->bytes) && p->depth <= PG_RANK &&
            all_positive(p->sizes, (size_t)p->depth));
    e->operands[0] = TIMES(p->outer, p->count, p->bytes);
    e->operands[1] = TIMES(p->outer, p->bytes);
    for (int axis = 0; axis < p->depth; axis++) e->operands[1] = TIMES(e->operands[1], p->sizes[axis]);
    e->operands[2] = (int64_t)p->count * p->depth * (p->index_type == PG_I32 ? 4 : 8);
    return shared_tasks((int64_t)p->outer * p->count, p->share, e);
}

EXTENTS(pg_scatter) {
    (void)t, (void)kernel;
    REQUIRE(POSITIVE(p->count, p->depth, p->length) && p->depth <= PG_RANK && all_positive(p->sizes, (size_t)p->depth));
    e->operands[0] = TIMES(p->length, pg_type_size(p->type));
    e->operands[1] = TIMES(e->operands[0], p->count);
    e->operands[2] = TIMES(p->count, p->depth, pg_type_size(p->index_type));
    for (int axis = 0; axis < p->depth; axis++) e->operands[0] = TIMES(e->operands[0], p->sizes[axis]);
    return e->tasks = 1;
}

EXTENTS(pg_copy_window) {
    (void)t, (void)kernel;
    int64_t whole = p->size, window = p->size;
    REQUIRE(p->rank >= 0 && p->rank <= PG_RANK && is_size(p->size));
    for (int axis = 0; axis < p->rank; axis++) {
        REQUIRE(p->window[axis] > 0 && p->window[axis] <= p->whole[axis]);
        whole = TIMES(whole, p->whole[axis]);
        window = TIMES(window, p->window[axis]);
    }
    e->operands[0] = p->into ? whole : window, e->operands[1] = p->into ? window : whole;
    e->operands[2] = p->rank * (p->index_type == PG_I32 ? 4 : 8);
    return e->tasks = 1;
}

static int is_stored(const pg_stored *s) { return s->type == PG_I8 || s->type == PG_U8 || s->type == PG_I16; }

EXTENTS(pg_direct) {
    (void)t;
    const pg_window *w = &p->window;
    const int wide = kernel == PG_KERNEL_conv_fixed_wide;
    REQUIRE(is_window(w) && POSITIVE(p->groups, p->in_channels, p->out_channels) && p->held >= 0);
    REQUIRE(is_stored(&p->input) && is_stored(&p->weights) && is_stored(&p->out));
    REQUIRE(wide || (p->input.type == PG_I8 && p->weights.type == PG_I8 && p->out.type == PG_I8));
    const int64_t line = TIMES(w->out_width, p->groups, p->out_channels, pg_type_size(p->out.type));
    const int64_t outputs = wide                 ? (int64_t)p->groups * p->out_channels
                            : pg_is_depthwise(p) ? pg_round_up(p->groups, PG_DIRECT_BLOCK)
                                                 : p->groups * pg_round_up(p->out_channels, PG_DIRECT_BLOCK);
    const int64_t filters = TIMES(outputs, p->weights_for_each_image ? p->split.images : 1);
    e->operands[PG_DIRECT_OUT] = TIMES(line, w->out_height, p->split.images);
    e->operands[PG_DIRECT_IN] =
        TIMES(pg_type_size(p->input.type), p->split.images, w->height, w->width, p->groups, p->in_channels);
    e->operands[PG_DIRECT_WEIGHTS] =
        TIMES(filters, w->kernel_y, w->kernel_x, p->in_channels, pg_type_size(p->weights.type));
    e->operands[PG_DIRECT_BIASES] = TIMES(outputs, wide ? 8 : 4);
    e->operands[PG_DIRECT_MULTIPLIERS] = TIMES(outputs, kernel == PG_KERNEL_conv_direct ? 4 : 8);
    e->space = TIMES(p->held, line);
    return split_tasks(&p->split, w->out_height, e);
}

EXTENTS(pg_integer_norm) {
    (void)t, (void)kernel;
    REQUIRE(is_stored(&p->input) && is_stored(&p->out) && p->length <= 1 << 14 && p->shift >= 0 && p->shift <= 24);
    REQUIRE(p->epsilon[0] >= 0 && p->epsilon[0] < 1 << 30 && p->epsilon[1] >= 0 && p->epsilon[1] <= 1 << 29);
    REQUIRE(p->epsilon[0] || p->epsilon[1]);
    e->operands[2] = 8LL * p->length;
    return extents_of_rows(p->rows, p->length, p->share, p->out.type, p->input.type, e);
}

EXTENTS(pg_fixed_binary) {
    (void)t, (void)kernel;
    REQUIRE(is_stored(&p->a) && is_stored(&p->b) && is_stored(&p->result));
    return extents_of_view(&p->walk, 0, CONTIGUOUS, pg_type_size(p->result.type), e) &&
           extents_of_view(&p->walk, 1, ANY_STRIDE, pg_type_size(p->a.type), e) &&
           extents_of_view(&p->walk, 2, ANY_STRIDE, pg_type_size(p->b.type), e);
}

EXTENTS(pg_fixed_pool) {
    (void)t, (void)kernel;
    const pg_window *w = &p->window;
    const int64_t pixel = (int64_t)p->split.images * p->channels, positions = (int64_t)w->out_height * w->out_width;
    REQUIRE(is_window(w) && p->channels > 0 && is_stored(&p->input) && is_stored(&p->out));
    e->operands[0] = TIMES(pixel, positions, pg_type_size(p->out.type));
    e->operands[1] = TIMES(pixel, w->height, w->width, pg_type_size(p->input.type));
    e->operands[2] = TIMES(positions, p->op == PG_DIV ? 4 : p->op == PG_MUL ? 8 : 0);
    return split_tasks(&p->split, w->out_height, e);
}

EXTENTS(pg_fixed_softmax) {
    (void)t, (void)kernel;
    e->operands[2] = 4 << 8;
    return p->length < 1 << 12 && extents_of_rows(p->rows, p->length, p->share, PG_I8, PG_I8, e);
}

#endif
