/* A matrix of four-byte words, transposed in blocks of four by four. */
#ifndef PG_TRANSPOSE_H
#define PG_TRANSPOSE_H

#include "common.h"

/* Columns that are finished together: a cache line of each row of the result. */
#define TRANSPOSED_COLUMNS 16

PG_INLINE void transpose_block(char *out, ptrdiff_t out_row, const char *in, ptrdiff_t in_column) {
#ifdef __GNUC__
    typedef uint32_t four __attribute__((vector_size(16)));
    four x[4];
    PG_UNROLL for (int i = 0; i < 4; i++) memcpy(&x[i], in + i * in_column, 16);
    PG_UNROLL for (int pass = 0; pass < 2; pass++) {
        const four a = x[0], b = x[1], c = x[2], d = x[3];
        x[0] = (four){a[0], c[0], a[1], c[1]};
        x[1] = (four){a[2], c[2], a[3], c[3]};
        x[2] = (four){b[0], d[0], b[1], d[1]};
        x[3] = (four){b[2], d[2], b[3], d[3]};
    }
    PG_UNROLL for (int i = 0; i < 4; i++) memcpy(out + i * out_row, &x[i], 16);
#else
    for (int i = 0; i < 16; i++) memcpy(out + i / 4 * out_row + i % 4 * 4, in + i % 4 * in_column + i / 4 * 4, 4);
#endif
}

/* The result has `rows` by `columns` words, both at least 4. Its rows lie `out_row` bytes apart, and the input holds
 * its columns, `in_column` bytes apart. The last block of each side overlaps the one before. */
PG_SHARED void transpose_words(char *out, ptrdiff_t out_row, const char *in, ptrdiff_t in_column, ptrdiff_t rows,
                               ptrdiff_t columns) {
    for (ptrdiff_t first = 0; first < columns; first += TRANSPOSED_COLUMNS) {
        const ptrdiff_t end = (ptrdiff_t)pg_min(columns, first + TRANSPOSED_COLUMNS);
        for (ptrdiff_t row = 0; row < rows; row += 4) {
            const ptrdiff_t r = (ptrdiff_t)pg_min(row, rows - 4);
            for (ptrdiff_t column = first; column < end; column += 4) {
                const ptrdiff_t c = (ptrdiff_t)pg_min(column, columns - 4);
                transpose_block(out + r * out_row + 4 * c, out_row, in + c * in_column + 4 * r, in_column);
            }
        }
    }
}

#endif
