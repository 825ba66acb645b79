/* Float convolutions with too few outputs to fill a vector, such as the last layer of a mask. Vectors run along the
 * window instead, and are summed across their lanes at the end.
 *
 * Weights are [output][step], with each run padded to whole vectors. The epilogue is the bias and the clamp. */
#ifndef PG_THIN_H
#define PG_THIN_H

#include "conv.h"

/* One output of the pixels whose windows start at `in`. */
PG_INLINE void thin_sums(vf *sums, const left_matrix *left, const char *const *in, const char *weights) {
    PG_UNROLL for (int r = 0; r < MOST_ROWS; r++) sums[r] = vf_set(0);
    EACH_RUN(left) {
        const ptrdiff_t run = run_offset(left, down, across);
        EACH_VECTOR(left->steps, {
            const vf weight = vf_load(weights);
            PG_UNROLL for (int r = 0; r < MOST_ROWS; r++)
                sums[r] = vf_fma(vf_read(in[r] + run + 4 * i, n), weight, sums[r]);
            weights += VECTOR_BYTES;
        });
    }
}

PG_KERNEL(conv_thin) {
    const pg_conv *p = params;
    const pg_layer *layer = &p->layer;
    const pg_share share = pg_share_of(&p->split, layer->window.out_height, task);
    const ptrdiff_t filter_bytes = 4 * (ptrdiff_t)pg_thin_depth(layer, TILING);
    int32_t zero_point;
    const sink out = conv_sink(p, operands, share.image, share.first, &zero_point);
    const left_matrix left = left_of_lines(layer, (const char *)operands[PG_IN] + share.image * pg_image_bytes(layer),
                                           zero_point, share.first, share.count, space);
    const float low = layer->epilogue.low, high = layer->epilogue.high;

    ptrdiff_t x = 0, y = 0;
    for (int32_t count = left.count; count > 0; count -= MOST_ROWS) {
        const char *in[MOST_ROWS];
        char *to[MOST_ROWS];
        PG_UNROLL for (int r = 0; r < MOST_ROWS; r++) { /* Past the last pixel, that one is computed again. */
            in[r] = left.data + y * left.pitch.line + x * left.pitch.step;
            to[r] = out.data + y * out.pitch.line + x * out.pitch.step;
            if (r + 1 < count && ++x == left.width) x = 0, y++;
        }
        for (ptrdiff_t c = 0; c < layer->out_channels; c++) {
            vf sums[MOST_ROWS];
            thin_sums(sums, &left, in, (const char *)operands[PG_WEIGHTS] + c * filter_bytes);
            const float bias = load_f32(channel_field(out.channels, 0, BIAS) + 4 * c);
            PG_UNROLL for (int r = 0; r < MOST_ROWS; r++) {
                const float sum = vf_sum(sums[r]) + bias, result = sum < low ? low : sum > high ? high : sum;
                memcpy(to[r] + 4 * c, &result, sizeof result);
            }
        }
    }
    return PG_OK;
}

#endif
