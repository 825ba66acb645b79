/* Cuts an entry point whose sizes depend on data into stretches, at each run of `bind_size` nodes.
 *
 * A stretch is planned as an entry point of its own. Its inputs are the tensors that it reads from before it, and its
 * outputs those that are read after it. Any order of the nodes is right; the converter's gives the fewest stretches. */
#include <string.h>

#include "model.h"

/* For each computed tensor. Stretches are counted from 1, and the entry's own inputs and outputs lie around them. */
typedef struct {
    int32_t made_in, last_read_in;
} passage;

typedef struct {
    pg_guard *guard;
    pg_region *region;
    pg_entry *entry;
    passage *passages;
} cutter;

static bool is_binder(const pg_node *node) { return !strcmp(node->op, "bind_size"); }

static pg_binder decode_binder(const cutter *c, const pg_node *node) {
    pg_binder binder = {.node = node, .symbol = -1};
    for (const pg_attribute *each = node->attributes; each < node->attributes + node->attribute_count; each++) {
        const pg_sizes *sizes = &each->integers;
        pg_expect(c->guard, sizes->count == 1, "an attribute is no integer");
        if (!strcmp(each->name, "most")) binder.most = sizes;
        if (!strcmp(each->name, "is_limit")) binder.is_limit = sizes->numbers[0];
        for (int32_t i = 0; !strcmp(each->name, "size") && sizes->formulas && i < c->entry->symbol_count; i++)
            if (!strcmp(c->entry->symbols[i].name, sizes->formulas[0])) binder.symbol = i;
    }
    const bool has_count = node->input_count == 1 && node->inputs[0]->type == PG_I64 && !node->inputs[0]->shape.count;
    const bool is_unread = node->output_count == 1 && !node->outputs[0]->is_read;
    pg_expect(c->guard, has_count && is_unread && binder.most && binder.symbol >= 0, "a size is bound wrongly");
    pg_symbol *symbol = &c->entry->symbols[binder.symbol];
    pg_expect(c->guard, !symbol->is_counted, "a size is bound twice");
    symbol->is_counted = true;
    return binder;
}

/* A tensor that leaves its stretch must exist in memory, so nothing may be fused across it. */
static void note_leaving(const cutter *c, const pg_value *value, int32_t read_in) {
    if (value->data) return;
    c->passages[value->index].last_read_in = read_in;
    ((pg_value *)value)->sole_reader = NULL;
}

static void find_inputs(const cutter *c, pg_graph *graph, int32_t number) {
    int64_t most = 0;
    for (int32_t i = 0; i < graph->node_count; i++) most += graph->nodes[i].input_count;
    graph->inputs = PG_NEW(c->guard, c->region, most, const pg_value *);
    for (const pg_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        for (int32_t i = 0; i < node->input_count; i++) {
            const pg_value *value = node->inputs[i];
            const passage *known = value->data ? NULL : &c->passages[value->index];
            if (!known || known->made_in == number || known->last_read_in == number) continue;
            note_leaving(c, value, number);
            graph->inputs[graph->input_count++] = value;
        }
        for (int32_t i = 0; i < node->output_count; i++) c->passages[node->outputs[i]->index].made_in = number;
    }
}

static void find_outputs(const cutter *c, pg_graph *graph) {
    int64_t most = 0;
    for (int32_t i = 0; i < graph->node_count; i++) most += graph->nodes[i].output_count;
    graph->outputs = PG_NEW(c->guard, c->region, most, const pg_value *);
    for (const pg_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        for (int32_t i = 0; i < node->output_count; i++)
            if (c->passages[node->outputs[i]->index].last_read_in)
                graph->outputs[graph->output_count++] = node->outputs[i];
}

void pg_cut_stretches(pg_guard *guard, pg_region *region, pg_entry *entry) {
    const pg_graph *whole = entry->graph;
    pg_node *next = whole->nodes, *const end = next + whole->node_count;
    int32_t binder_count = 0, count = 0;
    for (const pg_node *node = next; node < end; node++) binder_count += is_binder(node);
    if (!binder_count) return;
    pg_expect(guard, binder_count <= entry->symbol_count, "a size is bound twice");

    const cutter c = {guard, region, entry, PG_NEW(guard, region, entry->value_count, passage)};
    pg_binder *binders = PG_NEW(guard, region, binder_count, pg_binder);
    pg_stretch *stretches = PG_NEW(guard, region, binder_count + 1, pg_stretch);
    pg_graph *graphs = PG_NEW(guard, region, binder_count + 1, pg_graph);
    for (; next < end; count++) {
        graphs[count].nodes = next;
        for (; next < end && !is_binder(next); next++) graphs[count].node_count++;
        find_inputs(&c, &graphs[count], count + 1);
        stretches[count].binders = binders;
        for (; next < end && is_binder(next); next++, stretches[count].binder_count++) {
            *binders++ = decode_binder(&c, next);
            note_leaving(&c, next->inputs[0], count + 1);
        }
    }
    for (int32_t i = 0; i < whole->output_count; i++) note_leaving(&c, whole->outputs[i], count + 1);

    for (int32_t i = 0; i < count; i++) {
        find_outputs(&c, &graphs[i]);
        stretches[i].entry = (pg_entry){
            .info = {entry->info.name, (size_t)graphs[i].input_count, (size_t)graphs[i].output_count, false},
            .graph = &graphs[i],
            .value_count = entry->value_count,
            .node_count = entry->node_count,
            .symbol_count = entry->symbol_count,
            .symbols = entry->symbols,
        };
    }
    entry->stretches = stretches;
    entry->stretch_count = count;
    entry->info.has_sizes_from_data = true;
}
