/* How a layer is computed. An algorithm is chosen once, as a value, and its packing follows from that value alone. */
#ifndef PG_ALGORITHMS_H
#define PG_ALGORITHMS_H

#include "numbers.h"
#include "schedule.h"
#include "weights.h"

typedef enum {
    PG_TILES,    /* Register tiles that read the image in place. */
    PG_THIN,     /* For a few float outputs: vectors run along the window. */
    PG_WINOGRAD, /* 3x3 windows, with fewer multiplications and larger weights. */
    PG_FILTER    /* Depthwise, along padded planes. */
} pg_method;

typedef struct {
    const pg_fused_layer *layer;
    pg_method method;
    pg_product product;
    pg_packing packing;
    bool has_floats;            /* Whether its weights are the numbers that they stand for. */
    int in_type, out_type;      /* As the kernel reads and writes. */
    int32_t zero_point;         /* Of the input. */
    int32_t offset;             /* Added to each input as it is staged. */
    bool is_wide;               /* Its sums may pass 32 bits. */
    bool has_split_biases;      /* They are too large for a float filter to add exactly. */
    bool has_half_sums;         /* Half-precision arithmetic. */
    int format;                 /* PG_AS_READ and its kin. */
    int32_t block;              /* Steps that share a scale, for the formats that have scales. */
    const struct pg_sums *sums; /* For integers. */
} pg_algorithm;

/* `phase` is NULL, or the taps down and across of one phase of a transposed convolution. */
pg_algorithm pg_choose_tiles(pg_planner *, const pg_fused_layer *, int32_t images, pg_window, const pg_taps *phase);

/* Tiles, or another method where that is quicker and as exact. */
pg_algorithm pg_choose_product(pg_planner *, const pg_fused_layer *, int32_t images, pg_window, const pg_taps *phase);

/* Floats, or with `may_use_bytes` the dot product of bytes where the kernel set has one. */
pg_algorithm pg_choose_filter(pg_planner *, const pg_fused_layer *, int32_t images, pg_window, bool may_use_bytes);

/* Packs, sets the operands PG_WEIGHTS to PG_EXTRA, and gives the parameters for tasks of `rows` pixels. */
pg_layer pg_apply_algorithm(pg_planner *, const pg_algorithm *, int64_t rows, pg_array *operands);

/* The numbers of each output channel are words of four bytes, as [vector][field][lane]. */
enum { PG_BIAS_FIELD, PG_SCALE_FIELD, PG_WEIGHT_SUM_FIELD, PG_REAL_BIAS_FIELD };
enum { PG_FACTOR_FIELD, PG_OFFSET_FIELD }; /* Of a second such array, which a layer with a rounding has. */
static inline int64_t pg_channel_index(int64_t channel, int field, int lanes) {
    return (channel / lanes * PG_CHANNEL_FIELDS + field) * lanes + channel % lanes;
}

#endif
