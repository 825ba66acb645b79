/* Layer norm and RMS norm in integers alone, along contiguous rows, as schema/integer_norm.py defines them.
 * The output may be the input. */
#ifndef PG_INTEGER_NORM_H
#define PG_INTEGER_NORM_H

#include "fixed_point.h"
#include "walk.h"

#define PG_UNIT_BITS 16 /* After the point, in a normalized element. */

/* The floor of the root of a number under 2^62, bit by bit. */
PG_INLINE int64_t integer_root(int64_t x) {
    int64_t root = 0;
    for (int64_t bit = (int64_t)1 << 30; bit; bit >>= 1)
        if ((root + bit) * (root + bit) <= x) root += bit;
    return root;
}

PG_INLINE int64_t shifted_half_up(int64_t x, int bits) { return (x + ((int64_t)1 << (bits - 1))) >> bits; }

PG_KERNEL(normalize_integer) {
    (void)space;
    const pg_integer_norm p = *(const pg_integer_norm *)params;
    const int32_t *gains = operands[2], *offsets = gains + p.length;
    EACH_SHARED(row, p.rows, p.share) {
        const ptrdiff_t first = (ptrdiff_t)row * p.length;
        int64_t sum = 0, squares = 0;
        for (ptrdiff_t i = 0; i < p.length; i++) {
            const int64_t x = element_at(operands[1], p.input.type, first + i) - p.input.zero_point;
            sum += x;
            squares += x * x;
        }
        if (!p.centre) sum = 0;
        int64_t spread = p.length * squares - sum * sum + ((int64_t)p.epsilon[1] << 30 | p.epsilon[0]);
        int raised = 0;
        for (; spread < (int64_t)1 << 60; spread <<= 2) raised++;
        const int64_t inverse = ((int64_t)1 << 61) / integer_root(spread);
        for (ptrdiff_t i = 0; i < p.length; i++) {
            const int64_t x = element_at(operands[1], p.input.type, first + i) - p.input.zero_point;
            const int64_t unit = shifted_half_up((p.length * x - sum) * inverse, 61 - PG_UNIT_BITS - raised);
            const int64_t total = unit * gains[i] + (int64_t)offsets[i] * (1 << PG_UNIT_BITS);
            store_steps(operands[0], &p.out, first + i, saturated(shifted_half_up(total, PG_UNIT_BITS + p.shift)));
        }
    }
    return PG_OK;
}

#endif
