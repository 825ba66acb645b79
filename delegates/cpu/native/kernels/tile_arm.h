/* The inner loop of `tile.h` on Arm, which multiplies by one lane of a register: a row is loaded four steps at a time,
 * and nothing is broadcast.
 *
 * `smmla` multiplies two rows by two columns, two steps deep. Its weights are [step / 2][column][8 bytes], and while
 * the loop runs, the sums of each two rows are held as 2x2 blocks. */
#ifndef PG_TILE_ARM_H
#define PG_TILE_ARM_H

#define BY_BLOCKS(arithmetic) (PG_DOT == 8 && (arithmetic) == PG_BYTES)

/* Loads the next steps of a row, and moves its pointer past them. */
PG_INLINE vi load_steps(const char **row, const int steps) {
    const char *p = *row;
    vi loaded;
#define LOAD(size, bytes)                                                                                              \
    IN_ORDER("ldr %" #size "0, [%1], #" #bytes : "=w"(loaded), "+r"(p) : "Q"(*(const char(*)[bytes])p))
    if (steps == 4) LOAD(q, 16);
    else if (steps == 2) LOAD(d, 8);
    else LOAD(s, 4);
#undef LOAD
    *row = p;
    return loaded;
}

/* From rows to blocks, and back. */
PG_INLINE void swap_blocks(vi integer_sums[][PG_PANEL], const int arithmetic, const int rows, const int vectors) {
    if (BY_BLOCKS(arithmetic)) EACH_SUM if (r % 2 == 0) swap_halves(&integer_sums[r][v], &integer_sums[r + 1][v]);
}

/* A bias for each sum of a tile. A load starts four sums, and leaves the vector pipes free: a copy would do neither. */
PG_INLINE const char *copy_biases(vi *copies, const char *channels, const int arithmetic, const int rows,
                                  const int vectors) {
    vi pair[2][PG_PANEL];
    PG_UNROLL for (int v = 0; v < vectors; v++) pair[0][v] = pair[1][v] = vi_load(channel_field(channels, v, BIAS));
    swap_blocks(pair, arithmetic, 2, vectors);
    EACH_SUM copies[r * vectors + v] = pair[r % 2][v];
    return (const char *)copies;
}

PG_INLINE void load_biases(vi integer_sums[][PG_PANEL], const char *copies, const int rows, const int vectors) {
    vi loaded[PG_NARROW_ROWS * PG_PANEL];
    PG_FORGET(copies);
    load_vectors(loaded, copies, rows * vectors, 0);
    EACH_SUM integer_sums[r][v] = loaded[r * vectors + v];
}

/* Vector `i` of the weights of these steps, with every row. */
PG_INLINE void multiply_vector(const vi *a, vi b, vf float_sums[][PG_PANEL], vi integer_sums[][PG_PANEL],
                               const int arithmetic, const int rows, const int vectors, const int i) {
    const int step = i / vectors, v = i % vectors, pair = i % (2 * vectors);
    if (arithmetic == PG_PAIRS) b = split_pairs(b);
    PG_UNROLL for (int r = 0; r < rows; r++) {
        if (arithmetic == PG_FLOAT) float_sums[r][v] = fma_lane(float_sums[r][v], a[r], step, vf_from_bits(b));
        else if (arithmetic == PG_PAIRS) integer_sums[r][v] = dot_pairs_lane(integer_sums[r][v], a[r], step, b);
        else if (!BY_BLOCKS(arithmetic)) integer_sums[r][v] = dot_bytes_lane(integer_sums[r][v], a[r], step, b);
        else if (r % 2 == pair % 2)
            integer_sums[r][pair / 2] = multiply_blocks(integer_sums[r][pair / 2], a[r / 2 * 2 + step / 2], b);
    }
}

/* Weights are loaded a batch before their use, since the little cores do not reorder instructions. */
PG_INLINE void multiply_steps(const char **row, const char **right, vf float_sums[][PG_PANEL],
                              vi integer_sums[][PG_PANEL], const int arithmetic, const int rows, const int vectors,
                              const int steps) {
    const int count = steps * vectors;
    const int batch = rows * (vectors + 1) <= 20 ? 4 : 2; /* Two batches must fit beside the sums and the rows. */
    vi a[PG_NARROW_ROWS], b[4 * PG_PANEL];
    PG_UNROLL for (int r = 0; r < rows; r++) a[r] = load_steps(row + r, steps);
    if (BY_BLOCKS(arithmetic)) PG_UNROLL for (int r = 0; r < rows; r += 2) swap_halves(&a[r], &a[r + 1]);
    PG_UNROLL for (int first = 0; first < count + batch; first += batch) {
        if (first < count)
            *right = load_vectors(b + first, *right, (int)pg_min(batch, count - first), 4 + first / 4 % 2);
        PG_UNROLL for (int i = first - batch; i < first; i++)
            if (i >= 0 && i < count) multiply_vector(a, b[i], float_sums, integer_sums, arithmetic, rows, vectors, i);
    }
}

/* Pointers and counts are hidden from the compiler, whose plans for them cost more than a thin layer's loop. */
PG_INLINE void multiply_runs(tile_walk *w, const char **row, vf float_sums[][PG_PANEL], vi integer_sums[][PG_PANEL],
                             const int arithmetic, const int rows, const int vectors) {
    const char *right = w->right;
    for (int32_t runs = w->runs;;) {
        int32_t steps = w->steps;
        size_t ahead_step = w->ahead_step;
        PG_FORGET(steps);
        PG_FORGET(ahead_step);
        while ((steps -= 4) >= 0) {
            PG_FORGET(steps);
            PG_PREFETCH(w->ahead);
            w->ahead += ahead_step;
            PG_FORGET(w->ahead);
            multiply_steps(row, &right, float_sums, integer_sums, arithmetic, rows, vectors, 4);
        }
        if (steps & 2) multiply_steps(row, &right, float_sums, integer_sums, arithmetic, rows, vectors, 2);
        if (!BY_BLOCKS(arithmetic) && steps & 1)
            multiply_steps(row, &right, float_sums, integer_sums, arithmetic, rows, vectors, 1);
        if (!--runs) break;
        advance_rows(row, gap_before(w, runs), rows);
    }
    advance_rows(row, rows * w->pixel - w->span, rows);
    swap_blocks(integer_sums, arithmetic, rows, vectors);
}

#endif
