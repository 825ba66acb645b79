/* The extents of the kernels that multiply in tiles. */
#ifndef PG_EXTENTS_PRODUCTS_H
#define PG_EXTENTS_PRODUCTS_H

#include "common.h"

/* Whether its image, padded or not, and its filters are small enough for the arithmetic of layout.h. */
static int is_bounded(const pg_layer *l) {
    const pg_window *w = &l->window;
    REQUIRE(is_window(w) && POSITIVE(l->groups, l->in_channels, l->out_channels));
    const int64_t lines = pg_max(pg_span_y(w, w->out_height), w->height);
    const int64_t pixels = pg_max(pg_span_x(w, w->out_width), (int64_t)w->width + pg_max(w->pad_left, 0));
    return pg_max(lines, pixels) <= INT32_MAX && TIMES(lines, pixels, l->groups, l->in_channels) < MOST_PADDED &&
           TIMES(w->kernel_y, w->kernel_x, l->groups, l->in_channels, l->out_channels) < MOST_PADDED;
}

/* The numbers of so many channels. */
static int extent_of_channels(const pg_epilogue *how, int64_t columns, int64_t *extent) {
    const int64_t bytes = columns * PG_CHANNEL_FIELDS * 4;
    REQUIRE(!how->has_rounding || (how->type == PG_I8 && how->rounding.scaling_at == bytes));
    *extent = how->has_rounding ? 2 * bytes : bytes;
    return 1;
}

/* Whether a layer has half-precision arithmetic only if `allowed`, and then room for the input of so many lines. */
static int has_room_for_halves(const pg_layer *l, int allowed, int64_t lines) {
    const pg_halves *h = &l->halves;
    return !h->lines || (allowed && l->weights == PG_HALVES && l->epilogue.type == PG_F32 && h->lines >= lines &&
                         h->lines <= l->window.out_height && h->weight_exponent <= PG_MOST_WEIGHT_EXPONENT);
}

/* The weights, channels and extra of a matrix product, from `operands[PG_WEIGHTS]` on. */
static int extents_of_layer(const pg_layer *l, pg_tiling t, int64_t *operands) {
    REQUIRE(is_bounded(l) && POSITIVE(l->chunk, l->block_rows));
    REQUIRE((l->arithmetic != PG_BYTES || t.dot) && (l->arithmetic == PG_FLOAT) == (l->in_type == PG_F32));
    REQUIRE(l->weights == PG_AS_READ || l->arithmetic == (l->weights == PG_NARROW_PAIRS ? PG_PAIRS : PG_FLOAT));
    REQUIRE(l->weights >= 0 && l->weights <= PG_SCALED_NIBBLES && (l->block > 0) == (l->weights >= PG_SCALED_BYTES));
    REQUIRE(l->weights != PG_SCALED_NIBBLES || (l->block | l->chunk | pg_run_steps(l, t)) % 2 == 0);
    REQUIRE(!l->epilogue.has_rounding || l->in_type == PG_I8);
    const int64_t vectors = l->groups * pg_divide_up(l->out_channels, t.lanes);
    operands[PG_WEIGHTS] = pg_weight_bytes(l->weights, vectors * t.lanes * pg_depth(l, t));
    REQUIRE(extent_of_channels(&l->epilogue, vectors * t.lanes, &operands[PG_CHANNELS]));
    operands[PG_EXTRA] = l->block ? vectors * pg_scales_bytes(l, t) : l->epilogue.has_table ? 256 : 0;
    return 1;
}

EXTENTS(pg_conv) {
    const pg_layer *l = &p->layer;
    const pg_window *w = &l->window;
    REQUIRE(extents_of_layer(l, t, e->operands) && p->out_image >= 0 && p->out_line >= 0 && p->out_step >= 0);
    REQUIRE(p->wide == (kernel == PG_KERNEL_conv_wide));
    const int in_halves = kernel == PG_KERNEL_conv_half || kernel == PG_KERNEL_winograd_half;
    REQUIRE(in_halves == (l->halves.lines > 0) && has_room_for_halves(l, 1, p->split.lines));
    if (kernel == PG_KERNEL_winograd_float || kernel == PG_KERNEL_winograd_integer || kernel == PG_KERNEL_winograd_half) {
        REQUIRE((p->tile == 2 || p->tile == 4) && l->groups == 1 && l->arithmetic != PG_BYTES);
        REQUIRE(in_halves ? p->tile == 2 && l->in_channels % t.lanes == 0 : l->weights == PG_AS_READ);
        REQUIRE(split_tasks(&p->split, pg_divide_up(w->out_height, p->tile), e) && !l->epilogue.range_for_each_pixel);
        const int64_t steps = (p->tile + 2) * (p->tile + 2) * pg_channel_steps(l, t);
        e->operands[PG_WEIGHTS] = pg_weight_bytes(l->weights, pg_round_up(l->out_channels, t.lanes) * steps);
        e->space = pg_winograd_layout_of(p, t).total;
    } else {
        REQUIRE(split_tasks(&p->split, w->out_height, e));
        e->space = pg_conv_space(p, t);
        if (kernel == PG_KERNEL_conv_thin) {
            REQUIRE(l->groups == 1 && l->out_channels <= t.lanes && l->weights == PG_AS_READ &&
                    l->epilogue.type == PG_F32);
            e->operands[PG_WEIGHTS] = 4 * l->out_channels * pg_thin_depth(l, t), e->space = 0;
        }
        if (pg_is_staged(l, t))
            e->space += pg_staged_bytes(l, pg_span_y(w, p->split.lines), pg_span_x(w, w->out_width));
    }
    const int64_t last_pixel = TIMES(p->split.images - 1, p->out_image) + TIMES(w->out_height - 1, p->out_line) +
                               TIMES(w->out_width - 1, p->out_step);
    e->operands[PG_OUT] = TIMES(last_pixel + (int64_t)l->groups * l->out_channels, pg_type_size(l->epilogue.type));
    e->operands[PG_IN] = TIMES(p->split.images, pg_image_bytes(l));
    e->operands[PG_RESIDUAL] = l->epilogue.has_residual ? e->operands[PG_OUT] : 0;
    REQUIRE(!l->epilogue.range_for_each_pixel || (p->split.images == 1 && w->out_width == 1));
    if (p->dynamic)
        e->operands[PG_RANGES] =
            (int64_t)sizeof(pg_range) * (l->epilogue.range_for_each_pixel ? w->out_height : p->split.images);
    /* One pixel of integers meets so few floats that changing the thread's mode would cost more. */
    e->multiplies = kernel != PG_KERNEL_conv_quantized || w->out_height > 1 || w->out_width > 1;
    return 1;
}

EXTENTS(pg_block) {
    const pg_layer *middle = &p->depthwise, *last = p->has_project ? &p->project : middle;
    const pg_window *w = &middle->window;
    REQUIRE(is_bounded(middle) && w->pad_left >= 0 && middle->in_channels == 1);
    REQUIRE(split_tasks(&p->split, w->out_height, e) && p->out_step >= (int64_t)last->groups * last->out_channels);
    REQUIRE(middle->arithmetic != PG_BYTES || (t.dot && pg_has_byte_filter(w) && middle->in_type == PG_I8));
    const int may_halve = kernel == PG_KERNEL_block_half;
    REQUIRE(has_room_for_halves(&p->expand, may_halve, pg_min(pg_span_y(w, p->split.lines), w->height)));
    REQUIRE(has_room_for_halves(&p->project, may_halve, p->split.lines));
    REQUIRE(!p->project.halves.lines || p->project.window.width == w->out_width);
    if (p->has_expand) {
        REQUIRE(extents_of_layer(&p->expand, t, e->operands + PG_EXPAND_OPERANDS) && p->expand.groups == 1);
        REQUIRE(p->expand.out_channels == middle->groups && !p->expand.epilogue.has_residual);
        REQUIRE(p->expand.window.out_height == w->height && p->expand.window.out_width == w->width);
    }
    if (p->has_project) {
        REQUIRE(extents_of_layer(last, t, e->operands + PG_PROJECT_OPERANDS) && last->groups == 1 &&
                p->split.parts == 1);
        REQUIRE(last->in_channels == middle->groups && last->window.kernel_y == 1 && last->window.kernel_x == 1);
    }
    const int64_t columns = pg_round_up(middle->groups, t.lanes);
    const int64_t pixels = TIMES(p->split.images, w->out_height, w->out_width);
    e->operands[PG_OUT] = TIMES(TIMES(pixels - 1, p->out_step) + (int64_t)last->groups * last->out_channels,
                                pg_type_size(last->epilogue.type));
    e->operands[PG_IN] = TIMES(p->split.images, pg_image_bytes(p->has_expand ? &p->expand : middle));
    e->operands[PG_RESIDUAL] = last->epilogue.has_residual ? e->operands[PG_OUT] : 0;
    e->operands[PG_WEIGHTS] = columns * pg_filter_words(middle) * 4;
    REQUIRE(extent_of_channels(&middle->epilogue, columns, &e->operands[PG_CHANNELS]));
    e->operands[PG_EXTRA] = middle->epilogue.has_table ? 256 : 0;
    if (kernel == PG_KERNEL_depthwise_pixel) {
        REQUIRE(!p->has_expand && !p->has_project && middle->arithmetic == PG_FLOAT && e->tasks == p->split.images);
        REQUIRE(w->kernel_y == w->height && w->kernel_x == w->width && middle->in_type == middle->epilogue.type);
    } else {
        e->space = pg_block_layout_of(p, t).total;
    }
    return e->multiplies = middle->out_channels == 1;
}

/* Elements from the first to the last of a batch of matrices; too many if a stride is negative. */
static int64_t matrices(const pg_strides *s, const pg_split *split, int64_t inner, int64_t rows, int64_t columns) {
    const int64_t last = TIMES((split->images - 1) / inner, s->outer) + TIMES(inner - 1, s->inner) +
                         TIMES(rows - 1, s->row) + TIMES(columns - 1, s->column);
    return pg_min(last + 1, TOO_MANY);
}

EXTENTS(pg_matmul) {
    (void)kernel;
    const pg_layer *l = &p->layer;
    REQUIRE(POSITIVE(p->inner, p->rows, p->depth, p->columns, l->chunk, l->block_rows) &&
            split_tasks(&p->split, p->rows, e));
    REQUIRE(p->out.column == 1 && p->a.column == 1 && l->weights == PG_AS_READ && !l->block &&
            l->arithmetic != PG_BYTES);
    e->operands[0] = matrices(&p->out, &p->split, p->inner, p->rows, p->columns) * pg_type_size(l->epilogue.type);
    e->operands[1] = matrices(&p->a, &p->split, p->inner, p->rows, p->depth) * 4;
    e->operands[2] = matrices(&p->b, &p->split, p->inner, p->depth, p->columns) * 4;
    e->operands[3] = t.panel * PG_CHANNEL_FIELDS * 4 * t.lanes;
    e->space = pg_product_space(l, t) + 4LL * p->depth * t.panel * t.lanes;
    return e->multiplies = 1;
}

EXTENTS(pg_attention) {
    (void)kernel;
    REQUIRE(POSITIVE(p->heads, p->queries, p->keys, p->depth, p->value_depth) && split_tasks(&p->split, p->queries, e));
    REQUIRE(p->out.column == 1 && p->query.column == 1 && p->mask.column <= 1);
    REQUIRE(TIMES(p->keys, pg_max(p->depth, p->value_depth)) < MOST_PADDED);
    e->operands[0] = matrices(&p->out, &p->split, p->heads, p->queries, p->value_depth) * 4;
    e->operands[1] = matrices(&p->query, &p->split, p->heads, p->queries, p->depth) * 4;
    e->operands[2] = matrices(&p->key, &p->split, p->heads, p->keys, p->depth) * 4;
    e->operands[3] = matrices(&p->value, &p->split, p->heads, p->keys, p->value_depth) * 4;
    e->operands[4] = p->has_mask ? matrices(&p->mask, &p->split, p->heads, p->queries, p->keys) * 4 : 0;
    e->space = pg_attention_layout_of(p, t).total;
    return e->multiplies = 1;
}

EXTENTS(pg_recurrent) {
    const int64_t gates = kernel == PG_KERNEL_lstm ? 4 : 3, state = TIMES(4, p->batch, p->size);
    REQUIRE(extents_of_layer(&p->layer, t, e->operands) && POSITIVE(p->batch, p->length, p->size));
    REQUIRE(pg_depth(&p->layer, t) == p->size && p->layer.in_channels == p->size &&
            p->layer.out_channels == gates * p->size);
    e->operands[0] = TIMES(state, p->length);
    e->operands[1] = TIMES(gates, state, p->length);
    e->operands[2] = e->operands[PG_EXTRA + 1] = state;
    e->operands[3] = e->operands[PG_EXTRA + 2] = gates == 4 ? state : 0;
    e->written |= 3u << (PG_EXTRA + 1);
    e->tasks = p->batch, e->space = pg_product_space(&p->layer, t) + 4 * pg_round_up(gates * p->size, t.lanes);
    return e->multiplies = 1;
}

#endif
