/* How a layer is cut into tasks and chunks, and which algorithm it gets: from its shape and the cache alone.
 * None of these choices changes an integer result, and only that of Winograd's algorithm changes a float one. */
#ifndef PG_SCHEDULE_H
#define PG_SCHEDULE_H

#include "plan.h"

/* A multiple of the height of every tile. */
#define PG_TILE_ROWS 24

/* The shape of a convolution as a kernel runs it. */
typedef struct {
    pg_window window;
    int32_t images, groups;
    int32_t inputs, outputs; /* The channels of one group. */
    int arithmetic;
} pg_product;

/* Each of `rows` independent pixels as a line, so that strips can have any size. */
static inline pg_window pg_rows_window(int32_t rows) { return (pg_window){rows, 1, rows, 1, 1, 1, 1, 1, 1, 1, 0, 0}; }

static inline int64_t pg_window_taps(const pg_window *w) { return (int64_t)w->kernel_y * w->kernel_x; }

/* Input lines that neighbouring strips both read. */
static inline int64_t pg_halo(const pg_window *w) { return pg_max(pg_span_y(w, 1) - w->stride_y, 0); }

bool pg_is_pointwise(const pg_window *);
bool pg_covers_image(const pg_window *);

/* No fewer than its steps. */
int64_t pg_product_depth(const pg_product *);
double pg_product_cycles(const pg_product *, const pg_target *);

/* Sets the steps of a chunk of weights, which are even, and the rows that are finished at a time. */
void pg_choose_chunks(pg_layer *, int64_t depth, int64_t rows, const pg_target *);

pg_split pg_split_product(const pg_product *, const pg_target *);

bool pg_suits_winograd(const pg_product *);

/* Winograd's cycles on one image over the direct product's; infinite if it does not suit the shape. */
double pg_winograd_cost(const pg_product *, int tile, const pg_target *);
pg_split pg_split_winograd(const pg_product *, int tile, const pg_target *);

/* Whether vectors along the window beat one vector of outputs. */
bool pg_is_thin(const pg_product *, const pg_target *);

/* `expand` and `project` may be NULL. */
double pg_block_cycles(const pg_product *expand, const pg_product *middle, const pg_product *project,
                       const pg_target *);

/* False if `project` is better run by itself, because strips for every thread would be too short. */
bool pg_split_block(const pg_product *expand, const pg_product *middle, const pg_product *project, const pg_target *,
                    pg_split *);

#endif
