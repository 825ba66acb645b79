/* The inner loop of `tile.h` on Arm, which multiplies by one lane of a register: a row is loaded four steps at a time,
 * and nothing is broadcast.
 *
 * `smmla` multiplies two rows by two columns, two steps deep. Its weights are [step / 2][column][8 bytes], and while
 * the loop runs, the sums of each two rows are held as 2x2 blocks. */
#ifndef PG_TILE_ARM_H
#define PG_TILE_ARM_H

#define BY_BLOCKS(arithmetic) (PG_DOT == 8 && (arithmetic) == PG_BYTES)

PG_INLINE vi load_steps(const char *p, const int steps) {
    vi loaded;
    if (steps == 4) loaded = vi_load(p);
    else if (steps == 2) __asm__("ldr %d0, %1" : "=w"(loaded) : "m"(*(const char(*)[8])p));
    else __asm__("ldr %s0, %1" : "=w"(loaded) : "m"(*(const char(*)[4])p));
    return loaded;
}

PG_INLINE const char *advanced(const char *pointer, ptrdiff_t bytes) {
    pointer += bytes;
    PG_FORGET(pointer);
    return pointer;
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

/* Weights are loaded in pairs, a pair before their use, since the little cores do not reorder instructions. */
PG_INLINE void multiply_steps(const char **row, const char **right, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                              const int arithmetic, const int rows, const int vectors, const int steps) {
    vi a[PG_NARROW_ROWS], b[4 * PG_PANEL];
    PG_UNROLL for (int r = 0; r < rows; r++) {
        a[r] = load_steps(row[r], steps);
        row[r] = advanced(row[r], steps * STEP_BYTES);
    }
    if (BY_BLOCKS(arithmetic)) PG_UNROLL for (int r = 0; r < rows; r += 2) swap_halves(&a[r], &a[r + 1]);
    PG_UNROLL for (int pair = 0; pair < steps * vectors + 2; pair += 2) {
        PG_UNROLL for (int i = pair; i < pair + 2; i++)
            if (i < steps * vectors) b[i] = vi_load(*right + i * VECTOR_BYTES);
        PG_UNROLL for (int i = pair - 2; i < pair; i++)
            if (i >= 0 && i < steps * vectors) multiply_vector(a, b[i], real, whole, arithmetic, rows, vectors, i);
    }
    *right = advanced(*right, steps * vectors * VECTOR_BYTES);
}

/* The compiler is kept from knowing the pointers and counts, as its plans for them cost more than a thin layer's loop. */
PG_INLINE void multiply_runs(sweep *s, const char *const *in, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                             const int arithmetic, const int rows, const int vectors) {
    const left_matrix *left = &s->left;
    const char *right = s->right, *row[PG_NARROW_ROWS];
    uintptr_t ahead = s->ahead;
    const size_t ahead_step = 4 * s->ahead_step;
    int32_t lines_left = left->runs_down, runs_left = left->runs_across;
    PG_UNROLL for (int r = 0; r < rows; r++) row[r] = in[r];
    if (BY_BLOCKS(arithmetic)) swap_blocks(whole, rows, vectors);
    for (;;) {
        int32_t steps = left->steps;
        PG_FORGET(steps);
        while ((steps -= 4) >= 0) {
            PG_FORGET(steps);
            PG_PREFETCH(ahead);
            ahead += ahead_step;
            multiply_steps(row, &right, real, whole, arithmetic, rows, vectors, 4);
        }
        if (steps & 2) multiply_steps(row, &right, real, whole, arithmetic, rows, vectors, 2);
        if (!BY_BLOCKS(arithmetic) && steps & 1) multiply_steps(row, &right, real, whole, arithmetic, rows, vectors, 1);
        if (!--runs_left && !--lines_left) break;

        PG_FORGET(left);
        ptrdiff_t skipped = left->run_pitch.step - STEP_BYTES * (ptrdiff_t)left->steps;
        if (!runs_left) {
            runs_left = left->runs_across;
            skipped += left->run_pitch.line - runs_left * left->run_pitch.step;
        }
        PG_UNROLL for (int r = 0; r < rows; r++) row[r] += skipped;
    }
    if (BY_BLOCKS(arithmetic)) swap_blocks(whole, rows, vectors);
    s->ahead = ahead;
}

#endif
