/* Branches and loops. A subgraph's steps stand in the plan's one list, between jumps, and read their operands in place.
 */
#include "rules.h"

static const pg_graph *subgraph(pg_planner *p, const pg_node *node, const char *name) {
    const pg_attribute *found = pg_attribute_of(node, name);
    pg_expect(&p->guard, found && found->graph, "a branch or a loop has no graph");
    return found->graph;
}

static void check_alike(pg_planner *p, const pg_value **values, const pg_value **others, int32_t count,
                        int32_t expected) {
    pg_expect(&p->guard, count == expected, "a subgraph has the wrong number of tensors");
    for (int32_t i = 0; i < count; i++) {
        pg_expect(&p->guard, pg_stored_alike(values[i], others[i]), "a subgraph's tensor has the wrong type");
        pg_check_shape(p, values[i], pg_shape_of(p, others[i]));
    }
}

static void give_alike(pg_planner *p, const pg_value **values, const pg_value **models, int32_t count,
                       int32_t expected) {
    for (int32_t i = 0; i < count && i < expected; i++)
        pg_give(p, values[i], pg_real_type(models[i]), pg_shape_of(p, models[i]));
    check_alike(p, values, models, count, expected);
}

static void infer_subgraph(pg_planner *p, const pg_node *node, const pg_graph *graph, int skipped_inputs) {
    give_alike(p, graph->inputs, node->inputs + skipped_inputs, graph->input_count, node->input_count - skipped_inputs);
    pg_infer_graph(p, graph);
    pg_work_on(p, (pg_nodes){1, {node}});
}

static void check_condition(pg_planner *p, const pg_value *condition) {
    const pg_shape shape = pg_shape_of(p, condition);
    pg_check(p, condition->type == PG_BOOL && pg_elements(&shape) == 1, "its condition is not one bool");
}

/* `operands` have been lowered. */
static void lower_subgraph(pg_planner *p, const pg_node *node, const pg_graph *graph, const pg_value **operands) {
    for (int32_t i = 0; i < graph->input_count; i++) pg_define(p, graph->inputs[i], pg_stored_array(p, operands[i]));
    pg_lower_graph(p, graph);
    pg_work_on(p, (pg_nodes){1, {node}});
}

static pg_step *new_label(pg_planner *p) { return pg_new_step(p, PG_LABEL, NULL, PG_NO_ARRAY); }

static void infer_if(pg_planner *p, const pg_node *node) {
    const pg_graph *then = subgraph(p, node, "then"), *otherwise = subgraph(p, node, "otherwise");
    check_condition(p, node->inputs[0]);
    infer_subgraph(p, node, then, 1);
    infer_subgraph(p, node, otherwise, 1);
    give_alike(p, node->outputs, then->outputs, node->output_count, then->output_count);
    check_alike(p, node->outputs, otherwise->outputs, node->output_count, otherwise->output_count);
}

static void lower_branch(pg_planner *p, const pg_node *node, const char *name) {
    const pg_graph *branch = subgraph(p, node, name);
    lower_subgraph(p, node, branch, node->inputs + 1);
    for (int32_t i = 0; i < node->output_count; i++)
        pg_copy_into(p, pg_stored_array(p, branch->outputs[i]), pg_result(p, node->outputs[i]));
}

static void lower_if(pg_planner *p, const pg_node *node) {
    pg_step *otherwise = new_label(p), *end = new_label(p);
    pg_append(p, pg_new_step(p, PG_JUMP_UNLESS, otherwise, pg_stored_array(p, node->inputs[0])));
    lower_branch(p, node, "then");
    pg_append(p, pg_new_step(p, PG_JUMP, end, PG_NO_ARRAY));
    pg_append(p, otherwise);
    lower_branch(p, node, "otherwise");
    pg_append(p, end);
}

static void infer_while(pg_planner *p, const pg_node *node) {
    const pg_graph *condition = subgraph(p, node, "condition"), *body = subgraph(p, node, "body");
    infer_subgraph(p, node, condition, 0);
    infer_subgraph(p, node, body, 0);
    pg_expect(&p->guard, condition->output_count == 1, "a loop has no condition");
    check_condition(p, condition->outputs[0]);
    check_alike(p, body->outputs, node->inputs, body->output_count, node->input_count);
    give_alike(p, node->outputs, node->inputs, node->output_count, node->input_count);
}

/* The body's results become the carried tensors. One that is a view of a carried tensor waits in a copy meanwhile. */
static void carry(pg_planner *p, const pg_node *node, const pg_graph *body) {
    pg_array *results = PG_TEMPORARY(p, node->output_count, pg_array);
    for (int32_t i = 0; i < node->output_count; i++) {
        const pg_array result = pg_stored_array(p, body->outputs[i]), carried = pg_result(p, node->outputs[i]);
        results[i] = result;
        if (result.buffer->carrier != node || pg_same_view(&result, &carried)) continue;
        results[i] = pg_new_array(p, result.type, result.shape);
        pg_copy_into(p, result, results[i]);
    }
    for (int32_t i = 0; i < node->output_count; i++) pg_copy_into(p, results[i], pg_result(p, node->outputs[i]));
}

/* The node's outputs are the carried tensors all along. */
static void lower_while(pg_planner *p, const pg_node *node) {
    const pg_graph *condition = subgraph(p, node, "condition"), *body = subgraph(p, node, "body");
    const pg_array trips = pg_new_array(p, PG_I64, PG_SCALAR);
    pg_step *start = new_label(p), *end = new_label(p);
    for (int32_t i = 0; i < node->output_count; i++) {
        const pg_array carried = pg_result(p, node->outputs[i]);
        carried.buffer->carrier = node;
        pg_copy_into(p, pg_stored_array(p, node->inputs[i]), carried);
    }
    pg_append(p, pg_new_step(p, PG_START_LOOP, NULL, trips));
    pg_append(p, start);
    lower_subgraph(p, node, condition, node->outputs);
    pg_append(p, pg_new_step(p, PG_JUMP_UNLESS, end, pg_stored_array(p, condition->outputs[0])));
    pg_append(p, pg_new_step(p, PG_COUNT_TRIP, NULL, trips));
    lower_subgraph(p, node, body, node->outputs);
    carry(p, node, body);
    pg_append(p, pg_new_step(p, PG_JUMP, start, PG_NO_ARRAY));
    pg_append(p, end);
}

const pg_rule pg_control_rules[] = {
    {"if", "then otherwise ", 1, PG_ANY_NUMBER, PG_ANY_NUMBER, infer_if, lower_if, true},
    {"while", "condition body ", 0, PG_ANY_NUMBER, PG_ANY_NUMBER, infer_while, lower_while, true},
    {0},
};
