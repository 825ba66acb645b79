#include "rules/rules.h"

/* Depthwise int8 sums are added in floats, which are exact up to 2^24. */
#define MOST_EXACT_TAPS (((1 << 24) - (1 << 16)) / (255 * 255))

/* An epilogue's vectors run along the channels. With fewer, a pass over the whole tensor is quicker. */
#define FEWEST_FUSED_CHANNELS 5

/* A block computes its halo twice. A window over more inputs than this costs too much for that. */
#define MOST_STEM_INPUTS 15

static bool is_weighted(const pg_node *node) {
    return pg_is(node, "conv") || pg_is(node, "linear") || pg_is(node, "conv_transpose");
}

bool pg_is_layer(const pg_planner *p, const pg_node *node) {
    if (!is_weighted(node)) return false;
    for (int32_t i = 1; i < node->input_count; i++)
        if (!node->inputs[i]->data) return false;
    return !pg_has_empty_tensors(p, node);
}

/* At most 8 bits, with one scale or one for each output channel. */
static bool is_integer_weight(const pg_value *weight) {
    const pg_quantization *q = &weight->quantization;
    return q->count && pg_type_size(weight->type) == 1 && q->axis <= 0 && !q->block_size;
}

pg_mode pg_mode_of(pg_planner *p, const pg_node *node) {
    if (pg_integer_attribute(p, node, "dynamic", 0)) {
        if (pg_is(node, "linear") && pg_is_block_weight(node->inputs[1]) && node->outputs[0]->type == PG_F32)
            return PG_BLOCKS;
        const bool is_sound = is_integer_weight(node->inputs[1]) && node->outputs[0]->type == PG_F32;
        pg_expect(&p->guard, is_sound, "a dynamic layer needs int8 weights, and gives floats");
        return PG_DYNAMIC;
    }
    const int bias_type = node->input_count > 2 ? node->inputs[2]->type : PG_I32;
    const bool has_integers = pg_is_activation(node->inputs[0]) && is_integer_weight(node->inputs[1]);
    return has_integers && (bias_type == PG_I32 || bias_type == PG_I64) ? PG_INTEGERS : PG_FLOATS;
}

pg_fused_layer pg_lone_layer(pg_planner *p, const pg_node *node) {
    pg_fused_layer layer = {
        .node = node,
        .input = node->inputs[0],
        .weight = node->inputs[1],
        .bias = node->input_count > 2 ? node->inputs[2] : NULL,
        .product = node->outputs[0],
        .output = node->outputs[0],
        .mode = pg_mode_of(p, node),
        .groups = (int32_t)pg_integer_attribute(p, node, "groups", 1),
        .clamp = pg_bounds_attribute(p, node, "clamp"),
    };
    if (layer.mode == PG_INTEGERS)
        layer.is_plain = pg_is_int8(layer.input) && (pg_is_int8(layer.product) || layer.product->type == PG_F32);
    if (layer.mode == PG_FLOATS) layer.is_plain = layer.input->type == PG_F32 && layer.product->type == PG_F32;
    if (pg_is(node, "conv")) {
        const pg_shape weight = pg_shape_of(p, layer.weight);
        const bool is_exact =
            layer.mode != PG_INTEGERS || (layer.is_plain && weight.at[1] * weight.at[2] <= MOST_EXACT_TAPS);
        layer.is_depthwise = weight.at[3] == 1 && weight.at[0] == layer.groups && layer.groups > 1 && is_exact;
    }
    return layer;
}

void pg_add_scaling_nodes(pg_nodes *nodes, const pg_scaling *scaling) {
    if (scaling->product) nodes->at[nodes->count++] = scaling->product;
    if (scaling->sum) nodes->at[nodes->count++] = scaling->sum;
    if (scaling->rounding) nodes->at[nodes->count++] = scaling->rounding;
}

void pg_add_nodes(pg_nodes *nodes, const pg_fused_layer *layer) {
    if (layer) nodes->at[nodes->count++] = layer->node;
    if (layer && layer->activation) nodes->at[nodes->count++] = layer->activation;
    if (layer && layer->sum) nodes->at[nodes->count++] = layer->sum;
    if (layer) pg_add_scaling_nodes(nodes, &layer->scaling);
}

/* The input of a float node of this kind that is a constant for each channel, if the other has every element. */
static const pg_value *channel_constant(const pg_planner *p, const pg_node *node, const char *kind) {
    if (!pg_is(node, "binary") || !pg_is(node, kind) || pg_has_empty_tensors(p, node)) return NULL;
    if (node->inputs[0]->type != PG_F32 || node->inputs[1]->type != PG_F32 || node->outputs[0]->type != PG_F32)
        return NULL;
    const int constant_at = node->inputs[0]->data ? 0 : 1;
    const pg_value *constant = node->inputs[constant_at], *x = node->inputs[1 - constant_at];
    if (!constant->data || x->data) return NULL;
    const pg_shape shape = pg_shape_of(p, x), out = pg_output_shape(p, node), numbers = pg_shape_of(p, constant);
    const bool is_by_channel = pg_elements_between(&numbers, 0, numbers.rank - 1) == 1;
    return out.rank && pg_same_shape(&shape, &out) && is_by_channel ? constant : NULL;
}

/* ---- Grouping ---- */

typedef struct {
    pg_planner *p;
    const pg_graph *graph;
    pg_group **groups;
} grouping;

static pg_group **group_of(const grouping *g, const pg_node *node) { return &g->groups[node - g->graph->nodes]; }

static bool is_free(const grouping *g, const pg_node *node) {
    return node && !*group_of(g, node) && !pg_target_rule(g->p, node);
}

static void join(const grouping *g, pg_group *group, const pg_fused_layer *layer) {
    pg_nodes nodes = {0};
    pg_add_nodes(&nodes, layer);
    for (int i = 0; i < nodes.count; i++) *group_of(g, nodes.at[i]) = group;
    if (!group->last || nodes.at[nodes.count - 1] > group->last) group->last = nodes.at[nodes.count - 1];
}

/* From the node `next` on, which reads `input`. Only a sum that comes last may have a clamp. */
static pg_scaling find_scaling(const grouping *g, const pg_value *input, const pg_node *next) {
    pg_scaling s = {.input = input, .output = input};
    if (is_free(g, next) && !pg_attribute_of(next, "clamp") && (s.factors = channel_constant(g->p, next, "mul"))) {
        s.product = next;
        s.output = next->outputs[0];
        next = s.output->sole_reader;
    }
    if (is_free(g, next) && (s.offsets = channel_constant(g->p, next, "add"))) {
        s.sum = next;
        s.output = next->outputs[0];
        next = pg_attribute_of(next, "clamp") ? NULL : s.output->sole_reader;
    }
    if (is_free(g, next) && pg_is(next, "quantize") && pg_is_int8(next->outputs[0])) {
        s.rounding = next;
        s.output = next->outputs[0];
    }
    return s;
}

/* Whether the layer's function, if it has one, gives a finite number for every finite one. */
static bool stays_finite(pg_planner *p, const pg_fused_layer *layer) {
    const int op = layer->activation ? pg_activation_of(p, layer->activation).op : PG_IDENTITY;
    return op < PG_RECIPROCAL || op > PG_EXP;
}

static bool is_finite_constant(const pg_value *constant) {
    for (int64_t i = 0; constant && i < pg_element_count(constant); i++)
        if (!isfinite(((const float *)constant->data)[i])) return false;
    return true;
}

/* A NaN must not be rounded unnoticed. The depthwise kernel looks for one, and others must be unable to make one. */
static bool may_round(pg_planner *p, const pg_fused_layer *layer, const pg_scaling *scaling) {
    if (!scaling->rounding || !layer->is_plain || (layer->mode == PG_FLOATS && !layer->is_depthwise)) return false;
    return stays_finite(p, layer) && is_finite_constant(scaling->factors) && is_finite_constant(scaling->offsets);
}

/* Whether an epilogue can read or write it in place of the layer's own output. */
static bool is_like_product(const pg_planner *p, const pg_fused_layer *layer, const pg_value *value) {
    const pg_shape shape = pg_shape_of(p, value), own = pg_shape_of(p, layer->product);
    return pg_same_shape(&shape, &own) && (layer->product->type == PG_F32 ? value->type == PG_F32 : pg_is_int8(value));
}

static void extend_epilogue(const grouping *g, pg_fused_layer *layer) {
    pg_planner *p = g->p;
    const pg_shape shape = pg_shape_of(p, layer->product);
    const bool has_floats = layer->product->type == PG_F32;
    if (!has_floats && !(pg_is_int8(layer->product) && layer->mode == PG_INTEGERS)) return;
    if (pg_last_size(&shape) < FEWEST_FUSED_CHANNELS || pg_is_folded(p, layer->node)) return;

    const pg_node *next = layer->output->sole_reader;
    if (is_free(g, next) && pg_is_activation_node(next)) {
        if (!is_like_product(p, layer, next->outputs[0])) return;
        if (has_floats && pg_activation_of(p, next).op >= PG_SIGN) return;
        layer->activation = next;
        layer->output = next->outputs[0];
        next = layer->output->sole_reader;
    }
    const pg_scaling scaling = find_scaling(g, layer->output, next);
    if (has_floats && may_round(p, layer, &scaling)) {
        layer->scaling = scaling;
        layer->output = scaling.output;
        return;
    }
    if (!is_free(g, next) || !pg_is(next, "binary") || !pg_is(next, "add") || next->inputs[0] == next->inputs[1])
        return;
    const pg_value *residual = next->inputs[next->inputs[0] == layer->output];
    if (!is_like_product(p, layer, residual) || !is_like_product(p, layer, next->outputs[0])) return;
    layer->sum = next;
    layer->residual = residual;
    layer->output = next->outputs[0];
}

/* The layer that this node belongs to, if that is a plain convolution of one group which no block has taken. */
static const pg_fused_layer *dense_convolution(const grouping *g, const pg_node *node) {
    const pg_group *group = node ? *group_of(g, node) : NULL;
    const pg_fused_layer *layer = group ? group->layer : NULL;
    const bool suits = layer && pg_is(layer->node, "conv") && layer->groups == 1 && layer->is_plain;
    return suits && !pg_is_folded(g->p, layer->node) ? layer : NULL;
}

static void grow_block(const grouping *g, pg_group *block) {
    pg_planner *p = g->p;
    const pg_fused_layer *middle = block->layer;
    if (!middle->is_plain || pg_is_folded(p, middle->node) || pg_shape_of(p, middle->input).at[2] == 1) return;

    const pg_fused_layer *before = dense_convolution(g, middle->input->sole_reader ? middle->input->maker : NULL);
    /* The channels that fill up a vector must stay finite, or the depthwise kernel would find a NaN in them. */
    if (before && !before->sum && (!middle->scaling.rounding || stays_finite(p, before))) {
        const pg_shape weight = pg_shape_of(p, before->weight);
        if (weight.at[1] * weight.at[2] == 1 || weight.at[3] <= MOST_STEM_INPUTS) block->expand = before;
    }
    const pg_fused_layer *after = dense_convolution(g, middle->output->sole_reader);
    if (after && after->input == middle->output && !middle->sum) {
        const pg_window window = pg_window_of(p, after->node);
        if (pg_is_pointwise(&window)) block->project = after;
    }
    if (block->expand) join(g, block, block->expand);
    if (block->project) join(g, block, block->project);
}

/* A scaling of two nodes or more is one pass. */
static void find_affine(const grouping *g, const pg_node *node) {
    if (!pg_is(node, "binary") || pg_is_folded(g->p, node)) return;
    const pg_scaling scaling = find_scaling(g, node->inputs[node->inputs[0]->data != NULL], node);
    pg_nodes nodes = {0};
    pg_add_scaling_nodes(&nodes, &scaling);
    if (nodes.count < 2) return;
    pg_group *group = PG_TEMPORARY(g->p, 1, pg_group);
    *group = (pg_group){.scaling = scaling, .last = nodes.at[nodes.count - 1]};
    for (int i = 0; i < nodes.count; i++) *group_of(g, nodes.at[i]) = group;
}

const pg_group *const *pg_fuse(pg_planner *p, const pg_graph *graph) {
    const grouping g = {p, graph, PG_TEMPORARY(p, graph->node_count, pg_group *)};
    const pg_node *const end = graph->nodes + graph->node_count;
    for (const pg_node *node = graph->nodes; node < end; node++) {
        if (!pg_is_layer(p, node) || !is_free(&g, node)) continue;
        pg_fused_layer *layer = PG_TEMPORARY(p, 1, pg_fused_layer);
        pg_group *group = PG_TEMPORARY(p, 1, pg_group);
        *layer = pg_lone_layer(p, node);
        extend_epilogue(&g, layer);
        group->layer = layer;
        join(&g, group, layer);
    }
    for (const pg_node *node = graph->nodes; node < end; node++) {
        pg_group *group = *group_of(&g, node);
        if (!group) find_affine(&g, node);
        else if (group->layer && group->layer->node == node && group->layer->is_depthwise) grow_block(&g, group);
    }
    return (const pg_group *const *)g.groups;
}
