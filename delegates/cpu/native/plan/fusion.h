/* Which nodes run as one call. Every fusion gives the bits that the nodes would give apart. */
#ifndef PG_FUSION_H
#define PG_FUSION_H

#include "planner.h"

/* What a layer multiplies. Dynamic layers quantize their float input as they run: by rows, or by blocks. */
typedef enum { PG_FLOATS, PG_INTEGERS, PG_DYNAMIC, PG_BLOCKS } pg_mode;

/* On floats: a product and a sum, each with a constant for each channel, and a rounding to int8. Any may be missing. */
typedef struct {
    const pg_node *product, *sum, *rounding;
    const pg_value *input, *factors, *offsets, *output;
} pg_scaling;

/* A convolution or linear node with constant weights, and the activation and the residual sum that follow it. In the
 * place of the sum it may have a scaling, which then ends in a rounding. */
typedef struct {
    const pg_node *node, *activation, *sum;
    pg_scaling scaling;
    const pg_value *input, *weight, *bias, *residual;
    const pg_value *product, *output; /* That of `node`, and that of the last node. */
    pg_mode mode;
    int32_t groups;
    pg_bounds clamp;
    bool is_plain;     /* It reads and writes float32 or int8, with nothing done before or after the kernel. */
    bool is_depthwise; /* The depthwise kernel can run it. */
} pg_fused_layer;

/* One layer; or a depthwise one, with the convolution before it and the pointwise one after it if there are such; or a
 * scaling. */
typedef struct {
    const pg_fused_layer *expand, *layer, *project;
    pg_scaling scaling;
    const pg_node *last; /* The group runs where this stands. */
} pg_group;

/* For each node of the graph its group, or NULL. */
const pg_group *const *pg_fuse(pg_planner *, const pg_graph *);

/* Whether it is a convolution or linear node, with constant weights and with elements. */
bool pg_is_layer(const pg_planner *, const pg_node *);
pg_mode pg_mode_of(pg_planner *, const pg_node *);
pg_fused_layer pg_lone_layer(pg_planner *, const pg_node *);
void pg_add_scaling_nodes(pg_nodes *, const pg_scaling *);
void pg_add_nodes(pg_nodes *, const pg_fused_layer *);

static inline bool pg_is_int8(const pg_value *value) { return value->type == PG_I8 && pg_is_activation(value); }

static inline bool pg_is_folded(const pg_planner *p, const pg_node *node) {
    return node->output_count && pg_slot_of(p, node->outputs[0])->is_foldable;
}

#endif
