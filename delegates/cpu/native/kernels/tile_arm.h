/* The inner loop of `tile.h` on Arm, which multiplies by one lane of a register: a row is loaded four steps at a time,
 * and nothing is broadcast.
 *
 * `smmla` multiplies two rows by two columns, two steps deep. Its weights are [step / 2][column][8 bytes], and while
 * the loop runs, the sums of each two rows are held as 2x2 blocks. */
#ifndef PG_TILE_ARM_H
#define PG_TILE_ARM_H

PG_INLINE vi load_steps(const char *p, const int steps) {
    if (steps == 4) return vi_load(p);
    return steps == 2 ? (vi)vcombine_s8(vld1_s8((const int8_t *)p), vdup_n_s8(0)) : vi_set(load_i32(p));
}

/* From rows to blocks, and back. */
PG_INLINE void swap_blocks(vi whole[][PG_PANEL], const int rows, const int vectors) {
    EACH_SUM {
        if (r % 2) continue;
        const vi upper = whole[r][v], lower = whole[r + 1][v];
        whole[r][v] = low_halves(upper, lower), whole[r + 1][v] = high_halves(upper, lower);
    }
}

PG_INLINE void multiply_by_blocks(const vi *a, const char *right, vi whole[][PG_PANEL], const int rows,
                                  const int vectors, const int steps) {
    PG_UNROLL for (int step = 0; step < steps; step += 2) {
        vi pairs[PG_NARROW_ROWS / 2];
        PG_UNROLL for (int r = 0; r < rows; r += 2)
            pairs[r / 2] = step ? high_halves(a[r], a[r + 1]) : low_halves(a[r], a[r + 1]);
        PG_UNROLL for (int i = 0; i < 2 * vectors; i++) {
            const vi b = vi_load(right + (step * vectors + i) * VECTOR_BYTES);
            PG_UNROLL for (int r = 0; r < rows; r += 2)
                whole[r + i % 2][i / 2] = multiply_blocks(whole[r + i % 2][i / 2], pairs[r / 2], b);
        }
    }
}

PG_INLINE void multiply_by_lanes(const vi *a, const char *right, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                                 const int arithmetic, const int rows, const int vectors, const int steps) {
    PG_UNROLL for (int step = 0; step < steps; step++) {
        PG_UNROLL for (int v = 0; v < vectors; v++) {
            const vi loaded = vi_load(right + (step * vectors + v) * VECTOR_BYTES);
            const vi b = arithmetic == PG_PAIRS ? split_pairs(loaded) : loaded;
            PG_UNROLL for (int r = 0; r < rows; r++) {
                if (arithmetic == PG_FLOAT) real[r][v] = fma_lane(real[r][v], a[r], step, vf_from_bits(b));
                else if (arithmetic == PG_PAIRS) whole[r][v] = dot_pairs_lane(whole[r][v], a[r], step, b);
                else whole[r][v] = dot_bytes_lane(whole[r][v], a[r], step, b);
            }
        }
    }
}

PG_INLINE void multiply_steps(const char *const *in, ptrdiff_t k, const char *right, vf real[][PG_PANEL],
                              vi whole[][PG_PANEL], const int arithmetic, const int rows, const int vectors,
                              const int steps) {
    vi a[PG_NARROW_ROWS];
    PG_UNROLL for (int r = 0; r < rows; r++) a[r] = load_steps(in[r] + k, steps);
    if (PG_DOT == 8 && arithmetic == PG_BYTES) multiply_by_blocks(a, right, whole, rows, vectors, steps);
    else multiply_by_lanes(a, right, real, whole, arithmetic, rows, vectors, steps);
}

PG_INLINE void multiply_runs(sweep *s, const char *const *in, vf real[][PG_PANEL], vi whole[][PG_PANEL],
                             const int arithmetic, const int rows, const int vectors) {
    const int blocks = PG_DOT == 8 && arithmetic == PG_BYTES, least = blocks ? 2 : 1;
    const left_matrix *left = &s->left;
    const char *right = s->right;
    uintptr_t ahead = s->ahead;
    const size_t ahead_step = 4 * s->ahead_step;
    int32_t down = 0, across = 0;
    if (blocks) swap_blocks(whole, rows, vectors);
    do {
        ptrdiff_t k = down * left->run_pitch.line + across * left->run_pitch.step;
        const ptrdiff_t end = k + STEP_BYTES * (ptrdiff_t)left->steps, whole_end = end - left->steps % 4 * STEP_BYTES;
        for (; k != whole_end; k += 4 * STEP_BYTES, right += 4 * vectors * VECTOR_BYTES, ahead += ahead_step) {
            PG_PREFETCH(ahead);
            multiply_steps(in, k, right, real, whole, arithmetic, rows, vectors, 4);
        }
        for (; k != end; k += least * STEP_BYTES, right += least * vectors * VECTOR_BYTES)
            multiply_steps(in, k, right, real, whole, arithmetic, rows, vectors, least);
        if (++across == left->runs_across) across = 0, down++;
    } while (down != left->runs_down);
    if (blocks) swap_blocks(whole, rows, vectors);
    s->ahead = ahead;
}

#endif
