#include "rules.h"

#define FAMILIES 10

static const pg_rule *family_at(int index) {
    const pg_rule *const families[FAMILIES] = {
        pg_convolution_rules, pg_elementwise_rules, pg_movement_rules, pg_reduction_rules, pg_product_rules,
        pg_spatial_rules,     pg_indexing_rules,    pg_control_rules,  pg_decoding_rules,  pg_signal_rules,
    };
    return families[index];
}

#define EACH_RULE(rule)                                                                                                \
    for (int family = 0; family < FAMILIES; family++)                                                                  \
        for (const pg_rule *rule = family_at(family); rule->op; rule++)

const char *pg_op_name(int index) {
    EACH_RULE (rule)
        if (!index--) return rule->op;
    return NULL;
}

static const pg_rule *rule_named(const char *op) {
    EACH_RULE (rule)
        if (!strcmp(rule->op, op)) return rule;
    return NULL;
}

static const pg_rule *find_rule(pg_guard *guard, const pg_node *node) {
    const pg_rule *rule = rule_named(node->op);
    if (!rule) pg_fail(guard, PG_STATUS_UNSUPPORTED, "this library has no kernel for it; use a newer one");
    for (int32_t i = 0; i < node->attribute_count; i++)
        if (pg_find_word(rule->attributes, node->attributes[i].name) < 0)
            pg_fail(guard, PG_STATUS_UNSUPPORTED, "its attribute \"%.40s\" is unknown; use a newer library",
                    node->attributes[i].name);
    const bool has_inputs = node->input_count >= rule->least_inputs && node->input_count <= rule->most_inputs;
    const bool has_outputs = rule->outputs == PG_ANY_NUMBER || node->output_count == rule->outputs;
    pg_expect(guard, has_inputs && has_outputs, "a node has the wrong number of tensors");

    /* `pg_is` takes an op or a kind, so no kind may pass for an op. */
    const bool has_kind = pg_find_word(rule->attributes, "kind") >= 0;
    pg_expect(guard, !has_kind || !rule_named(node->kind), "a node has no kind");
    return rule;
}

void pg_find_rules(pg_guard *guard, const pg_graph *graph) {
    for (int32_t index = 0; index < graph->node_count; index++) {
        pg_node *node = &graph->nodes[index];
        guard->op = node->kind;
        guard->name = node->name;
        node->rule = find_rule(guard, node);
        for (int32_t i = 0; i < node->attribute_count; i++)
            if (node->attributes[i].graph) pg_find_rules(guard, node->attributes[i].graph);
    }
}
