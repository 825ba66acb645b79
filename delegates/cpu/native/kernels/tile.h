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
    char *out;
    ptrdiff_t out_origin, out_vector; /* The offset of pixel 0 from `out`, and of each vector from the last. */
    pixel_pitch out_pitch;
} sweep;

typedef void (*sweep_function)(sweep *, int32_t first, int32_t count);

#define SHORT_ROWS (PG_ROWS > 4 ? 4 : 2)
#define TILE_ROWS(vectors) ((vectors) == PG_PANEL ? PG_ROWS : PG_NARROW_ROWS)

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

/* Adds the products of every run of the rows at `in` to the sums. */
PG_INLINE void multiply_runs(sweep *s, const char *const *in, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                             const int arithmetic, const int rows, const int vectors) {
    const left_matrix *left = &s->left;
    const char *right = s->right;
    uintptr_t ahead = s->ahead;
    const size_t ahead_step = s->ahead_step;
    int32_t down = 0, across = 0;
    do {
        ptrdiff_t k = down * left->run_pitch.line + across * left->run_pitch.step;
        const ptrdiff_t end = k + STEP_BYTES * (ptrdiff_t)left->steps;
        do {
            PG_PREFETCH(ahead);
            ahead += ahead_step;
            if (arithmetic == PG_FLOAT) {
                vf b[PG_PANEL];
                PG_UNROLL for (int v = 0; v < vectors; v++) b[v] = vf_load(right + v * VECTOR_BYTES);
                EACH_SUM real[r][v] = vf_fma(vf_set(load_f32(in[r] + k)), b[v], real[r][v]);
            } else {
                vi b[PG_PANEL];
                PG_UNROLL for (int v = 0; v < vectors; v++) b[v] = vi_load(right + v * VECTOR_BYTES);
                EACH_SUM whole[r][v] = dot(arithmetic, whole[r][v], vi_set(load_i32(in[r] + k)), b[v]);
            }
            right += vectors * VECTOR_BYTES;
        } while ((k += STEP_BYTES) != end);
        if (++across == left->runs_across) across = 0, down++;
    } while (down != left->runs_down);
    s->ahead = ahead;
}
#endif

/* Rows `first` to `first + count`. A tile that runs past them computes the last row again. */
PG_INLINE void sweep_tiles(sweep *s, int32_t first, int32_t count, const int arithmetic, const int rows,
                           const int vectors) {
    const left_matrix *left = &s->left;
    const ptrdiff_t in_step = left->pitch.step, in_wrap = left->pitch.line - left->width * in_step;
    const ptrdiff_t out_step = s->out_pitch.step, out_wrap = s->out_pitch.line - left->width * out_step;
    const int32_t width = in_wrap || out_wrap ? left->width : INT32_MAX, y = first < width ? 0 : first / width;
    int32_t x = first - y * width;
    ptrdiff_t in_at = y * left->pitch.line + x * in_step;
    ptrdiff_t out_at = s->out_origin + y * s->out_pitch.line + x * out_step;

    for (; count > 0; count -= rows) {
        const char *in[PG_NARROW_ROWS];
        char *out[PG_NARROW_ROWS];
        if (count >= rows && width - x > rows) {
            PG_UNROLL for (int r = 0; r < rows; r++, in_at += in_step, out_at += out_step)
                in[r] = left->data + in_at, out[r] = s->out + out_at;
            x += rows;
        } else PG_UNROLL for (int r = 0; r < rows; r++) {
            in[r] = left->data + in_at, out[r] = s->out + out_at;
            if (r + 1 >= count) continue;
            in_at += in_step, out_at += out_step;
            if (++x == width) x = 0, in_at += in_wrap, out_at += out_wrap;
        }

        vf real[PG_NARROW_ROWS][PG_PANEL];
        vi whole[PG_NARROW_ROWS][PG_PANEL];
        ptrdiff_t next = s->out_vector;
        if (s->channels) EACH_SUM {
            if (arithmetic == PG_FLOAT) real[r][v] = vf_load(channel_field(s->channels, v, BIAS));
            else whole[r][v] = vi_load(channel_field(s->channels, v, BIAS));
        } else EACH_SUM {
            if (arithmetic == PG_FLOAT) real[r][v] = vf_load(out[r] + v * next);
            else whole[r][v] = vi_load(out[r] + v * next);
        }

        multiply_runs(s, in, real, whole, arithmetic, rows, vectors);
        PG_FORGET(next); /* Or else every address that is stored to waits on the stack while the loop runs. */
        /* Without this, gcc may carry each sum through the loop twice, once for each type that it is cast to. */
        if (arithmetic != PG_FLOAT) EACH_SUM PG_KEEP_IN_REGISTER(whole[r][v]);

        if (s->end.kind == KEEP_SUMS) {
            EACH_SUM {
                if (arithmetic == PG_FLOAT) vf_store(out[r] + v * next, real[r][v]);
                else vi_store(out[r] + v * next, whole[r][v]);
            }
        } else if (arithmetic == PG_FLOAT) {
            end_rows(&s->end, real, NULL, out, next, STORE_FLOATS, STORE_FLOATS, rows, vectors, rows);
        } else {
            EACH_SUM real[r][v] = vf_from_int(whole[r][v]) * vf_load(channel_field(s->channels, v, SCALE));
            if (PG_LANES > 1 && s->end.kind == STORE_FLOATS)
                end_rows(&s->end, real, NULL, out, next, STORE_FLOATS, STORE_FLOATS, rows, vectors, rows);
            else end_rows(&s->end, real, s->channels, out, next, STORE_BYTES, STORE_CENTERED, rows, vectors, rows);
        }
    }
}

/* Defines `name[vectors - 1][is short]`, the sweeps of one arithmetic. */
#define SWEEP_PAIR(name, arithmetic, vectors)                                                                          \
    static void name##_##vectors(sweep *s, int32_t first, int32_t count) {                                             \
        sweep_tiles(s, first, count, arithmetic, TILE_ROWS(vectors), vectors);                                         \
    }                                                                                                                  \
    static void name##_##vectors##_short(sweep *s, int32_t first, int32_t count) {                                     \
        sweep_tiles(s, first, count, arithmetic, SHORT_ROWS, vectors);                                                 \
    }
#if PG_PANEL == 2
#define DEFINE_SWEEPS(name, arithmetic)                                                                                \
    SWEEP_PAIR(name, arithmetic, 1) SWEEP_PAIR(name, arithmetic, 2)                                                    \
    static const sweep_function name[PG_PANEL][2] = {{name##_1, name##_1_short}, {name##_2, name##_2_short}};
#else
#define DEFINE_SWEEPS(name, arithmetic)                                                                                \
    SWEEP_PAIR(name, arithmetic, 1) SWEEP_PAIR(name, arithmetic, 2)                                                    \
    SWEEP_PAIR(name, arithmetic, 3) SWEEP_PAIR(name, arithmetic, 4)                                                    \
    static const sweep_function name[PG_PANEL][2] = {                                                                  \
        {name##_1, name##_1_short}, {name##_2, name##_2_short}, {name##_3, name##_3_short}, {name##_4, name##_4_short}};
#endif

/* Sweeps with tall tiles, and then with one or two short ones where those waste less on the last rows. */
static inline void sweep_rows(const sweep_function sweeps[][2], sweep *s, int vectors, int32_t first, int32_t count) {
    const int32_t tall = TILE_ROWS(vectors), left_over = vectors == PG_PANEL ? count % PG_ROWS : count % PG_NARROW_ROWS;
    int32_t rest = left_over <= SHORT_ROWS ? left_over : 0;
    if (rest && count > tall && rest + tall <= 2 * SHORT_ROWS) rest += tall;
    if (count > rest) sweeps[vectors - 1][0](s, first, count - rest);
    if (rest) sweeps[vectors - 1][1](s, first + count - rest, rest);
}

#endif
