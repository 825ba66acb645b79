/* Which nodes run as one call. Every fusion gives the bits that the nodes would give apart. */
#ifndef PG_FUSION_H
#define PG_FUSION_H

#include "planner.h"

/* What a layer multiplies. Dynamic layers quantize their float input as they run: by rows, or by blocks. */
typedef enum { PG_FLOATS, PG_INTEGERS, PG_DYNAMIC, PG_BLOCKS } pg_mode;

/* A convolution or linear node with constant weights, and the activation and the residual sum that follow it. */
typedef struct {
    const pg_node *node, *activation, *sum;
    const pg_value *input, *weight, *bias, *residual;
    const pg_value *product, *output; /* That of `node`, and that of the last node. */
    pg_mode mode;
    int32_t groups;
    pg_bounds clamp;
    bool is_plain;     /* It reads and writes float32, or int8, with nothing done before or after the kernel. */
    bool is_depthwise; /* The depthwise kernel can run it. */
} pg_fused_layer;

/* One layer; or a depthwise one, with the convolution before it and the pointwise one after it if there are such; or a
 * `product` with a constant for each channel, and the sum with another that is its `last` node. */
typedef struct {
    const pg_fused_layer *expand, *layer, *project;
    const pg_node *product;
    const pg_node *last; /* The group runs where this stands. */
} pg_group;

/* For each node of the graph its group, or NULL. */
const pg_group *const *pg_fuse(pg_planner *, const pg_graph *);

/* Whether it is a convolution or linear node, with constant weights and with elements. */
bool pg_is_layer(const pg_planner *, const pg_node *);
pg_mode pg_mode_of(pg_planner *, const pg_node *);
pg_fused_layer pg_lone_layer(pg_planner *, const pg_node *);
void pg_add_nodes(pg_nodes *, const pg_fused_layer *);

static inline bool pg_is_int8(const pg_value *value) { return value->type == PG_I8 && pg_is_activation(value); }

static inline bool pg_is_folded(const pg_planner *p, const pg_node *node) {
    return node->output_count && pg_slot_of(p, node->outputs[0])->is_foldable;
}

/* The input of a float node of this kind that is a constant for each channel, if the other has every element. */
const pg_value *pg_channel_constant(const pg_planner *, const pg_node *, const char *kind);

#endif
