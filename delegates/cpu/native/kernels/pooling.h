/* Max and average pooling over [line][pixel][channel], a vector of channels at a time. Padding is skipped. */
#ifndef PG_POOLING_H
#define PG_POOLING_H

#include "common.h"

/* The taps of a window that lie in the image: where the first is, and how many there are. */
typedef struct {
    ptrdiff_t first;
    int32_t count;
} tap_range;

PG_INLINE tap_range taps_inside(int64_t start, int32_t taps, int32_t dilation, int32_t size) {
    for (; taps > 0 && start < 0; taps--) start += dilation;
    while (taps > 0 && start + (int64_t)(taps - 1) * dilation >= size) taps--;
    return (tap_range){taps ? (ptrdiff_t)start : 0, taps};
}

#define EACH_TAP(tap)                                                                                                  \
    for (ptrdiff_t r = 0, tap = i * size; r < down.count; r++, tap += line - across.count * step)                      \
        for (int32_t k = 0; k < across.count; k++, tap += step)

PG_INLINE void pool_strip(const pg_pooling *params, void *const *operands, int32_t task, const int type,
                          const int average) {
    const pg_pooling p = *params;
    const pg_window w = p.window;
    const pg_share share = pg_share_of(&p.split, w.out_height, task);
    const ptrdiff_t size = pg_type_size(type), pixel = p.channels * size;
    const ptrdiff_t step = w.dilation_x * pixel, line = (ptrdiff_t)w.dilation_y * w.width * pixel;
    const char *image = (const char *)operands[1] + (ptrdiff_t)share.image * w.height * w.width * pixel;
    char *out = (char *)operands[0] + ((ptrdiff_t)share.image * w.out_height + share.first) * w.out_width * pixel;
    for (int64_t y = share.first; y < share.first + share.count; y++) {
        const tap_range down = taps_inside(y * w.stride_y - w.pad_top, w.kernel_y, w.dilation_y, w.height);
        for (int64_t x = 0; x < w.out_width; x++, out += pixel) {
            const tap_range across = taps_inside(x * w.stride_x - w.pad_left, w.kernel_x, w.dilation_x, w.width);
            const char *in = image + (down.first * w.width + across.first) * pixel;
            const float factor = average ? ((const float *)operands[2])[y * w.out_width + x] : 0;
            EACH_VECTOR(p.channels, {
                if (type == PG_F32) {
                    vf result = vf_set(average ? 0 : -INFINITY);
                    EACH_TAP(tap)
                        result = average ? result + vf_read(in + tap, n) : vf_max_or_nan(vf_read(in + tap, n), result);
                    vf_write(out + i * size, average ? result / factor : result, n);
                } else if (average) {
                    vi sum = vi_set(-p.in_zero_point * down.count * across.count);
                    EACH_TAP(tap) sum += vi_read(in + tap, type, n);
                    const vf steps = vf_clamp(vf_from_int(sum) * factor, vf_set(p.low), vf_set(p.high));
                    vi_write(out + i * size, vi_round(steps) + p.zero_point, type, n);
                } else {
                    vi most = vi_set(type == PG_I8 ? INT8_MIN : INT16_MIN);
                    EACH_TAP(tap) most = vi_max(most, vi_read(in + tap, type, n));
                    vi_write(out + i * size, most, type, n);
                }
            });
        }
    }
}

PG_KERNEL(pool_float) {
    (void)space;
    const pg_pooling *p = params;
    if (p->average) pool_strip(p, operands, task, PG_F32, 1);
    else pool_strip(p, operands, task, PG_F32, 0);
    return PG_OK;
}

PG_KERNEL(pool_quantized) {
    (void)space;
    const pg_pooling *p = params;
    if (PG_LANES > 1 && p->type == PG_I8 && !p->average) pool_strip(p, operands, task, PG_I8, 0);
    else pool_strip(p, operands, task, p->type == PG_I8 ? PG_I8 : PG_I16, p->average);
    return PG_OK;
}

#endif
