/* Packing weights into the layouts that kernels/ describes. What is packed is kept with the constant. */
#ifndef PG_WEIGHTS_H
#define PG_WEIGHTS_H

#include "planner.h"

/* The first number of a key in a constant's cache tells what is kept. This one is rules/blocks.c's. */
enum { PG_BLOCKS_KEY };

/* What becomes of each element. The last two take the quantization in place of the elements, a float each. */
typedef enum {
    PG_AS_STORED,
    PG_AS_SIGNED_BYTES, /* Int4 widened, and uint8 less 128. */
    PG_AS_CENTRED_BYTES,
    PG_AS_CENTRED_SHORTS,
    PG_AS_CENTRED_FLOATS,
    PG_AS_REAL,
    PG_AS_SCALES,
    PG_AS_SCALES_AND_ZERO_POINTS
} pg_form;

/* Along one axis of the window, the taps that are used, in order. With none, the filter is one tap of zeros. */
typedef struct {
    int32_t first, step, count;
} pg_taps;

/* A weight is [output][line][pixel][input]. Packed, it is [group][panel][step][column], where a column is an output and
 * a step is `unit` elements. The last panel has as few vectors as will do. This is also the key in the cache. */
typedef struct {
    int32_t form;
    int32_t height, width; /* Of the window, as the kernel sees it. */
    pg_taps down, across;
    int32_t groups, merged; /* `merged` narrow groups become one, with zeros between them, to fill a vector. */
    int32_t runs_by_pixel;  /* Each pixel's inputs are padded to whole steps, or else only each line's. */
    int32_t unit, lanes, columns;
    int32_t winograd_tile; /* If not 0, a panel is [point][step][column] of the transformed window. */
} pg_packing;

/* The whole window, of one group, in its own order. */
pg_packing pg_plain_packing(const pg_planner *, const pg_value *weight, pg_form);

pg_array pg_pack(pg_planner *, const pg_value *weight, const pg_packing *);

/* Of an integer weight less its zero points. */
typedef struct {
    int64_t sum, absolute_sum;
} pg_filter_sums;

typedef struct {
    int64_t is_narrow; /* Whether all fit in int8. */
    pg_filter_sums outputs[];
} pg_weight_sums;

/* Over the taps of `packing`. */
const pg_weight_sums *pg_sum_weights(pg_planner *, const pg_value *weight, const pg_packing *);

/* Of a float16 weight: every element is smaller than two to this power. It is 17 if one is not finite. */
int32_t pg_half_exponent(pg_planner *, const pg_value *weight);

/* A whole constant in another form. */
const void *pg_converted_constant(pg_planner *, const pg_value *, pg_form);
int64_t pg_stored_integer(const pg_value *constant, int64_t index);

#endif
