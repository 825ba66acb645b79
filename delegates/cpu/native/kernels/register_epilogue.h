/* The epilogues that are done on sums while they are still in registers. Others go through `epilogue.h`. */
#ifndef PG_REGISTER_EPILOGUE_H
#define PG_REGISTER_EPILOGUE_H

#include "common.h"

#define MOST_ROWS 8
#define EACH_SUM PG_UNROLL for (int r = 0; r < rows; r++) PG_UNROLL for (int v = 0; v < vectors; v++)

/* STORE_CENTERED gives quantized values as floats, less their zero point. */
typedef enum { KEEP_SUMS, STORE_FLOATS, STORE_BYTES, STORE_SHORTS, STORE_CENTERED } store_kind;

typedef struct {
    store_kind kind;
    float low, high;
    int32_t zero_point;
    const pg_swish *swish;
    const pg_rounding *rounding; /* If it is set, the numbers are real until the end. */
    int saturates;               /* Its bounds are those of int8, which narrowing keeps without a clamp. */
} register_epilogue;

#if PG_NARROWS
PG_INLINE void store_lane(char *to, vi x, const int lane) { memcpy(to, &(int32_t){x[lane]}, 4); }

/* Narrows four vectors at a time: those of a row if they lie together, or else those of four rows. */
PG_INLINE void store_bytes(vf x[][PG_PANEL], int32_t zero_point, char *const *out, ptrdiff_t next, const int rows,
                           const int vectors, int kept) {
    vi q[MOST_ROWS][PG_PANEL];
    EACH_SUM q[r][v] = vi_round(x[r][v]);
    if (vectors == 4 && next == PG_LANES) {
        PG_UNROLL for (int r = 0; r < rows; r++)
            if (r < kept) vi_store(out[r], vi_narrow(q[r][0], q[r][1], q[r][2], q[r][3], zero_point));
        return;
    }
    PG_UNROLL for (int first = 0; first < rows; first += 4) {
        const int count = (int)pg_min(4, rows - first);
        vi bytes[PG_PANEL];
#define ROW(i) q[first + pg_min(i, count - 1)][v]
        PG_UNROLL for (int v = 0; v < vectors; v++) bytes[v] = vi_narrow(ROW(0), ROW(1), ROW(2), ROW(3), zero_point);
#undef ROW
        char *const *to = out + first;
        if (vectors > 1 && count == 4 && kept == rows && to[1] - to[0] == 4 && to[2] - to[0] == 8 && to[3] - to[0] == 12) {
            PG_UNROLL for (int v = 0; v < vectors; v++) vi_store(to[0] + v * next, bytes[v]);
        } else if (kept >= first + count) {
            PG_UNROLL for (int i = 0; i < count; i++)
                PG_UNROLL for (int v = 0; v < vectors; v++) store_lane(to[i] + v * next, bytes[v], i);
        } else {
            PG_UNROLL for (int i = 0; i < count - 1; i++)
                PG_UNROLL for (int v = 0; v < vectors; v++) if (first + i < kept) store_lane(to[i] + v * next, bytes[v], i);
        }
    }
}
#else
PG_INLINE void store_bytes(vf x[][PG_PANEL], int32_t zero_point, char *const *out, ptrdiff_t next, const int rows,
                           const int vectors, int kept) {
    const vu offset = (vu)vi_set(zero_point);
    EACH_SUM if (r < kept) vi_store_i8(out[r] + v * next, (vi)((vu)vi_round(x[r][v]) + offset));
}
#endif

/* Clamps, activates and stores the first `kept` rows; quantized ones are in steps of the output. Vectors lie `next`
 * bytes apart. A caller has STORE_FLOATS only if `least` is that, and of the kinds after STORE_BYTES only `most`. */
PG_INLINE void end_rows(const register_epilogue *e, vf x[][PG_PANEL], const char *channels, char *const *out,
                        ptrdiff_t next, const store_kind least, const store_kind most, const int rows,
                        const int vectors, int kept) {
    const int real = most == STORE_FLOATS || (least == STORE_FLOATS && e->kind == STORE_FLOATS);
    if (PG_NARROWS && !real && e->saturates) {
        store_bytes(x, e->zero_point, out, next, rows, vectors, kept);
        return;
    }
    if (!real || e->low > -INFINITY) EACH_SUM x[r][v] = vf_max(vf_set(e->low), x[r][v]);
    if (!real || e->high < INFINITY) EACH_SUM x[r][v] = vf_min(vf_set(e->high), x[r][v]);
    if (PG_LANES > 1 && e->swish) {
        const pg_swish s = *e->swish;
        if (!real && !e->rounding) EACH_SUM x[r][v] = vf_round(x[r][v]);
        EACH_SUM x[r][v] *= vf_clamp(x[r][v] + s.shift, vf_set(0), vf_set(s.top)) * s.scale;
        if (!real && !e->rounding) EACH_SUM x[r][v] = vf_clamp(x[r][v], vf_set(s.low), vf_set(s.high));
    }
    if (PG_LANES > 1 && !real && e->rounding) {
        const pg_rounding how = *e->rounding;
        PG_UNROLL for (int v = 0; v < vectors; v++) {
            const vf factor = vf_load(channel_field(channels + how.scaling_at, v, FACTOR));
            const vf offset = vf_load(channel_field(channels + how.scaling_at, v, OFFSET));
            PG_UNROLL for (int r = 0; r < rows; r++) x[r][v] = in_steps(&how, x[r][v] * factor + offset);
        }
    }
    const vu zero_point = (vu)vi_set(e->zero_point);
    if (real) {
        EACH_SUM if (r < kept) vf_store(out[r] + v * next, x[r][v]);
    } else if (e->kind == STORE_BYTES) {
        store_bytes(x, e->zero_point, out, next, rows, vectors, kept);
    } else if (most == STORE_SHORTS) {
        EACH_SUM if (r < kept) vi_store_i16(out[r] + v * next, (vi)((vu)vi_round(x[r][v]) + zero_point));
    } else {
        EACH_SUM if (r < kept) vf_store(out[r] + v * next, vf_round(x[r][v]));
    }
}

#endif
