/* The inner loop of `tile.h` on Arm, which multiplies by one lane of a register: a row is loaded four steps at a time,
 * and nothing is broadcast.
 *
 * `smmla` multiplies two rows by two columns, two steps deep. Its weights are [step / 2][column][8 bytes], and while
 * the loop runs, the sums of each two rows are held as 2x2 blocks. */
#ifndef PG_TILE_ARM_H
#define PG_TILE_ARM_H

#define BY_BLOCKS(arithmetic) (PG_DOT == 8 && (arithmetic) == PG_BYTES)

/* Makes a copy that lives only through the inner loop, so that it is not what the compiler keeps on the stack. */
#define OWN_REGISTER(x) __asm__ __volatile__("" : "+r"(x))

PG_INLINE vi load_steps(const char *p, const int steps) {
    if (steps == 4) return vi_load(p);
    return steps == 2 ? (vi)vcombine_s8(vld1_s8((const int8_t *)p), vdup_n_s8(0)) : (vi){load_i32(p), 0, 0, 0};
}

/* From rows to blocks, and back. */
PG_INLINE void swap_blocks(vi whole[][PG_PANEL], const int rows, const int vectors) {
    EACH_SUM if (r % 2 == 0) swap_halves(&whole[r][v], &whole[r + 1][v]);
}

/* Vector `i` of the weights of these steps, with every row. */
PG_INLINE void multiply_vector(const vi *a, vi b, vf real[][PG_PANEL], vi whole[][PG_PANEL], const int arithmetic,
                               const int rows, const int vectors, const int i) {
    const int step = i / vectors, v = i % vectors, pair = i % (2 * vectors);
    if (arithmetic == PG_PAIRS) b = split_pairs(b);
    PG_UNROLL for (int r = 0; r < rows; r++) {
        if (arithmetic == PG_FLOAT) real[r][v] = fma_lane(real[r][v], a[r], step, vf_from_bits(b));
        else if (arithmetic == PG_PAIRS) whole[r][v] = dot_pairs_lane(whole[r][v], a[r], step, b);
        else if (!BY_BLOCKS(arithmetic)) whole[r][v] = dot_bytes_lane(whole[r][v], a[r], step, b);
        else if (r % 2 == pair % 2) whole[r][pair / 2] = multiply_blocks(whole[r][pair / 2], a[r / 2 * 2 + step / 2], b);
    }
}

/* Weights are loaded two vectors before their use, since the little cores do not reorder instructions. */
PG_INLINE void multiply_steps(const char **row, const char *right, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                              const int arithmetic, const int rows, const int vectors, const int steps) {
    vi a[PG_NARROW_ROWS], b[4 * PG_PANEL];
    PG_UNROLL for (int r = 0; r < rows; r++) a[r] = load_steps(row[r], steps), row[r] += steps * STEP_BYTES;
    if (BY_BLOCKS(arithmetic)) PG_UNROLL for (int r = 0; r < rows; r += 2) swap_halves(&a[r], &a[r + 1]);
    PG_UNROLL for (int i = 0; i < steps * vectors + 2; i++) {
        if (i < steps * vectors) b[i] = vi_load(right + i * VECTOR_BYTES);
        if (i >= 2) multiply_vector(a, b[i - 2], real, whole, arithmetic, rows, vectors, i - 2);
    }
}

PG_INLINE void multiply_runs(sweep *s, const char *const *in, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                             const int arithmetic, const int rows, const int vectors) {
    const int least = BY_BLOCKS(arithmetic) ? 2 : 1;
    const left_matrix *left = &s->left;
    const char *right = s->right;
    uintptr_t ahead = s->ahead;
    int32_t down = 0, across = 0;
    if (BY_BLOCKS(arithmetic)) swap_blocks(whole, rows, vectors);
    do {
        const char *row[PG_NARROW_ROWS];
        size_t ahead_step = 4 * s->ahead_step;
        int32_t steps = left->steps;
        OWN_REGISTER(ahead_step);
        PG_UNROLL for (int r = 0; r < rows; r++) {
            row[r] = in[r] + down * left->run_pitch.line + across * left->run_pitch.step;
            OWN_REGISTER(row[r]);
        }
        for (; steps >= 4; steps -= 4, right += 4 * vectors * VECTOR_BYTES, ahead += ahead_step) {
            PG_PREFETCH(ahead);
            multiply_steps(row, right, real, whole, arithmetic, rows, vectors, 4);
        }
        for (; steps > 0; steps -= least, right += least * vectors * VECTOR_BYTES)
            multiply_steps(row, right, real, whole, arithmetic, rows, vectors, least);
        if (++across == left->runs_across) across = 0, down++;
    } while (down != left->runs_down);
    if (BY_BLOCKS(arithmetic)) swap_blocks(whole, rows, vectors);
    s->ahead = ahead;
}

#endif
