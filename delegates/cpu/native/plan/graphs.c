/* The two passes over a graph, and the making of a whole plan. */
#include <stdlib.h>

#include "rules/rules.h"

/* A larger result is cheaper to compute on each run than to keep for each size. */
#define MOST_FOLDED_BYTES (256 << 10)

static void name_node(pg_planner *p, const pg_node *node) {
    p->guard.op = node ? node->kind : NULL;
    p->guard.name = node ? node->name : NULL;
}

void pg_work_on(pg_planner *p, pg_nodes nodes) {
    pg_nodes *kept = PG_NEW(&p->guard, &p->plan->region, 1, pg_nodes);
    *kept = nodes;
    p->nodes = kept;
    name_node(p, nodes.count ? nodes.at[0] : NULL);
}

static bool is_foldable(const pg_planner *p, const pg_node *node) {
    if (!p->target->kernels || pg_is_control_flow(node)) return false;
    for (int32_t i = 0; i < node->input_count; i++)
        if (!node->inputs[i]->data && !pg_slot_of(p, node->inputs[i])->is_foldable) return false;
    for (int32_t i = 0; i < node->output_count; i++) {
        const pg_value *value = node->outputs[i];
        if (pg_elements(&pg_slot_of(p, value)->shape) * pg_type_size(value->type) > MOST_FOLDED_BYTES) return false;
    }
    return true;
}

void pg_infer_graph(pg_planner *p, const pg_graph *graph) {
    for (const pg_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        name_node(p, node);
        node->rule->infer(p, node);
        const bool folds = is_foldable(p, node);
        for (int32_t i = 0; i < node->output_count; i++) pg_slot_of(p, node->outputs[i])->is_foldable = folds;
    }
}

static int count_empty(const pg_planner *p, const pg_value **values, int32_t count) {
    int empty = 0;
    for (int32_t i = 0; i < count; i++) {
        const pg_shape shape = pg_shape_of(p, values[i]);
        empty += !pg_elements(&shape);
    }
    return empty;
}

bool pg_has_empty_tensors(const pg_planner *p, const pg_node *node) {
    return count_empty(p, node->inputs, node->input_count) || count_empty(p, node->outputs, node->output_count);
}

static void lower_node(pg_planner *p, const pg_node *node) {
    pg_work_on(p, (pg_nodes){1, {node}});
    if (count_empty(p, node->outputs, node->output_count) == node->output_count) {
        for (int32_t i = 0; i < node->output_count; i++) pg_result(p, node->outputs[i]);
        return;
    }
    if (pg_has_empty_tensors(p, node) && pg_lower_on_nothing(p, node)) return;
    pg_need(p, node->rule->takes_empty_inputs || !pg_has_empty_tensors(p, node), "a tensor is empty");
    const pg_lowering own = pg_target_rule(p, node);
    (own ? own : node->rule->lower)(p, node);
}

void pg_lower_graph(pg_planner *p, const pg_graph *graph) {
    const pg_group *const *groups = pg_fuse(p, graph);
    const int32_t scope = ++p->scope_count;
    for (int32_t i = 0; i < graph->node_count; i++) {
        const pg_node *node = &graph->nodes[i];
        const pg_group *group = groups[i];
        p->scope = pg_is_folded(p, node) ? PG_FOLDING : scope;
        if (!group) lower_node(p, node);
        else if (group->last != node) continue;
        else if (!group->layer) pg_lower_affine(p, &group->scaling);
        else if (group->layer->is_depthwise) pg_lower_block(p, group->expand, group->layer, group->project);
        else pg_lower_layer(p, group->layer);
    }
    p->scope = ++p->scope_count;
}

/* Makes the value an output: by moving its buffer there if that is all it holds, or else by a copy. */
static void deliver(pg_planner *p, const pg_value *value, int32_t home) {
    pg_work_on(p, (pg_nodes){value->maker != NULL, {value->maker}});
    const pg_array x = pg_stored_array(p, value);
    if ((x.buffer->home == PG_ARENA || x.buffer->home == home) && pg_fills_buffer(&x)) {
        x.buffer->home = home;
        return;
    }
    const pg_array out = pg_new_array(p, x.type, x.shape);
    out.buffer->home = home;
    pg_copy_into(p, x, out);
}

typedef struct {
    pg_planner planner;
    const pg_tensor *inputs;
    const pg_interval *sizes;
} planning;

static void plan_entry(void *context) {
    planning *work = context;
    pg_planner *p = &work->planner;
    const pg_graph *graph = p->entry->graph;
    pg_plan *plan = p->plan;
    p->slots = PG_TEMPORARY(p, p->entry->value_count, pg_slot);
    plan->depends_on = PG_NEW(&p->guard, &plan->region, p->entry->symbol_count, bool);
    if (work->sizes) pg_bind_stretch(p, work->inputs, work->sizes);
    else pg_bind(p, work->inputs);
    plan->sizes = PG_NEW(&p->guard, &plan->region, p->entry->symbol_count, pg_interval);
    for (int32_t i = 0; i < p->entry->symbol_count; i++) plan->sizes[i] = p->symbols[i];

    plan->inputs = PG_NEW(&p->guard, &plan->region, graph->input_count, pg_shape);
    for (int32_t i = 0; i < graph->input_count; i++) {
        plan->inputs[i] = pg_shape_of(p, graph->inputs[i]);
        pg_result(p, graph->inputs[i]).buffer->home = PG_FIRST_INPUT + i;
    }
    plan->is_in_place = PG_NEW(&p->guard, &plan->region, graph->output_count, bool);
    plan->outputs = PG_NEW(&p->guard, &plan->region, graph->output_count, pg_shape);
    if (p->entry->stretch_count) {
        pg_bound_outputs(p);
        return;
    }
    pg_infer_graph(p, graph);
    pg_lower_graph(p, graph);
    for (int32_t i = 0; i < graph->output_count; i++) {
        plan->outputs[i] = pg_shape_of(p, graph->outputs[i]);
        deliver(p, graph->outputs[i], PG_FIRST_INPUT + graph->input_count + i);
    }
    name_node(p, NULL);
    pg_place_buffers(p);
}

pg_status pg_make_plan(pg_model *model, const pg_entry *entry, const pg_tensor *inputs, const pg_interval *sizes,
                       const pg_target *target, pg_plan **result, pg_error *error) {
    pg_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return pg_report(error, PG_STATUS_OUT_OF_MEMORY, "there is no memory for a plan");
    plan->entry = entry;
    plan->threads = target->kernels ? target->threads : 0;
    plan->max_loop_trips = model->options.max_loop_trips;
    planning work = {
        {.model = model, .entry = entry, .target = target, .tiling = target->set.tiling, .plan = plan}, inputs, sizes};
    work.planner.next_step = &plan->steps;

    pthread_mutex_lock(&model->planning);
    const pg_status status = pg_attempt(&work.planner.guard, error, plan_entry, &work);
    pthread_mutex_unlock(&model->planning);
    pg_free_region(&work.planner.temporary);
    free(work.planner.workspace);
    if (status) pg_free_plan(plan);
    else *result = plan;
    return status;
}

void pg_free_plan(pg_plan *plan) {
    if (plan) pg_free_region(&plan->region);
    free(plan);
}
