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

/* The taps of one output, and the bytes between them. */
typedef struct {
    int32_t down, across;
    ptrdiff_t line, step;
} tap_grid;

/* `tap` is the offset of each, from `first`. */
#define EACH_TAP(tap, first)                                                                                           \
    for (ptrdiff_t r = 0, tap = (first); r < taps.down; r++, tap += taps.line - taps.across * taps.step)               \
        for (int32_t k = 0; k < taps.across; k++, tap += taps.step)

/* These two take more channels at a time than the general loop, and give how many they have done. */
PG_INLINE ptrdiff_t largest_floats(char *out, const char *in, ptrdiff_t channels, tap_grid taps) {
    ptrdiff_t i = 0;
    for (; i + 4 * PG_LANES <= channels; i += 4 * PG_LANES) {
        vf most[4];
        PG_UNROLL for (int v = 0; v < 4; v++) most[v] = vf_set(-INFINITY);
        EACH_TAP(tap, 4 * i) {
            PG_UNROLL for (int v = 0; v < 4; v++)
                most[v] = vf_max_or_nan(vf_load(in + tap + v * VECTOR_BYTES), most[v]);
        }
        PG_UNROLL for (int v = 0; v < 4; v++) vf_store(out + 4 * i + v * VECTOR_BYTES, most[v]);
    }
    return i;
}

#if PG_LANES > 1
PG_INLINE ptrdiff_t largest_bytes(char *out, const char *in, ptrdiff_t channels, tap_grid taps) {
    ptrdiff_t i = 0;
    for (; i + VECTOR_BYTES <= channels; i += VECTOR_BYTES) {
        vi most = vi_set((int32_t)0x80808080u);
        EACH_TAP(tap, i) most = vi_max_bytes(most, vi_load(in + tap));
        vi_store(out + i, most);
    }
    return i;
}
#endif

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
            const tap_grid taps = {down.count, across.count, line, step};
            const float factor = average ? ((const float *)operands[2])[y * w.out_width + x] : 0;
            ptrdiff_t done = 0;
            if (PG_LANES > 1 && type == PG_F32 && !average) done = largest_floats(out, in, p.channels, taps);
#if PG_LANES > 1
            if (type == PG_I8 && !average) done = largest_bytes(out, in, p.channels, taps);
#endif
            EACH_VECTOR_FROM(done, p.channels, {
                if (type == PG_F32) {
                    vf result = vf_set(average ? 0 : -INFINITY);
                    EACH_TAP(tap, i * size)
                        result = average ? result + vf_read(in + tap, n) : vf_max_or_nan(vf_read(in + tap, n), result);
                    vf_write(out + i * size, average ? result / factor : result, n);
                } else if (average) {
                    vi sum = vi_set(-p.in_zero_point * down.count * across.count);
                    EACH_TAP(tap, i * size) sum += vi_read(in + tap, type, n);
                    const vf steps = vf_clamp(vf_from_int(sum) * factor, vf_set(p.low), vf_set(p.high));
                    vi_write(out + i * size, vi_round(steps) + p.zero_point, type, n);
                } else {
                    vi most = vi_set(type == PG_I8 ? INT8_MIN : INT16_MIN);
                    EACH_TAP(tap, i * size) most = vi_max(most, vi_read(in + tap, type, n));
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
