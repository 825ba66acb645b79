/* The inner loop of every matrix product: a tile of sums that stays in registers.
 *
 * The left matrix has a row for each output pixel. A row is a grid of runs in memory, which is how a convolution reads
 * its window in place. The right matrix is a panel of up to PG_PANEL vectors of columns, stored as [step][column].
 * One step takes four bytes of a row and a column: a float, two int16, or four int8.
 *
 * Tiles are PG_ROWS x PG_PANEL vectors, PG_NARROW_ROWS high in a narrower panel, and SHORT_ROWS for what is left. */
#ifndef PG_TILE_H
#define PG_TILE_H

#include "register_epilogue.h"

#define STEP_BYTES 4

/* Where pixel `i` of an image lies: i / width * line + i % width * step, in bytes. */
typedef struct {
    ptrdiff_t line, step;
} pixel_pitch;

typedef struct {
    const char *data;
    pixel_pitch pitch;
    int32_t width, count;
    int32_t runs_down, runs_across, steps; /* The grid of runs, and the length of each. */
    pixel_pitch run_pitch;
} left_matrix;

/* One pass of tiles down a panel. */
typedef struct {
    left_matrix left;
    const char *right;
    uintptr_t ahead; /* Weights for the next pass, fetched `ahead_step` bytes a step. It may point anywhere. */
    size_t ahead_step;
    const char *channels; /* The sums start from its biases; from what `out` holds if it is NULL. */
    register_epilogue end; /* Never STORE_SHORTS. */
    const pg_range *ranges; /* With STORE_FLOATS, each row's, if rows are quantized dynamically. */
    char *out;
    ptrdiff_t out_origin, out_vector; /* The offset of pixel 0 from `out`, and of each vector from the last. */
    pixel_pitch out_pitch;
} sweep;

typedef void (*sweep_function)(sweep *, int32_t first, int32_t count);

#ifdef PG_BY_LANE
#define STEPS_OF_A_TURN 4
#else
#define STEPS_OF_A_TURN 1
#endif
#define SHORT_ROWS (PG_ROWS > 4 ? 4 : 2)
#define TILE_ROWS(vectors) ((vectors) == PG_PANEL ? PG_ROWS : PG_NARROW_ROWS)

/* What every tile of a sweep needs, as a local value that can stay in registers. Distances are in bytes. */
typedef struct {
    const char *right;
    uintptr_t ahead;
    size_t ahead_step;
    int32_t steps, runs, runs_across;
    ptrdiff_t gap_across, gap_down; /* From the end of a run to the start of the next. */
    ptrdiff_t span, pixel;          /* From a row's start to the end of its last run, and to the next row's start. */
} tile_walk;

PG_INLINE tile_walk walk_of(const sweep *s) {
    const left_matrix *left = &s->left;
    const ptrdiff_t run = STEP_BYTES * (ptrdiff_t)left->steps;
    const ptrdiff_t line = (left->runs_across - 1) * left->run_pitch.step + run;
    return (tile_walk){
        .right = s->right,
        .ahead = s->ahead,
        .ahead_step = STEPS_OF_A_TURN * s->ahead_step,
        .steps = left->steps,
        .runs = left->runs_down * left->runs_across,
        .runs_across = left->runs_across,
        .gap_across = left->run_pitch.step - run,
        .gap_down = left->run_pitch.line - line,
        .span = (left->runs_down - 1) * left->run_pitch.line + line,
        .pixel = left->pitch.step,
    };
}

/* Before the first of the last `runs` runs. */
PG_INLINE ptrdiff_t gap_before(const tile_walk *w, int32_t runs) {
    return w->runs_across > 1 && runs % w->runs_across ? w->gap_across : w->gap_down;
}

PG_INLINE void advance_rows(const char **row, ptrdiff_t bytes, const int rows) {
    PG_UNROLL for (int r = 0; r < rows; r++) row[r] = advanced(row[r], bytes);
}

#ifdef PG_BY_LANE
#include "tile_arm.h"
#else
PG_INLINE vi dot(const int arithmetic, vi sum, vi a, vi b) {
#if PG_DOT
    if (arithmetic == PG_BYTES) return vi_dot_bytes(sum, a, b);
#endif
    (void)arithmetic;
    return vi_dot_pairs(sum, a, b);
}

/* Only Arm holds sums in another order while it multiplies. */
#define swap_blocks(...) (void)0

PG_INLINE void load_biases(vi integer_sums[][PG_PANEL], const char *channels, const int rows, const int vectors) {
    EACH_SUM integer_sums[r][v] = vi_load(channel_field(channels, v, BIAS));
}

/* Adds the products of every run of the rows at `in` to the sums, and moves each on by a tile's height. */
PG_INLINE void multiply_runs(tile_walk *w, const char **in, vf float_sums[][PG_PANEL], vi integer_sums[][PG_PANEL],
                             const int arithmetic, const int rows, const int vectors) {
    const char *right = w->right;
    ptrdiff_t k = 0;
    for (int32_t runs = w->runs;; k += gap_before(w, runs)) {
        const ptrdiff_t end = k + STEP_BYTES * (ptrdiff_t)w->steps;
        do {
            PG_PREFETCH(w->ahead);
            w->ahead += w->ahead_step;
            if (arithmetic == PG_FLOAT) {
                vf b[PG_PANEL];
                PG_UNROLL for (int v = 0; v < vectors; v++) b[v] = vf_load(right + v * VECTOR_BYTES);
                EACH_SUM float_sums[r][v] = vf_fma(vf_set(load_f32(in[r] + k)), b[v], float_sums[r][v]);
            } else {
                vi b[PG_PANEL];
                PG_UNROLL for (int v = 0; v < vectors; v++) b[v] = vi_load(right + v * VECTOR_BYTES);
                EACH_SUM integer_sums[r][v] = dot(arithmetic, integer_sums[r][v], vi_set(load_i32(in[r] + k)), b[v]);
            }
            right += vectors * VECTOR_BYTES;
        } while ((k += STEP_BYTES) != end);
        if (!--runs) break;
    }
    advance_rows(in, rows * w->pixel, rows);
}
#endif

/* From the biases, or without them from what `out` holds. */
PG_INLINE void start_sums(const char *biases, char *const *out, ptrdiff_t next, vf float_sums[][PG_PANEL],
                          vi integer_sums[][PG_PANEL], const int arithmetic, const int rows, const int vectors) {
    if (biases) {
        load_biases(integer_sums, biases, rows, vectors);
    } else {
        EACH_SUM integer_sums[r][v] = vi_load(out[r] + v * next);
        swap_blocks(integer_sums, arithmetic, rows, vectors);
    }
    if (arithmetic == PG_FLOAT) EACH_SUM float_sums[r][v] = vf_from_bits(integer_sums[r][v]);
}

/* The real numbers that the sums of `count` dynamically quantized rows stand for, from row `first` on. */
PG_INLINE void dequantize_rows(const sweep *s, int32_t first, int32_t count, vf float_sums[][PG_PANEL],
                               vi integer_sums[][PG_PANEL], const int rows, const int vectors) {
    const char *channels = s->channels;
    EACH_SUM {
        const pg_range *range = s->ranges + (first + (r < count ? r : count - 1));
        RELOAD_IF_CROWDED(channels);
        float_sums[r][v] = dequantized(integer_sums[r][v], *range, channel_field(channels, v, BIAS));
    }
}

/* Rows `first` to `first + count`. A tile that runs past them computes the last row again. */
PG_INLINE void sweep_tiles(sweep *s, int32_t first, int32_t count, const int arithmetic, const int rows,
                           const int vectors) {
    const left_matrix *left = &s->left;
    const ptrdiff_t in_step = left->pitch.step, in_wrap = left->pitch.line - left->width * in_step;
    const ptrdiff_t out_step = s->out_pitch.step, out_wrap = s->out_pitch.line - left->width * out_step;
    const int32_t width = in_wrap || out_wrap ? left->width : INT32_MAX; /* Unbroken lines count as one. */
    const int32_t y = first < width ? 0 : first / width;
    const int32_t end = first + count;
    int32_t x = first - y * width;
    ptrdiff_t in_at = y * left->pitch.line + x * in_step;
    ptrdiff_t out_at = s->out_origin + y * s->out_pitch.line + x * out_step;
    tile_walk walk = walk_of(s);

    const char *biases = s->channels;
#ifdef PG_BY_LANE
    vi copies[PG_NARROW_ROWS * PG_PANEL];
    if (biases) biases = copy_biases(copies, biases, arithmetic, rows, vectors);
#endif

    /* Each turn takes the whole tiles that are left in a line, or else one tile whose rows are found one by one. */
    while (count > 0) {
        const char *in[PG_NARROW_ROWS];
        char *out[PG_NARROW_ROWS];
        const int32_t in_line = (int32_t)((uint32_t)pg_min(count, width - x) / rows * rows);
        const int32_t stop = count - (in_line ? in_line : 1);
        const int adjacent = in_line && out_step == PG_LANES;
        if (in_line) {
            PG_UNROLL for (int r = 0; r < rows; r++) {
                in[r] = left->data + (in_at + r * in_step);
                out[r] = s->out + (out_at + r * out_step);
            }
            in_at += in_line * in_step;
            out_at += in_line * out_step;
            x += in_line;
            if (x == width) {
                x = 0;
                in_at += in_wrap;
                out_at += out_wrap;
            }
        } else {
            PG_UNROLL for (int r = 0; r < rows; r++) {
                in[r] = left->data + in_at;
                out[r] = s->out + out_at;
                if (r + 1 >= count) continue;
                in_at += in_step;
                out_at += out_step;
                if (++x == width) {
                    x = 0;
                    in_at += in_wrap;
                    out_at += out_wrap;
                }
            }
        }

        do {
            vf float_sums[PG_NARROW_ROWS][PG_PANEL];
            vi integer_sums[PG_NARROW_ROWS][PG_PANEL];
            start_sums(biases, out, s->out_vector, float_sums, integer_sums, arithmetic, rows, vectors);
            multiply_runs(&walk, in, float_sums, integer_sums, arithmetic, rows, vectors);
            /* Without this, gcc may carry each sum through the loop twice, once for each type that it is cast to. */
            if (arithmetic != PG_FLOAT) EACH_SUM PG_KEEP_IN_REGISTER(integer_sums[r][v]);

            ptrdiff_t next = s->out_vector;
            PG_FORGET(next); /* Or else every address that is stored to waits on the stack while the loop runs. */
            if (arithmetic == PG_FLOAT) {
                end_floats(&s->end, float_sums, out, next, rows, vectors);
            } else if (s->end.kind == KEEP_SUMS) {
                EACH_SUM vi_store(out[r] + v * next, integer_sums[r][v]);
            } else if (PG_LANES > 1 && s->end.kind == STORE_FLOATS) {
                if (s->ranges) dequantize_rows(s, end - count, count, float_sums, integer_sums, rows, vectors);
                else EACH_SUM float_sums[r][v] = scaled(integer_sums[r][v], channel_field(s->channels, v, BIAS));
                end_floats(&s->end, float_sums, out, next, rows, vectors);
            } else {
                EACH_SUM float_sums[r][v] = scaled(integer_sums[r][v], channel_field(s->channels, v, BIAS));
                end_steps(&s->end, float_sums, s->channels, out, next, adjacent, rows, vectors);
            }
            PG_UNROLL for (int r = 0; r < rows; r++) out[r] = (char *)advanced(out[r], rows * out_step);
        } while ((count -= rows) > stop);
    }
    s->ahead = walk.ahead;
}

/* Defines `name[vectors - 1][is short]`, the sweeps of one arithmetic. */
#define SWEEP_PAIR(name, arithmetic, vectors)                                                                          \
    static void name(sweep *s, int32_t first, int32_t count) {                                                         \
        sweep_tiles(s, first, count, arithmetic, TILE_ROWS(vectors), vectors);                                         \
    }                                                                                                                  \
    static void name##_short(sweep *s, int32_t first, int32_t count) {                                                 \
        sweep_tiles(s, first, count, arithmetic, SHORT_ROWS, vectors);                                                 \
    }
#if PG_PANEL == 2
#define DEFINE_SWEEPS(linkage, name, arithmetic)                                                                       \
    SWEEP_PAIR(name##_1, arithmetic, 1) SWEEP_PAIR(name##_2, arithmetic, 2)                                            \
    linkage const sweep_function name[PG_PANEL][2] = {{name##_1, name##_1_short}, {name##_2, name##_2_short}};
#else
#define DEFINE_SWEEPS(linkage, name, arithmetic)                                                                       \
    SWEEP_PAIR(name##_1, arithmetic, 1) SWEEP_PAIR(name##_2, arithmetic, 2)                                            \
    SWEEP_PAIR(name##_3, arithmetic, 3) SWEEP_PAIR(name##_4, arithmetic, 4)                                            \
    linkage const sweep_function name[PG_PANEL][2] = {                                                                 \
        {name##_1, name##_1_short}, {name##_2, name##_2_short}, {name##_3, name##_3_short}, {name##_4, name##_4_short}};
#endif

/* Sweeps with tall tiles, and then with one or two short ones where those waste less on the last rows. */
static inline void sweep_rows(const sweep_function sweeps[][2], sweep *s, int vectors, int32_t first, int32_t count) {
    const int32_t tall = TILE_ROWS(vectors);
    const int32_t left_over = vectors == PG_PANEL ? count % PG_ROWS : count % PG_NARROW_ROWS;
    int32_t rest = left_over <= SHORT_ROWS ? left_over : 0;
    if (rest && count > tall && rest + tall <= 2 * SHORT_ROWS) rest += tall;
    if (count > rest) sweeps[vectors - 1][0](s, first, count - rest);
    if (rest) sweeps[vectors - 1][1](s, first + count - rest, rest);
}

#endif
