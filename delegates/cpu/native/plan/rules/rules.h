/* Each file of this folder holds the rules of one family of ops: what its nodes must be like, and the calls they
 * become. A family's list ends with a rule that has no op. */
#ifndef PG_RULES_H
#define PG_RULES_H

#include "../algorithms.h"

extern const pg_rule pg_control_rules[], pg_convolution_rules[], pg_elementwise_rules[], pg_indexing_rules[],
    pg_movement_rules[], pg_product_rules[], pg_reduction_rules[], pg_decoding_rules[], pg_signal_rules[],
    pg_spatial_rules[];

typedef void (*pg_lowering)(pg_planner *, const pg_node *);

/* ---- graphs.c ---- */

bool pg_has_empty_tensors(const pg_planner *, const pg_node *);

static inline bool pg_is_control_flow(const pg_node *node) { return pg_is(node, "if") || pg_is(node, "while"); }

/* ---- empty.c ---- */

/* For a node with an empty tensor. False if its op gives nothing special then. */
bool pg_lower_on_nothing(pg_planner *, const pg_node *);

/* ---- fixed.c ---- */

/* What the target and the model's rounding have in place of the node's own rule, or NULL. Such a node is never fused.
 */
pg_lowering pg_target_rule(pg_planner *, const pg_node *);

/* ---- direct.c ---- */

/* Whether its input, centred weights and output are int8, and its sums fit in 32 bits. */
bool pg_is_int8_layer(pg_planner *, const pg_node *);
void pg_lower_direct_layer(pg_planner *, const pg_node *);
void pg_lower_direct_matmul(pg_planner *, const pg_node *);

/* ---- blocks.c ---- */

/* Whether it is a constant matrix of int4, or of symmetric int8, with a float16 scale for each PG_BLOCK of a row. */
bool pg_is_block_weight(const pg_value *);
void pg_lower_block_layer(pg_planner *, const pg_fused_layer *);

/* The rows of such a matrix, as floats. */
pg_array pg_embed_blocks(pg_planner *, const pg_value *table, pg_array indices);

/* ---- convolution.c ---- */

void pg_lower_layer(pg_planner *, const pg_fused_layer *);
void pg_lower_block(pg_planner *, const pg_fused_layer *expand, const pg_fused_layer *, const pg_fused_layer *project);

/* `out` is (images, lines, pixels, channels), with any strides but the last, and a residual has the same. */
typedef struct {
    pg_array out, input, residual, ranges;
} pg_layer_arrays;

void pg_convolve(pg_planner *, const pg_algorithm *, const pg_layer_arrays *);

/* ---- elementwise.c ---- */

void pg_lower_affine(pg_planner *, const pg_scaling *);

/* ---- movement.c ---- */

/* An input, stored as the node's output is. */
pg_array pg_as_output(pg_planner *, const pg_node *, int input);

/* The output has the real type of the first input. */
void pg_give_moved(pg_planner *, const pg_node *, pg_shape);

/* ---- indexing.c ---- */

/* Each `depth` indices pick from as many axes. The result has one axis in place of those. */
pg_array pg_take(pg_planner *, pg_array, int axis, pg_array indices, int depth);

/* ---- products.c ---- */

/* A linear node whose weight or bias is computed. */
void pg_lower_computed_linear(pg_planner *, const pg_node *);

/* ---- reduction.c ---- */

/* An array as dense [outer][length][inner], with the axes that a node reduces in the middle. */
typedef struct {
    pg_array x;
    int32_t outer, length, inner;
} pg_reduction;

pg_reduction pg_gather_axes(pg_planner *, const pg_node *, pg_array);

/* For a kernel whose parameters start with `rows`, `length` and `share`, which this sets. `cycles` is for one element.
 */
pg_array pg_on_rows(pg_planner *, pg_call, int type);

/* The powers of a quantized softmax from entry `first` of its table on, of which the first is `one`. */
pg_array pg_softmax_powers(pg_planner *, const pg_node *, int64_t first, int32_t one);

/* ---- spatial.c ---- */

/* The attributes of a convolution or a pool. For a transposed convolution, `padding` is its crop. */
typedef struct {
    int64_t kernel[2], strides[2], dilations[2], padding[4];
} pg_sliding;

pg_sliding pg_sliding_of(pg_planner *, const pg_node *);
pg_shape pg_slid_shape(pg_planner *, const pg_node *, int32_t channels);

/* A stride or dilation that is never stepped over is 1. */
pg_window pg_window_of(pg_planner *, const pg_node *);

/* The divisor of an average pool at each output pixel, in temporary memory. */
const int64_t *pg_pool_counts(pg_planner *, const pg_node *);

#endif
