/* Products of two tensors that are both known only at run time, and attention. The right one is packed into panels in
 * working space, from any strides, so a transposed operand costs nothing more. */
#ifndef PG_MATMUL_H
#define PG_MATMUL_H

#include "engines.h"
#include "rows.h"
#include "transpose.h"

/* Packs `columns` columns, a panel at most, of `depth` words each. Strides are in words. */
PG_SHARED void pack_panel(char *to, const char *from, ptrdiff_t row, ptrdiff_t column, int32_t depth, int32_t columns) {
    const ptrdiff_t step = (ptrdiff_t)pg_round_up(columns, PG_LANES) * 4;
    if (PG_LANES > 1 && row == 1 && depth >= 4 && columns % PG_LANES == 0) {
        transpose_words(to, step, from, 4 * column, depth, columns);
        return;
    }
    for (int32_t first = 0; first < columns; first += PG_LANES, to += VECTOR_BYTES, from += PG_LANES * column * 4) {
        const int n = lanes_left(columns - first);
        if (column == 1) {
            for (ptrdiff_t k = 0; k < depth; k++) vf_store(to + k * step, vf_read(from + 4 * k * row, n));
            continue;
        }
        for (ptrdiff_t k = 0; k < depth; k++) { /* Word by word, which on most cores beats a gather instruction. */
            char *lanes = to + k * step;
            const char *words = from + 4 * k * row;
            if (n < PG_LANES) vi_store(lanes, vi_set(0));
            PG_UNROLL for (int i = 0; i < PG_LANES; i++)
                if (i < n) memcpy(lanes + 4 * i, words + 4 * i * column, 4);
        }
    }
}

/* Where row `row` of matrix `index` starts, in the unit of the strides. */
PG_INLINE ptrdiff_t matrix_row(const pg_strides *s, int32_t index, int32_t inner, ptrdiff_t row) {
    return (ptrdiff_t)(index / inner) * s->outer + (ptrdiff_t)(index % inner) * s->inner + row * s->row;
}

PG_INLINE left_matrix plain_rows(const char *data, ptrdiff_t step, int32_t count, int32_t depth) {
    return (left_matrix){.data = data, .pitch = {count * step, step}, .width = count, .count = count, .runs_down = 1,
                         .runs_across = 1, .steps = depth};
}

PG_SHARED void multiply_matrices(const engine *e, const pg_matmul *p, void *const *operands, char *space,
                                 int32_t task) {
    const pg_share share = pg_share_of(&p->split, p->rows, task);
    const char *a = (const char *)operands[1] + 4 * matrix_row(&p->a, share.image, p->inner, share.first);
    const char *b = (const char *)operands[2] + 4 * matrix_row(&p->b, share.image, p->inner, 0);
    char *packed = space + pg_product_space(&p->layer, TILING);
    const left_matrix left = plain_rows(a, 4 * (ptrdiff_t)p->a.row, share.count, p->depth);
    const right_matrix right = right_matrix_of(&p->layer, packed, NULL, space);
    sink out = tensor_sink(&p->layer.epilogue, operands[0], share.count, p->out.row);
    out.data += matrix_row(&p->out, share.image, p->inner, share.first) * pg_type_size(out.form);
    out.channels = operands[3];
    for (int32_t first = 0; first < p->columns; first += PG_PANEL * PG_LANES) {
        sink to = out;
        to.data += first * pg_type_size(out.form);
        to.columns = (int32_t)pg_min(PG_PANEL * PG_LANES, p->columns - first);
        pack_panel(packed, b + 4 * (ptrdiff_t)first * p->b.column, p->b.row, p->b.column, p->depth, to.columns);
        multiply_panel(e, &left, &right, 0, (int)pg_divide_up(to.columns, PG_LANES), &to);
    }
}

PG_KERNEL(matmul_float) {
    const engine e = float_engine();
    multiply_matrices(&e, params, operands, space, task);
    return PG_OK;
}

PG_KERNEL(matmul_integer) {
    const pg_matmul *p = params;
    const engine e =
        integer_engine(&p->layer, p->layer.epilogue.type == PG_F32 ? finish_dequantized : finish_quantized);
    multiply_matrices(&e, p, operands, space, task);
    return PG_OK;
}

/* Scales and masks the first `seen` products of a row, and gives what to take off them before their powers. */
static inline float score_row(const pg_attention *p, float *row, const float *mask, int32_t seen) {
    const vf scale = vf_set(p->scale), repeated = vf_set(mask ? *mask : 0);
    const int moves = mask && p->mask.column;
    vf most[2] = {vf_set(-INFINITY), vf_set(-INFINITY)};
#define EACH_SCORE(added)                                                                                              \
    EACH_VECTOR_BY_FOURS(seen, {                                                                                       \
        const vf score = vf_fma(vf_load(row + i), scale, added);                                                       \
        vf_store(row + i, score);                                                                                      \
        most[j % 2] = vf_max(first_or(score, n, -INFINITY), most[j % 2]);                                              \
    })
    if (moves) EACH_SCORE(vf_read(mask + i, n));
    else EACH_SCORE(repeated);
#undef EACH_SCORE
    const float largest = vf_largest(vf_max(most[0], most[1]));
    return largest == -INFINITY ? 0 : largest;
}

/* Turns the products of `count` queries into unnormalized weights, and gives what to multiply each result by. A row's
 * powers wait for its largest score, so those of all rows are found first. */
static inline void weigh_rows(const pg_attention *p, char *scores, ptrdiff_t step, const float *mask, int32_t first,
                              int32_t count, float *factors) {
    float largest[PG_ATTENTION_ROWS];
#define SEEN(r) (p->causal ? (int32_t)pg_min(p->keys, first + (r) + 1) : p->keys)
    for (int32_t r = 0; r < count; r++) {
        const float *own_mask = mask ? mask + (ptrdiff_t)r * p->mask.row : NULL;
        largest[r] = score_row(p, (float *)(void *)(scores + r * step), own_mask, SEEN(r));
    }
    for (int32_t r = 0; r < count; r++) {
        float *row = (float *)(void *)(scores + r * step);
        const float sum = sum_of_powers(row, row, SEEN(r), largest[r]);
        if (SEEN(r) < p->keys) memset(row + SEEN(r), 0, 4 * (size_t)(p->keys - SEEN(r)));
        factors[r] = sum == 0 ? 0 : 1 / sum;
    }
#undef SEEN
}

/* A task is some queries of one head. Scores exist for a few of them at a time, and never leave the cache. */
PG_KERNEL(attention) {
    const pg_attention *p = params;
    const pg_attention_layout at = pg_attention_layout_of(p, TILING);
    const pg_share share = pg_share_of(&p->split, p->queries, task);
    const int32_t head = share.image, panel = PG_PANEL * PG_LANES;
    const char *keys = (const char *)operands[2] + 4 * matrix_row(&p->key, head, p->heads, 0);
    const char *values = (const char *)operands[3] + 4 * matrix_row(&p->value, head, p->heads, 0);
    for (ptrdiff_t k = 0; k < p->keys; k += panel)
        pack_panel(space + at.keys + 4 * k * p->depth, keys + 4 * k * p->key.row, p->key.column, p->key.row, p->depth,
                   (int32_t)pg_min(panel, p->keys - k));
    for (ptrdiff_t k = 0; k < p->value_depth; k += panel)
        pack_panel(space + at.values + 4 * k * p->keys, values + 4 * k * p->value.column, p->value.row, p->value.column,
                   p->keys, (int32_t)pg_min(panel, p->value_depth - k));

    for (int32_t first = share.first, count; first < share.first + share.count; first += count) {
        count = (int32_t)pg_min(PG_ATTENTION_ROWS, share.first + share.count - first);
        const int32_t needed = p->causal ? (int32_t)pg_min(p->keys, first + count) : p->keys;
        const char *queries = (const char *)operands[1] + 4 * matrix_row(&p->query, head, p->heads, first);
        sweep s = {.left = plain_rows(queries, 4 * (ptrdiff_t)p->query.row, count, p->depth), .channels = no_bias,
                   .out_vector = VECTOR_BYTES, .out_pitch = {0, at.row}};
        for (ptrdiff_t k = 0; k < needed; k += panel) {
            s.right = space + at.keys + 4 * k * p->depth, s.ahead = (uintptr_t)s.right;
            s.out = space + at.scores + 4 * k;
            sweep_rows(float_sweeps, &s, (int)pg_divide_up(pg_min(panel, p->keys - k), PG_LANES), 0, count);
        }

        float factors[PG_ATTENTION_ROWS];
        const float *mask = p->has_mask ? operands[4] : NULL;
        if (mask) mask += matrix_row(&p->mask, head, p->heads, first);
        weigh_rows(p, space + at.scores, at.row, mask, first, count, factors);

        float *out = (float *)operands[0] + matrix_row(&p->out, head, p->heads, first);
        s.left = plain_rows(space + at.scores, at.row, count, needed), s.out = space, s.out_pitch.step = 4 * panel;
        for (ptrdiff_t k = 0; k < p->value_depth; k += panel) {
            const ptrdiff_t columns = (ptrdiff_t)pg_min(panel, p->value_depth - k);
            s.right = space + at.values + 4 * k * p->keys;
            sweep_rows(float_sweeps, &s, (int)pg_divide_up(columns, PG_LANES), 0, count);
            for (ptrdiff_t r = 0; r < count; r++)
                EACH_VECTOR(columns, vf_write(out + r * p->out.row + k + i,
                                              vf_load(space + 4 * (r * panel + i)) * factors[r], n));
        }
    }
    return PG_OK;
}

#endif
