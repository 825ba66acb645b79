/* The tile of `half.h`: eight rows by a panel, with sums of halves in registers and float32 totals on the stack.
 *
 * A step is one half. The steps of a filter are summed PG_HALF_STEPS at a time, wherever its runs begin and end. */
#ifndef PG_HALF_TILE_H
#define PG_HALF_TILE_H

#include "tile.h"

#define HALF_ROWS 8
#define SHORT_HALF_ROWS 2
#define STEPS_AT_ONCE 8

/* One pass of tiles down a panel. */
typedef struct {
    left_matrix left;
    const char *right;
    int vectors;     /* Of floats, in a row of results. */
    uintptr_t ahead; /* The next panel, of which `ahead_step` bytes are fetched with each STEPS_AT_ONCE steps. */
    size_t ahead_step;
    vf biases[PG_PANEL];
    float scale, low, high;
    char *out;
    ptrdiff_t out_origin, out_vector; /* The offset of pixel 0 from `out`, and of each vector from the last. */
    pixel_pitch out_pitch;
} half_sweep;

/* ---- Rows ---- */

/* Goes through the pixels of an image, a tile at a time. */
typedef struct {
    const char *pixel;
    ptrdiff_t step, wrap;
    int32_t width, left_in_line;
} pixel_cursor;

/* Pixel 0 would lie `origin` bytes from `data`. */
PG_INLINE pixel_cursor cursor_at(const char *data, ptrdiff_t origin, pixel_pitch pitch, int32_t width, int32_t pixel) {
    const ptrdiff_t wrap = pitch.line - width * pitch.step;
    if (!wrap) width = INT32_MAX;
    const int32_t y = pixel / width, x = pixel % width;
    return (pixel_cursor){data + (origin + y * pitch.line + x * pitch.step), pitch.step, wrap, width, width - x};
}

/* Where fewer than `rows` are left, the last is taken again. */
PG_INLINE void take_pixels(pixel_cursor *c, const char **pixels, int32_t left, const int rows) {
    if (left > rows && c->left_in_line > rows) {
        PG_UNROLL for (int r = 0; r < rows; r++) {
            pixels[r] = c->pixel;
            c->pixel = advanced(c->pixel, c->step);
        }
        c->left_in_line -= rows;
        return;
    }
    PG_UNROLL for (int r = 0; r < rows; r++) {
        pixels[r] = c->pixel;
        if (r + 1 >= left) continue;
        const int wraps = --c->left_in_line == 0;
        c->pixel = advanced(c->pixel, wraps ? c->step + c->wrap : c->step);
        if (wraps) c->left_in_line = c->width;
    }
}

/* ---- Sums ---- */

#ifdef PG_HALF_LANES
#define EACH_HALF_VECTOR PG_UNROLL for (int h = 0; h < (vectors + 1) / 2; h++)

typedef vh half_row[(PG_PANEL + 1) / 2];

/* Weights are loaded a step before their use, since the little cores do not reorder instructions. */
PG_INLINE void add_half_steps(half_row *sums, const char **row, const char **right, const int rows, const int vectors,
                              const int steps) {
    vh a[HALF_ROWS];
    half_row b[STEPS_AT_ONCE];
    PG_UNROLL for (int r = 0; r < rows; r++) {
        a[r] = vh_load(row[r], steps);
        row[r] = advanced(row[r], 2 * steps);
    }
    PG_UNROLL for (int step = 0; step <= steps; step++) {
        if (step < steps) EACH_HALF_VECTOR
            b[step][h] = vh_load(*right + 2 * PG_LANES * (step * vectors + 2 * h), 2 * h + 1 < vectors ? 8 : 4);
        if (step > 0) EACH_HALF_VECTOR PG_UNROLL for (int r = 0; r < rows; r++)
            sums[r][h] = vh_fma_lane(sums[r][h], a[r], step - 1, b[step - 1][h]);
    }
    *right = advanced(*right, 2 * PG_LANES * steps * vectors);
}
#endif

/* A tile's sums, in one of the two forms. An emulated tile is one vector wide. */
typedef struct {
#ifdef PG_HALF_LANES
    half_row native[HALF_ROWS];
#endif
    vf emulated[HALF_ROWS];
} half_sums;

PG_INLINE void clear_sums(half_sums *sums, const int emulated, const int rows, const int vectors) {
    (void)vectors;
    PG_UNROLL for (int r = 0; r < rows; r++) {
        if (emulated) sums->emulated[r] = vf_set(0);
#ifdef PG_HALF_LANES
        else EACH_HALF_VECTOR sums->native[r][h] = vh_zero();
#endif
    }
}

PG_INLINE vf widened_sum(const half_sums *sums, int r, int v, const int emulated) {
#ifdef PG_HALF_LANES
    if (!emulated) return vh_widen(sums->native[r][v / 2], v % 2);
#endif
    (void)v, (void)emulated;
    return sums->emulated[r];
}

/* The product of two halves is exact in float32. Its sum is rounded twice, which rarely differs from once. */
PG_INLINE vf emulated_fma(const char *a, vf b, vf sum) {
    char rounded[VECTOR_BYTES];
    uint16_t half;
    memcpy(&half, a, sizeof half);
    vf_store_f16(rounded, vf_fma(vf_set(half_to_float(half)), b, sum));
    return vf_load_f16(rounded);
}

PG_INLINE void add_steps(half_sweep *s, half_sums *sums, const char **row, const char **right, uintptr_t *ahead,
                         int32_t steps, const int emulated, const int rows, const int vectors) {
#ifdef PG_HALF_LANES
    if (!emulated) {
        const size_t ahead_step = s->ahead_step;
        while ((steps -= STEPS_AT_ONCE) >= 0) {
            PG_FORGET(steps);
            PG_PREFETCH(*ahead);
            *ahead += ahead_step;
            add_half_steps(sums->native, row, right, rows, vectors, STEPS_AT_ONCE);
        }
        for (steps += STEPS_AT_ONCE; steps; steps--) add_half_steps(sums->native, row, right, rows, vectors, 1);
        return;
    }
#endif
    (void)ahead, (void)emulated, (void)vectors;
    for (; steps; steps--, *right += 2 * PG_LANES * s->vectors) {
        const vf b = vf_load_f16(*right);
        PG_UNROLL for (int r = 0; r < rows; r++) {
            sums->emulated[r] = emulated_fma(row[r], b, sums->emulated[r]);
            row[r] += 2;
        }
    }
}

/* ---- Tiles ---- */

/* Where a tile stands in its filter. */
typedef struct {
    int32_t lines, runs, steps; /* Left of the filter, of this line, and of this run; the present one included. */
} filter_position;

/* Adds the next PG_HALF_STEPS steps, or as many as are left. Says whether more follow. */
PG_INLINE int add_chunk(half_sweep *s, half_sums *sums, const char **row, const char **right, uintptr_t *ahead,
                        filter_position *at, const int emulated, const int rows, const int vectors) {
    const left_matrix *left = &s->left;
    for (int32_t room = PG_HALF_STEPS; room;) {
        const int32_t steps = at->steps < room ? at->steps : room;
        add_steps(s, sums, row, right, ahead, steps, emulated, rows, vectors);
        room -= steps;
        if (at->steps -= steps) break;
        if (!--at->runs && !--at->lines) return 0;

        PG_FORGET(left);
        ptrdiff_t skipped = left->run_pitch.step - 2 * (ptrdiff_t)left->steps;
        if (!at->runs) {
            at->runs = left->runs_across;
            skipped += left->run_pitch.line - at->runs * left->run_pitch.step;
        }
        PG_UNROLL for (int r = 0; r < rows; r++) row[r] = advanced(row[r], skipped);
        at->steps = left->steps;
        PG_FORGET(at->steps);
    }
    return 1;
}

/* Stores `before + sums * scale` at the rows' places, vectors `next` bytes apart. `bounds` is NULL, or two. */
PG_INLINE void store_totals(const half_sums *sums, const char *before, ptrdiff_t before_step, float scale,
                            const vf *bounds, const char *const *places, ptrdiff_t next, const int emulated,
                            const int rows, const int vectors) {
    PG_UNROLL for (int r = 0; r < rows; r++, before = advanced(before, before_step)) {
        vf x[PG_PANEL];
        PG_UNROLL for (int v = 0; v < vectors; v++) x[v] = vf_load(before + v * VECTOR_BYTES);
        PG_UNROLL for (int v = 0; v < vectors; v++) {
            x[v] = vf_fma(widened_sum(sums, r, v, emulated), vf_set(scale), x[v]);
            if (bounds) x[v] = vf_clamp(x[v], bounds[0], bounds[1]);
        }
        char *const to = (char *)advanced(places[r], 0);
        PG_UNROLL for (int v = 0; v < vectors; v++) vf_store(to + v * next, x[v]);
    }
}

PG_INLINE void sweep_half_tiles(half_sweep *s, int32_t first, int32_t count, const int emulated, const int rows,
                                const int vectors) {
    pixel_cursor in = cursor_at(s->left.data, 0, s->left.pitch, s->left.width, first);
    pixel_cursor out = cursor_at(s->out, s->out_origin, s->out_pitch, s->left.width, first);
    const int is_clamped = s->low > -INFINITY || s->high < INFINITY;
    uintptr_t ahead = s->ahead;
    for (; count > 0; count -= rows) {
        const char *row[HALF_ROWS], *right = s->right;
        take_pixels(&in, row, count, rows);
        filter_position at = {s->left.runs_down, s->left.runs_across, s->left.steps};
        half_sums sums;
        vf totals[HALF_ROWS][PG_PANEL];
        const char *before = (const char *)s->biases, *places[HALF_ROWS];
        ptrdiff_t before_step = 0;
        for (;; before = (const char *)totals, before_step = sizeof totals[0]) {
            clear_sums(&sums, emulated, rows, vectors);
            if (!add_chunk(s, &sums, row, &right, &ahead, &at, emulated, rows, vectors)) break;
            PG_UNROLL for (int r = 0; r < rows; r++) places[r] = (const char *)totals[r];
            store_totals(&sums, before, before_step, s->scale, NULL, places, VECTOR_BYTES, emulated, rows, vectors);
        }

        PG_FORGET(s); /* Or else all that the ending needs waits in registers while the loop runs. */
        take_pixels(&out, places, count, rows);
        const vf bounds[2] = {vf_set(s->low), vf_set(s->high)};
        const ptrdiff_t next = s->out_vector;
        if (is_clamped)
            store_totals(&sums, before, before_step, s->scale, bounds, places, next, emulated, rows, vectors);
        else store_totals(&sums, before, before_step, s->scale, NULL, places, next, emulated, rows, vectors);
    }
    s->ahead = ahead;
}

PG_SHARED void emulate_half_tiles(const half_sweep *s, int32_t first, int32_t count) {
    for (int v = 0; v < s->vectors; v++) {
        half_sweep column = *s;
        column.right += v * 2 * PG_LANES;
        column.biases[0] = s->biases[v];
        column.out_origin += v * s->out_vector;
        sweep_half_tiles(&column, first, count, 1, HALF_ROWS, 1);
    }
}

#ifdef PG_HALF_LANES
#define HALF_SWEEP_PAIR(vectors)                                                                                       \
    static void half_sweeps_##vectors(half_sweep *s, int32_t first, int32_t count) {                                   \
        sweep_half_tiles(s, first, count, 0, HALF_ROWS, vectors);                                                      \
    }                                                                                                                  \
    static void half_sweeps_##vectors##_short(half_sweep *s, int32_t first, int32_t count) {                           \
        sweep_half_tiles(s, first, count, 0, SHORT_HALF_ROWS, vectors);                                                \
    }
_Static_assert(PG_PANEL == 4, "there must be a sweep for each width of a panel");
HALF_SWEEP_PAIR(1) HALF_SWEEP_PAIR(2) HALF_SWEEP_PAIR(3) HALF_SWEEP_PAIR(4)

static void (*const half_sweeps[PG_PANEL][2])(half_sweep *, int32_t first, int32_t count) = {
    {half_sweeps_1, half_sweeps_1_short},
    {half_sweeps_2, half_sweeps_2_short},
    {half_sweeps_3, half_sweeps_3_short},
    {half_sweeps_4, half_sweeps_4_short},
};
#endif

/* Rows `first` to `first + count`, with short tiles at the end where a tall one would be half empty. */
static inline void sweep_halves(half_sweep *s, int emulated, int32_t first, int32_t count) {
#ifdef PG_HALF_LANES
    if (!emulated) {
        const int32_t rest = count % HALF_ROWS <= HALF_ROWS / 2 ? count % HALF_ROWS : 0;
        if (count > rest) half_sweeps[s->vectors - 1][0](s, first, count - rest);
        if (rest) half_sweeps[s->vectors - 1][1](s, first + count - rest, rest);
        return;
    }
#endif
    (void)emulated;
    emulate_half_tiles(s, first, count);
}

#endif
