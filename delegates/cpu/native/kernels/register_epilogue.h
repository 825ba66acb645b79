/* The epilogues that are done on sums while they are still in registers. Others go through `epilogue.h`. */
#ifndef PG_REGISTER_EPILOGUE_H
#define PG_REGISTER_EPILOGUE_H

#include "channels.h"

#define MOST_ROWS 8
#define EACH_SUM PG_UNROLL for (int r = 0; r < rows; r++) PG_UNROLL for (int v = 0; v < vectors; v++)

/* STORE_CENTERED gives quantized values as floats, less their zero point. */
typedef enum { KEEP_SUMS, STORE_FLOATS, STORE_BYTES, STORE_SHORTS, STORE_CENTERED } store_kind;

/* What is done before the store, in this order. With ROUNDS, the numbers are real until then. A set with PG_NARROWS
 * saturates as it narrows, so it needs no clamp to int8's own bounds. Only such a set has the stages on bytes. */
enum { ADDS = 1, CLAMPS_LOW = 2, CLAMPS_HIGH = 4, SWISHES = 8, ROUNDS = 16, CLAMPS_STEPS = 32 };
enum { CLAMPS_BYTES = 64, LOOKS_UP = 128, ON_BYTES = CLAMPS_BYTES | LOOKS_UP };

typedef struct {
    store_kind kind;
    int stages;
    float low, high;
    int32_t zero_point, low_byte, high_byte;
    int32_t flipped; /* Bits of every four bytes: the top ones, if the next layer reads them unsigned. */
    uintptr_t to_residual; /* From a float result's address. */
    const pg_epilogue *how;
    const int8_t *table;
} register_epilogue;

/* AVX2's tile leaves four registers free. If one stage took more, a sum would live on the stack in all of them. */
#define RELOAD_IF_CROWDED(pointer) if (PG_LANES == 8 && rows * vectors > 8) PG_FORGET(pointer)

/* The stages from the clamp to the rounding. Numbers that are not `real` are in steps of the output. */
PG_INLINE void activate_sums(const register_epilogue *e, int stages, vf x[][PG_PANEL], const char *channels,
                             const int real, const int rows, const int vectors) {
    if (stages & CLAMPS_LOW) EACH_SUM x[r][v] = vf_max(vf_set(e->low), x[r][v]);
    if (stages & CLAMPS_HIGH) EACH_SUM x[r][v] = vf_min(vf_set(e->high), x[r][v]);
    if (PG_LANES > 1 && stages & SWISHES) {
        const pg_swish *s = &e->how->swish;
        const int on_steps = !real && !(stages & ROUNDS);
        if (on_steps) EACH_SUM x[r][v] = vf_round(x[r][v]);
        EACH_SUM {
            RELOAD_IF_CROWDED(s);
            x[r][v] *= vf_clamp(x[r][v] + s->shift, vf_set(0), vf_set(s->top)) * s->scale;
        }
        if (on_steps) EACH_SUM x[r][v] = vf_clamp(x[r][v], vf_set(s->low), vf_set(s->high));
    }
    if (PG_LANES > 1 && !real && stages & ROUNDS) {
        const pg_rounding *how = &e->how->rounding;
        const char *numbers = channels + how->scaling_at;
        EACH_SUM {
            RELOAD_IF_CROWDED(numbers);
            x[r][v] = x[r][v] * vf_load(channel_field(numbers, v, FACTOR)) + vf_load(channel_field(numbers, v, OFFSET));
        }
        EACH_SUM x[r][v] *= how->multiplier;
        if (!PG_NARROWS || stages & CLAMPS_STEPS)
            EACH_SUM x[r][v] = vf_clamp(x[r][v], vf_set(how->low), vf_set(how->high));
    }
}

#if PG_NARROWS
/* Each of the first `count` vectors of `bytes` gets the next four of `x` as int8. */
PG_INLINE void narrow_sums(const register_epilogue *e, int stages, vi *bytes, const vf *x, const int count) {
    PG_UNROLL for (int i = 0; i < count; i++, x += 4)
        bytes[i] = vi_narrow(vi_round(x[0]), vi_round(x[1]), vi_round(x[2]), vi_round(x[3]), e->zero_point);
    if (stages & CLAMPS_BYTES)
        PG_UNROLL for (int i = 0; i < count; i++) bytes[i] = vi_clamp_bytes(bytes[i], e->low_byte, e->high_byte);
    if (stages & LOOKS_UP) vi_lookup_bytes(e->table, bytes, count);
    if (PG_MAY_BE_UNSIGNED) PG_UNROLL for (int i = 0; i < count; i++) bytes[i] ^= e->flipped;
}

/* Narrows a tile's vectors row by row, or else column by column. */
PG_INLINE void narrow_tile(const register_epilogue *e, int stages, vi *bytes, vf x[][PG_PANEL], const int by_rows,
                           const int rows, const int vectors) {
    vf ordered[MOST_ROWS * PG_PANEL];
    const int fours = (rows * vectors + 3) / 4;
    PG_UNROLL for (int i = rows * vectors; i < 4 * fours; i++) ordered[i] = x[rows - 1][vectors - 1];
    EACH_SUM ordered[by_rows ? r * vectors + v : v * rows + r] = x[r][v];
    narrow_sums(e, stages, bytes, ordered, fours);
}

/* Those that lie together in memory are narrowed together, and take one store. */
PG_INLINE void store_bytes(const register_epilogue *e, int stages, vf x[][PG_PANEL], char *const *out, ptrdiff_t next,
                           int adjacent, const int rows, const int vectors) {
    vi bytes[MOST_ROWS];
    if (vectors == PG_PANEL && next == PG_LANES) {
        narrow_tile(e, stages, bytes, x, 1, rows, vectors);
        PG_UNROLL for (int r = 0; r < rows; r++)
            vi_store_words(out[r], bytes[r * vectors / 4], r * vectors % 4, vectors);
        return;
    }
    narrow_tile(e, stages, bytes, x, 0, rows, vectors);
    const int together = rows % 4 ? 2 : 4;
#define STORE(count) vi_store_words(out[r] + v * next, bytes[(v * rows + r) / 4], (v * rows + r) % 4, count)
    if (adjacent) {
        EACH_SUM if (r % together == 0) STORE(together);
    } else {
        EACH_SUM STORE(1);
    }
#undef STORE
}
#else
PG_INLINE void store_bytes(const register_epilogue *e, int stages, vf x[][PG_PANEL], char *const *out, ptrdiff_t next,
                           int adjacent, const int rows, const int vectors) {
    (void)stages, (void)adjacent;
    const vu offset = (vu)vi_set(e->zero_point);
    EACH_SUM vi_store_i8(out[r] + v * next, (vi)((vu)vi_round(x[r][v]) + offset));
}
#endif

/* Ends a tile as STORE_FLOATS. Vectors lie `next` bytes apart. The residual may be `out`, and a row may be repeated, so
 * all of it is read before anything is stored. */
PG_INLINE void end_floats(const register_epilogue *e, vf x[][PG_PANEL], char *const *out, ptrdiff_t next,
                          const int rows, const int vectors) {
    const int stages = e->stages;
    if (PG_LANES > 1 && stages & ADDS)
        EACH_SUM x[r][v] += vf_load((char *)((uintptr_t)out[r] + e->to_residual) + v * next);
    activate_sums(e, stages, x, NULL, 1, rows, vectors);
    PG_UNROLL for (int v = 0; v < vectors; v++) {
        ptrdiff_t offset = v * next;
        if (v) PG_FORGET(offset);
        PG_UNROLL for (int r = 0; r < rows; r++) vf_store(out[r] + offset, x[r][v]);
    }
}

/* Ends it as STORE_BYTES or STORE_CENTERED. `adjacent` says that each row's int8 follow those of the row before. */
PG_INLINE void end_steps(const register_epilogue *e, vf x[][PG_PANEL], const char *channels, char *const *out,
                         ptrdiff_t next, int adjacent, const int rows, const int vectors) {
    const int stages = e->stages;
    if (stages & ~ON_BYTES) activate_sums(e, stages, x, channels, 0, rows, vectors);
    if (e->kind == STORE_BYTES) store_bytes(e, stages, x, out, next, adjacent, rows, vectors);
    else EACH_SUM vf_store(out[r] + v * next, vf_round(x[r][v]));
}

#endif
