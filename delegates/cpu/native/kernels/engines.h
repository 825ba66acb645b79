/* The engines of the matrix product, with the weight formats that each expands. */
#ifndef PG_ENGINES_H
#define PG_ENGINES_H

#include "lending.h"
#include "multiply.h"

#ifdef BORROWS
extern const sweep_function float_sweeps[PG_PANEL][2];
#else
DEFINE_SWEEPS(LENT, float_sweeps, PG_FLOAT)
#endif

/* Float16 is [step][column]. Int8 is the same, and int4 is [step / 2][column] with the even step in the low half of
 * a byte; both have floats for each block of steps, as [block][scale, and zero point if any][column]. */
static void expand_to_floats(const pg_layer *layer, char *to, const char *panel, const char *scales, int vectors,
                             int32_t first, int32_t steps) {
    const ptrdiff_t columns = vectors * PG_LANES;
    if (layer->weights == PG_HALVES) {
        const char *from = panel + 2 * first * columns;
        for (ptrdiff_t i = 0; i < steps * columns; i += PG_LANES) vf_store(to + 4 * i, vf_load_f16(from + 2 * i));
        return;
    }
    for (int32_t start = first, end; start < first + steps; start = end) {
        const int32_t block = start / layer->block;
        end = (int32_t)pg_min(first + steps, (block + 1) * (int64_t)layer->block);
        for (ptrdiff_t c = 0; c < columns; c += PG_LANES) {
            const char *numbers = scales + 4 * (block * (1 + layer->has_zero_points) * columns + c);
            const vf scale = vf_load(numbers);
            const vf zero = layer->has_zero_points ? vf_load(numbers + 4 * columns) : vf_set(0);
            char *row = to + 4 * ((start - first) * columns + c);
            if (layer->weights == PG_SCALED_BYTES) {
                for (ptrdiff_t k = start; k < end; k++, row += 4 * columns)
                    vf_store(row, (vf_from_int(vi_load_i8(panel + k * columns + c)) - zero) * scale);
                continue;
            }
            for (ptrdiff_t k = start; k < end; k += 2, row += 8 * columns) {
                const vi both = vi_load_i8(panel + k / 2 * columns + c);
                vf_store(row, (vf_from_int(low_nibbles(both)) - zero) * scale);
                vf_store(row + 4 * columns, (vf_from_int(both >> 4) - zero) * scale);
            }
        }
    }
}

PG_INLINE engine float_engine(void) {
    return (engine){float_sweeps, finish_floats, expand_to_floats, float_row_for, NULL};
}

/* VNNI has an instruction of its own for pairs. */
#if defined(BORROWS) && defined(PG_VNNI)
#undef pair_sweeps
DEFINE_SWEEPS(static, pair_sweeps, PG_PAIRS)
#elif defined(BORROWS)
extern const sweep_function pair_sweeps[PG_PANEL][2];
#else
DEFINE_SWEEPS(LENT, pair_sweeps, PG_PAIRS)
#endif
#if PG_DOT
DEFINE_SWEEPS(static, byte_sweeps, PG_BYTES)
#endif

/* Int8 is [step][column][2]. */
static void expand_to_pairs(const pg_layer *layer, char *to, const char *panel, const char *extra, int vectors,
                            int32_t first, int32_t steps) {
    (void)layer, (void)extra;
    const ptrdiff_t columns = vectors * PG_LANES;
    const char *from = panel + 2 * first * columns;
    for (ptrdiff_t i = 0; i < steps * columns; i += PG_LANES) vi_store(to + 4 * i, vi_load_i8_pairs(from + 2 * i));
}

PG_INLINE engine integer_engine(const pg_layer *layer, finish_function finish) {
#if PG_DOT
    if (layer->arithmetic == PG_BYTES) return (engine){byte_sweeps, finish, NULL, integer_row_for, NULL};
#endif
    (void)layer;
    return (engine){pair_sweeps, finish, expand_to_pairs, integer_row_for, NULL};
}

#endif
