/* Integer convolutions whose sums may pass 32 bits, as with int16 inputs.
 *
 * The lowering picks chunks whose own sums fit. Each is added to a total that is kept in two halves, `high` * 2^16 +
 * `low`. Below 2^40 both are exact as floats, so one float addition rounds the total as a conversion would. */
#ifndef PG_WIDE_H
#define PG_WIDE_H

#include "conv.h"

static void multiply_wide(const engine *e, const left_matrix *left, const right_matrix *right, ptrdiff_t first_vector,
                          int vectors, const sink *out) {
    const pg_layer *layer = right->layer;
    const int32_t depth = left->runs_down * left->runs_across * left->steps, block = layer->block_rows;
    const char *panel = right->weights + pg_weight_bytes(layer->weights, (int64_t)first_vector * PG_LANES * depth);
    char *lows = right->sums + pg_product_space(layer, TILING), *highs = lows + pg_sums_bytes(layer, TILING);
    sweep s = {.channels = no_bias, .out = right->sums, .out_vector = (ptrdiff_t)block * VECTOR_BYTES,
               .out_pitch = {(ptrdiff_t)left->width * VECTOR_BYTES, VECTOR_BYTES}};
    for (int32_t first = 0; first < left->count; first += block) {
        const int32_t count = (int32_t)pg_min(block, left->count - first);
        s.out_origin = -(ptrdiff_t)first * VECTOR_BYTES;
        for (int32_t k = 0; k < depth; k += s.left.steps) {
            s.left = part_of_run(left, k, layer->chunk);
            take_chunk(e, right, panel, NULL, &s, vectors, k, s.left.steps, count);
            sweep_rows(e->sweeps, &s, vectors, first, count);
            for (int v = 0; v < vectors; v++) {
                const vf scale =
                    has_real_results(out->how) ? vf_load(channel_field(out->channels, v, SCALE)) : vf_set(1);
                for (ptrdiff_t at = v * s.out_vector, end = at + count * VECTOR_BYTES; at < end; at += VECTOR_BYTES) {
                    const vi sum = vi_load(right->sums + at);
                    const vi low = vi_load(k ? lows + at : channel_field(out->channels, v, BIAS)) + (sum & 0xffff);
                    const vi high = vi_load(k ? highs + at : channel_field(out->channels, v, HIGH_BIAS)) + (sum >> 16) +
                                    (low >> 16);
                    if (k + s.left.steps < depth) vi_store(lows + at, low & 0xffff), vi_store(highs + at, high);
                    else vf_store(right->sums + at, (vf_from_int(high) * 65536.0f + vf_from_int(low & 0xffff)) * scale);
                }
            }
        }
        finish_pixels(e->finish, out, right->sums, s.out_vector, vectors, left->width, first, count);
    }
}

PG_KERNEL(conv_wide) {
    const pg_conv *p = params;
    engine e = integer_engine(&p->layer, has_real_results(&p->layer.epilogue) ? finish_floats : finish_exact);
    e.row_for = NULL; /* Its sums have only 32 bits. */
    convolve(multiply_wide, &e, p, operands, space, task);
    return PG_OK;
}

#endif
