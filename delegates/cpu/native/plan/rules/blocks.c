/* Linear layers and embeddings whose weights have a float16 scale for each block, as `int4-dynamic` makes them. */
#include "rules.h"

#define ROWS_IN_A_TASK 128 /* Enough that expanding a panel costs little beside its products. */

bool pg_is_block_weight(const pg_value *weight) {
    const pg_quantization *q = &weight->quantization;
    if (!weight->data || !q->half_scales || weight->shape.count != 2 || q->axis != 1 || q->block_size != PG_BLOCK)
        return false;
    const bool is_symmetric_int8 = weight->type == PG_I8 && q->zero_point_count == 1 && !pg_zero_point(weight, 0);
    return weight->shape.numbers[1] % PG_BLOCK == 0 && (weight->type == PG_I4 || is_symmetric_int8);
}

static pg_block_weights sizes_of(const pg_value *weight) {
    const int64_t *shape = weight->shape.numbers;
    return (pg_block_weights){(int32_t)shape[0], (int32_t)(shape[1] / PG_BLOCK), weight->type == PG_I4 ? 4 : 8};
}

/* Eight weights in the file's order. Adding half of the range, to make them unsigned, flips their top bits. */
static void pack_eight(uint8_t *to, int64_t step, const uint8_t *from, int bits) {
    if (bits == 4) {
        uint32_t nibbles;
        memcpy(&nibbles, from, sizeof nibbles);
        memcpy(to, &(uint32_t){nibbles ^ 0x88888888u}, 4);
        return;
    }
    uint64_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    bytes = pg_evens_first(bytes ^ 0x8080808080808080u);
    memcpy(to, &(uint32_t){(uint32_t)bytes}, 4);
    memcpy(to + step, &(uint32_t){(uint32_t)(bytes >> 32)}, 4);
}

static void pack_column(uint8_t *panel, int width, const pg_value *weight, int64_t column) {
    const pg_block_weights w = sizes_of(weight);
    const int64_t place = column % width, step = 4 * width, eights = (int64_t)w.blocks * PG_BLOCK / 8;
    for (int64_t block = 0; block < w.blocks; block++) {
        uint8_t *header = panel + block * pg_block_header_bytes(w.bits, width);
        memcpy(header + 2 * place, &weight->quantization.half_scales[column * w.blocks + block], 2);
        if (w.bits == 4) header[2 * width + place] = (uint8_t)(pg_zero_point(weight, column * w.blocks + block) + 8);
    }
    const uint8_t *from = (const uint8_t *)weight->data + column * eights * w.bits;
    uint8_t *to = panel + pg_block_headers_bytes(&w, width) + 4 * place;
    if (w.bits == 4)
        for (int64_t i = 0; i < eights; i++) pack_eight(to + i * step, step, from + 4 * i, 4);
    else
        for (int64_t i = 0; i < eights; i++) pack_eight(to + 2 * i * step, step, from + 8 * i, 8);
}

static pg_array packed(pg_planner *p, const pg_value *weight) {
    const pg_block_weights w = sizes_of(weight);
    const int width = p->tiling.lanes * p->tiling.panel;
    const pg_key key = {{PG_BLOCKS_KEY, width}};
    const pg_cached *cached = pg_find_cached(weight->cache, &key);
    if (cached) return pg_cached_bytes(p, cached);

    const int64_t panel_bytes = pg_block_panel_bytes(&w, width), panels = pg_divide_up(w.columns, width);
    cached = pg_add_cached(&p->guard, weight->cache, &key, panels * panel_bytes);
    uint8_t *data = cached->data;
    if (w.columns % width) memset(data + (panels - 1) * panel_bytes, 0, (size_t)panel_bytes);
    for (int64_t column = 0; column < w.columns; column++)
        pack_column(data + column / width * panel_bytes, width, weight, column);
    const pg_quantization *q = &weight->quantization;
    pg_release_pages(p->model, weight->data, pg_constant_bytes(weight));
    pg_release_pages(p->model, q->half_scales, 2LL * q->count);
    if (q->int4_zero_points) pg_release_pages(p->model, q->int4_zero_points, q->count / 2);
    return pg_cached_bytes(p, cached);
}

/* Once for all the layers that read the tensor. */
static pg_array quantized_input(pg_planner *p, const pg_value *value) {
    pg_array *blocks = pg_derived_form(p, value, PG_BLOCKS_FORM);
    if (blocks->buffer) return *blocks;
    const pg_array x = pg_dense(p, pg_real_array(p, value));
    const int32_t count = (int32_t)(pg_count(&x) / PG_BLOCK);
    const double cycles = 30;
    const pg_quantize_blocks params = {count, pg_task_share(p, count, cycles, 8)};
    *blocks = pg_new_array(p, PG_I32, PG_SHAPE(count, sizeof(pg_quantized_block) / 4));
    pg_emit(p, &(pg_call){PG_KERNEL_quantize_blocks, &params, {*blocks, x}, count * cycles, {0}});
    return *blocks;
}

void pg_lower_block_layer(pg_planner *p, const pg_fused_layer *layer) {
    const pg_block_weights w = sizes_of(layer->weight);
    const pg_array out = pg_new_array(p, PG_F32, pg_shape_of(p, layer->output));
    const int32_t rows = (int32_t)(pg_count(&out) / w.columns), lines = (int32_t)pg_min(rows, ROWS_IN_A_TASK);
    const int64_t panels = pg_divide_up(w.columns, p->tiling.lanes * p->tiling.panel);
    /* The products, and the wait for the weights. */
    const double cycles = (double)w.blocks * w.bits * p->tiling.panel * (rows + p->tiling.lanes / 2.0);
    const pg_linear_blocks params = {
        .weights = w,
        .split = {1, lines, (int32_t)pg_divide_up(panels, pg_task_share(p, panels, cycles, 1))},
        .rows = rows,
        .has_bias = layer->bias != NULL,
        .epilogue = pg_epilogue_of(p, layer, PG_F32),
    };
    pg_call call = {PG_KERNEL_linear_blocks, &params, {out}, (double)panels * cycles, {0}};
    call.operands[1] = quantized_input(p, layer->input);
    call.operands[2] = packed(p, layer->weight);
    if (layer->bias) call.operands[3] = pg_real_array(p, layer->bias);
    if (layer->residual) call.operands[4] = pg_dense(p, pg_real_array(p, layer->residual));
    pg_emit(p, &call);
    pg_define(p, layer->output, out);
}

pg_array pg_embed_blocks(pg_planner *p, const pg_value *table, pg_array indices) {
    indices = pg_dense(p, indices);
    const pg_block_weights w = sizes_of(table);
    const int32_t count = (int32_t)pg_count(&indices);
    const double cycles = 2.0 * w.blocks * PG_BLOCK;
    const pg_gather_blocks params = {
        .weights = w,
        .panel_columns = p->tiling.lanes * p->tiling.panel,
        .count = count,
        .share = pg_task_share(p, count, cycles, 1),
        .index_type = indices.type,
    };
    const pg_array out = pg_new_array(p, PG_F32, PG_SHAPE(count, w.blocks * PG_BLOCK));
    pg_emit(p, &(pg_call){PG_KERNEL_gather_blocks, &params, {out, packed(p, table), indices}, count * cycles, {0}});
    return out;
}
