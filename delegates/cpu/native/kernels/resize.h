/* Resizing by tables of source pixels and weights. For each output line, source lines are blended into working space,
 * and then its pixels. Integer weights have 11 bits for each axis, and the result is rounded once. */
#ifndef PG_RESIZE_H
#define PG_RESIZE_H

#include "common.h"

PG_INLINE int resize_strip(const pg_resize *p, void *const *operands, char *space, int32_t task, const int type,
                           const int taps) {
    const pg_share share = pg_share_of(&p->split, p->out_height, task);
    const ptrdiff_t size = pg_type_size(type), channels = p->channels, line = p->width * channels;
    const char *image = (const char *)operands[1] + share.image * line * p->height * size;
    char *out =
        (char *)operands[0] + ((ptrdiff_t)share.image * p->out_height + share.first) * p->out_width * channels * size;
    const int32_t *rows = operands[2], *columns = operands[4];
    const char *row_weights = operands[3], *column_weights = operands[5];
    for (ptrdiff_t i = 0; i < (ptrdiff_t)p->out_width * taps; i++)
        if (columns[i] < 0 || columns[i] >= p->width) return PG_BAD_INDEX;

    for (ptrdiff_t y = share.first * taps; y < (share.first + share.count) * taps; y += taps) {
        for (int k = 0; k < taps; k++)
            if (rows[y + k] < 0 || rows[y + k] >= p->height) return PG_BAD_INDEX;
        EACH_VECTOR(line, {
            vf real = vf_set(0);
            vi whole = vi_set(0);
            for (int k = 0; k < taps; k++) {
                const char *in = image + (rows[y + k] * line + i) * size;
                if (type == PG_F32) real = vf_fma(vf_read(in, n), vf_set(load_f32(row_weights + 4 * (y + k))), real);
                else whole += vi_read(in, type, n) * load_i32(row_weights + 4 * (y + k));
            }
            type == PG_F32 ? vf_store(space + 4 * i, real) : vi_store(space + 4 * i, whole);
        });
        for (ptrdiff_t x = 0; x < (ptrdiff_t)p->out_width * taps; x += taps, out += channels * size) {
            EACH_VECTOR(channels, {
                vf real = vf_set(0);
                vu whole = (vu)vi_set(1 << 21);
                for (int k = 0; k < taps; k++) {
                    const char *in = space + 4 * (columns[x + k] * channels + i);
                    if (type == PG_F32)
                        real = vf_fma(vf_read(in, n), vf_set(load_f32(column_weights + 4 * (x + k))), real);
                    else whole += (vu)vi_load(in) * (uint32_t)load_i32(column_weights + 4 * (x + k));
                }
                type == PG_F32 ? vf_write(out + 4 * i, real, n) : vi_write(out + i, (vi)whole >> 22, type, n);
            });
        }
    }
    return PG_OK;
}

PG_KERNEL(resize_float) {
    const pg_resize *p = params;
    return p->taps == 2 ? resize_strip(p, operands, space, task, PG_F32, 2)
                        : resize_strip(p, operands, space, task, PG_F32, p->taps);
}

PG_KERNEL(resize_quantized) { return resize_strip(params, operands, space, task, PG_I8, 2); }

#endif
