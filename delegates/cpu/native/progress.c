#include "progress.h"

#include <stdlib.h>

typedef struct {
    pg_shape shape;
    char *data; /* An input's, or else `own`. */
    char *own;
    int64_t own_bytes;
} held;

struct pg_progress {
    pg_interval sizes[PG_MOST_SYMBOLS];
    int64_t count;
    held *values;      /* By their index. */
    pg_tensor *inputs; /* With `memory`, room for any stretch. */
    char **memory;
};

pg_progress *pg_new_progress(const pg_model *model) {
    pg_progress *progress = calloc(1, sizeof *progress);
    if (!progress) return NULL;
    int64_t most_inputs = 0;
    for (const pg_entry *entry = model->entries; entry < model->entries + model->info.entry_count; entry++) {
        for (int32_t i = 0; i < entry->stretch_count; i++) {
            progress->count = pg_max(progress->count, entry->value_count);
            most_inputs = pg_max(most_inputs, entry->stretches[i].entry.graph->input_count);
        }
    }
    progress->values = calloc((size_t)progress->count + 1, sizeof *progress->values);
    progress->inputs = calloc((size_t)most_inputs + 1, sizeof *progress->inputs);
    progress->memory = calloc((size_t)progress->count + PG_FIRST_INPUT, sizeof *progress->memory);
    if (progress->values && progress->inputs && progress->memory) return progress;
    pg_free_progress(progress);
    return NULL;
}

void pg_free_progress(pg_progress *progress) {
    if (!progress) return;
    for (int64_t i = 0; progress->values && i < progress->count; i++) free(progress->values[i].own);
    free(progress->values);
    free(progress->inputs);
    free(progress->memory);
    free(progress);
}

void pg_begin(pg_progress *progress, const pg_plan *head, char *const *inputs) {
    const pg_graph *graph = head->entry->graph;
    memcpy(progress->sizes, head->sizes, (size_t)head->entry->symbol_count * sizeof *head->sizes);
    for (int32_t i = 0; i < graph->input_count; i++) {
        held *value = &progress->values[graph->inputs[i]->index];
        value->shape = head->inputs[i];
        value->data = inputs[i];
    }
}

const pg_interval *pg_sizes_so_far(const pg_progress *progress) { return progress->sizes; }

pg_tensor pg_tensor_so_far(const pg_progress *progress, const pg_value *value) {
    const held *found = value->data ? NULL : &progress->values[value->index];
    pg_tensor tensor = {.type = pg_public_type(value->type), .rank = value->shape.count};
    tensor.data = found ? found->data : (void *)value->data;
    tensor.bytes = (size_t)(found ? pg_elements(&found->shape) * pg_type_size(value->type) : pg_constant_bytes(value));
    for (int32_t axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = found ? found->shape.at[axis] : value->shape.numbers[axis];
    return tensor;
}

const pg_tensor *pg_stretch_inputs(pg_progress *progress, const pg_stretch *stretch) {
    const pg_graph *graph = stretch->entry.graph;
    for (int32_t i = 0; i < graph->input_count; i++) progress->inputs[i] = pg_tensor_so_far(progress, graph->inputs[i]);
    return progress->inputs;
}

pg_status pg_stretch_memory(pg_progress *progress, const pg_plan *plan, char *arena, char *const **memory,
                            pg_error *error) {
    const pg_graph *graph = plan->entry->graph;
    char **home = progress->memory;
    *home++ = arena;
    for (int32_t i = 0; i < graph->input_count; i++) *home++ = progress->values[graph->inputs[i]->index].data;
    for (int32_t i = 0; i < graph->output_count; i++) {
        held *value = &progress->values[graph->outputs[i]->index];
        const int64_t bytes = pg_elements(&plan->outputs[i]) * pg_type_size(graph->outputs[i]->type);
        if (!value->own || bytes > value->own_bytes) {
            free(value->own);
            value->own = pg_allocate_lines(bytes);
            value->own_bytes = bytes;
        }
        if (!value->own)
            return pg_report(error, PG_STATUS_OUT_OF_MEMORY,
                             "the tensor \"%.160s\" needs %lld bytes, more than is free; check the inputs",
                             graph->outputs[i]->name, (long long)bytes);
        value->shape = plan->outputs[i];
        *home++ = value->data = value->own;
    }
    *memory = progress->memory;
    return PG_STATUS_OK;
}

typedef struct {
    pg_guard guard;
    pg_progress *progress;
    const pg_stretch *stretch;
} binding;

static void bind_each(void *context) {
    binding *b = context;
    for (const pg_binder *each = b->stretch->binders; each < b->stretch->binders + b->stretch->binder_count; each++) {
        b->guard.op = each->node->op;
        b->guard.name = each->node->name;
        const long long most = pg_most_of(&b->guard, &b->stretch->entry, each, b->progress->sizes);
        int64_t count;
        memcpy(&count, pg_tensor_so_far(b->progress, each->node->inputs[0]).data, sizeof count);
        if (count > most && each->is_limit)
            pg_fail(&b->guard, PG_STATUS_OVER_LIMIT,
                    "it computes a size of %lld, over the limit of %lld; check the inputs, or convert with a higher "
                    "POCKETGRAPH_MAX_DATA_SIZE",
                    (long long)count, most);
        if (count < 0 || count > most)
            pg_fail(&b->guard, PG_STATUS_BAD_DATA, "it computes a size of %lld, where 0 to %lld fit; check the inputs",
                    (long long)count, most);
        b->progress->sizes[each->symbol] = (pg_interval){count, count};
    }
}

pg_status pg_bind_counts(pg_progress *progress, const pg_stretch *stretch, pg_error *error) {
    binding b = {.progress = progress, .stretch = stretch};
    return pg_attempt(&b.guard, error, bind_each, &b);
}
