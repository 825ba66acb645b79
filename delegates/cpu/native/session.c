/* A session: plans for the sizes that it has seen, one arena for them all, threads, and the model's state. */
#include "session.h"

#include <stdlib.h>

#include "cores.h"
#include "executor.h"
#include "options.h"
#include "progress.h"

#define KEPT_PLANS 64

/* The state that holds the seed, and then the count of calls. */
#define RANDOM_KEY "pocketgraph.random_key"

/* A run writes the new contents beside the old, and the two swap only if it succeeds. A cache that is written in
 * place never touches its `next`, which then takes no memory. */
typedef struct {
    char *present, *next;
    void *blocks[2]; /* What holds those. */
} state;

struct pg_session {
    pg_model *model;
    pg_target target;
    pg_execution execution;
    state *states;
    uint64_t seed;
    pg_progress *progress; /* Made when an entry point with stretches first runs. */
    char **memory;         /* The arena, and room for the addresses of any entry's inputs and outputs. */
    int64_t arena_bytes;
    int plan_count;
    pg_plan *plans[KEPT_PLANS]; /* The latest used is first. */
};

/* ---- Opening and closing ---- */

/* Zeros are not written, so the pages of a cache take memory only as it fills. */
static bool start_state(state *s, const pg_value *initial) {
    const int64_t bytes = pg_constant_bytes(initial);
    if (bytes > PTRDIFF_MAX / 2) return false;
    char *cleared = s->blocks[0] = calloc((size_t)bytes + PG_CACHE_LINE, 1);
    s->next = s->blocks[1] = pg_allocate_lines(bytes);
    if (!cleared || !s->next) return false;
    s->present = cleared + (-(uintptr_t)cleared & (PG_CACHE_LINE - 1));
    const char *first = initial->data;
    if (first && bytes && (*first || memcmp(first, first + 1, (size_t)bytes - 1)))
        memcpy(s->present, first, (size_t)bytes);
    return true;
}

static void plant_seed(pg_session *session) {
    for (int32_t i = 0; i < session->model->state_count; i++) {
        const pg_state *each = &session->model->states[i];
        if (each->initial->data && pg_constant_bytes(each->initial) == 16 && !strcmp(each->name, RANDOM_KEY))
            memcpy(session->states[i].present, &session->seed, sizeof session->seed);
    }
}

static bool allocate_parts(pg_session *session) {
    const pg_model *model = session->model;
    int64_t most_tensors = 0;
    for (size_t i = 0; i < model->info.entry_count; i++) {
        const pg_graph *graph = model->entries[i].graph;
        most_tensors = pg_max(most_tensors, (int64_t)graph->input_count + graph->output_count);
    }
    session->memory = calloc((size_t)(PG_FIRST_INPUT + most_tensors), sizeof *session->memory);
    session->states = calloc((size_t)model->state_count + 1, sizeof *session->states);
    session->execution.pool = pg_pool_create(session->target.threads);
    if (!session->memory || !session->states || !session->execution.pool) return false;
    for (int32_t i = 0; i < model->state_count; i++)
        if (!start_state(&session->states[i], model->states[i].initial)) return false;
    return true;
}

pg_status pg_session_open(pg_model *model, const pg_session_options *given, pg_session **result, pg_error *error) {
    if (result) *result = NULL;
    if (!model || !result) return pg_report_null(error);
    pg_session_options options = {0};
    pg_target target;
    pg_status status = pg_read_options(given, &options, sizeof options, error);
    if (!status) status = pg_host_target(options.kernel_set, &target, error);
    if (status) return status;
    if (options.threads < 0 || options.threads > PG_MOST_THREADS)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "cannot run on %d threads; give 1 to %d", options.threads,
                         PG_MOST_THREADS);
    target.threads = options.threads ? options.threads : 1;
    target.shares = pg_host_shares(target.threads);
    target.prefer_memory = options.prefer_memory;

    pg_session *session = calloc(1, sizeof *session);
    if (session) {
        atomic_fetch_add(&model->users, 1);
        session->model = model;
        session->target = target;
        session->seed =
            options.has_seed ? options.seed : (uint64_t)pg_nanoseconds() ^ (uint64_t)(uintptr_t)session << 16;
        session->execution = (pg_execution){.is_cancelled = options.is_cancelled, .context = options.context};
    }
    if (!session || !allocate_parts(session)) {
        pg_session_close(session);
        return pg_report(error, PG_STATUS_OUT_OF_MEMORY, "there is no memory for a session and its state");
    }
    plant_seed(session);
    *result = session;
    return PG_STATUS_OK;
}

void pg_session_close(pg_session *session) {
    if (!session) return;
    for (int i = 0; i < session->plan_count; i++) pg_free_plan(session->plans[i]);
    for (int32_t i = 0; session->states && i < session->model->state_count; i++) {
        free(session->states[i].blocks[0]);
        free(session->states[i].blocks[1]);
    }
    if (session->execution.pool) pg_pool_destroy(session->execution.pool);
    if (session->memory) free(session->memory[PG_ARENA]);
    pg_free_progress(session->progress);
    free(session->memory);
    free(session->states);
    pg_model_close(session->model);
    free(session);
}

const char *pg_session_kernel_set(const pg_session *session) { return session ? session->target.kernels->name : NULL; }

void pg_session_reset(pg_session *session) {
    for (int32_t i = 0; session && i < session->model->state_count; i++) {
        const pg_value *initial = session->model->states[i].initial;
        if (initial->data) memcpy(session->states[i].present, initial->data, (size_t)pg_constant_bytes(initial));
    }
    if (session) plant_seed(session);
}

const void *pg_session_state(const pg_session *session, int32_t index) { return session->states[index].present; }

/* ---- Preparing ---- */

static pg_status check_signature(const pg_session *session, size_t entry, const pg_tensor *inputs, size_t input_count,
                                 const pg_tensor *outputs, size_t output_count, pg_error *error) {
    if (!session || (!inputs && input_count) || (!outputs && output_count)) return pg_report_null(error);
    if (entry >= session->model->info.entry_count)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the model has no entry point %zu; it has %zu, counted from 0",
                         entry, session->model->info.entry_count);
    const pg_entry *found = &session->model->entries[entry];
    if (input_count != found->info.input_count || output_count != found->info.output_count)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "the model takes %zu input(s) and gives %zu output(s), but was given %zu and %zu",
                         found->info.input_count, found->info.output_count, input_count, output_count);
    for (size_t i = 0; i < input_count; i++) {
        if (inputs[i].type == found->inputs[i].type) continue;
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "input \"%.160s\" is %s, but the model takes %s",
                         found->inputs[i].name, pg_type_name(inputs[i].type), pg_type_name(found->inputs[i].type));
    }
    return PG_STATUS_OK;
}

static bool is_plan_for(const pg_plan *plan, const pg_entry *entry, const pg_tensor *inputs, const pg_interval *sizes) {
    if (plan->entry != entry) return false;
    for (int32_t i = 0; sizes && i < entry->symbol_count; i++)
        if (plan->depends_on[i] && plan->sizes[i].low != sizes[i].low) return false;
    for (size_t i = 0; i < entry->info.input_count; i++) {
        if (inputs[i].rank != plan->inputs[i].rank) return false;
        for (int32_t axis = 0; axis < inputs[i].rank; axis++)
            if (inputs[i].shape[axis] != plan->inputs[i].at[axis]) return false;
    }
    return true;
}

/* The old arena goes first, since nothing stays in it between runs. */
static pg_status grow_arena(pg_session *session, int64_t bytes, pg_error *error) {
    if (session->memory[PG_ARENA] && bytes <= session->arena_bytes) return PG_STATUS_OK;
    free(session->memory[PG_ARENA]);
    session->memory[PG_ARENA] = pg_allocate_lines(bytes);
    session->arena_bytes = bytes;
    if (session->memory[PG_ARENA]) return PG_STATUS_OK;
    return pg_report(error, PG_STATUS_OUT_OF_MEMORY,
                     "the model needs an arena of %lld bytes, more than is free; use smaller inputs", (long long)bytes);
}

/* Puts the plan for these inputs first. `sizes` is NULL, but for a stretch. */
static pg_status select_plan(pg_session *session, const pg_entry *entry, const pg_tensor *inputs,
                             const pg_interval *sizes, pg_error *error) {
    int at = 0;
    while (at < session->plan_count && !is_plan_for(session->plans[at], entry, inputs, sizes)) at++;
    pg_plan *plan = NULL;
    if (at < session->plan_count) {
        plan = session->plans[at];
    } else {
        const pg_status status = pg_make_plan(session->model, entry, inputs, sizes, &session->target, &plan, error);
        if (status) return status;
        if (at == KEPT_PLANS) pg_free_plan(session->plans[--at]);
        else session->plan_count++;
    }
    memmove(session->plans + 1, session->plans, (size_t)at * sizeof plan);
    session->plans[0] = plan;
    return grow_arena(session, plan->arena_bytes, error);
}

static size_t bytes_of(const pg_shape *shape, const pg_value *value) {
    double count = 1; /* The product of bounds may be beyond any tensor, and beyond 64 bits. */
    for (int32_t axis = 0; axis < shape->rank; axis++) count *= shape->at[axis];
    const int64_t most = pg_min(PG_MOST_ELEMENTS, (int64_t)(SIZE_MAX / 2 / (size_t)pg_type_size(value->type)));
    return (size_t)((count < (double)most ? (int64_t)count : most) * pg_type_size(value->type));
}

static void describe_outputs(const pg_plan *plan, pg_tensor *outputs) {
    for (size_t i = 0; i < plan->entry->info.output_count; i++) {
        outputs[i].type = plan->entry->outputs[i].type;
        outputs[i].rank = plan->outputs[i].rank;
        for (int32_t axis = 0; axis < outputs[i].rank; axis++) outputs[i].shape[axis] = plan->outputs[i].at[axis];
    }
}

pg_status pg_session_prepare(pg_session *session, size_t entry, const pg_tensor *inputs, size_t input_count,
                             pg_tensor *outputs, size_t output_count, pg_error *error) {
    pg_status status = check_signature(session, entry, inputs, input_count, outputs, output_count, error);
    if (!status) status = select_plan(session, &session->model->entries[entry], inputs, NULL, error);
    if (status) return status;
    const pg_plan *plan = session->plans[0];
    describe_outputs(plan, outputs);
    for (size_t i = 0; i < output_count; i++)
        outputs[i].bytes = bytes_of(&plan->outputs[i], plan->entry->graph->outputs[i]);
    return PG_STATUS_OK;
}

/* ---- Running ---- */

/* One of the caller's tensors. Inputs are numbered first. */
typedef struct {
    const char *role, *name;
    const pg_tensor *tensor;
    size_t bytes, alignment;
} argument;

static argument argument_at(const pg_plan *plan, const pg_tensor *inputs, const pg_tensor *outputs, size_t i) {
    const pg_entry *entry = plan->entry;
    const bool is_input = i < entry->info.input_count;
    if (!is_input) i -= entry->info.input_count;
    const pg_value *value = is_input ? entry->graph->inputs[i] : entry->graph->outputs[i];
    return (argument){
        .role = is_input ? "input" : "output",
        .name = is_input ? entry->inputs[i].name : entry->outputs[i].name,
        .tensor = is_input ? &inputs[i] : &outputs[i],
        .bytes = bytes_of(is_input ? &plan->inputs[i] : &plan->outputs[i], value),
        .alignment = (size_t)pg_type_size(value->type),
    };
}

static pg_status check_memory(const pg_plan *plan, const pg_tensor *inputs, const pg_tensor *outputs, pg_error *error) {
    const pg_entry_info *counts = &plan->entry->info;
    for (size_t i = 0; i < counts->input_count + (counts->has_sizes_from_data ? 0 : counts->output_count); i++) {
        const argument x = argument_at(plan, inputs, outputs, i);
        const uintptr_t start = (uintptr_t)x.tensor->data;
        if (!x.bytes) continue;
        if (!start || x.tensor->bytes < x.bytes)
            return pg_report(error, PG_STATUS_BAD_ARGUMENT, "%s \"%.160s\" needs %zu bytes, but has %zu", x.role,
                             x.name, x.bytes, start ? x.tensor->bytes : 0);
        if (start % x.alignment)
            return pg_report(error, PG_STATUS_BAD_ARGUMENT, "%s \"%.160s\" is not aligned to its elements of %zu bytes",
                             x.role, x.name, x.alignment);
        for (size_t j = 0; i >= counts->input_count && j < i; j++) {
            const argument other = argument_at(plan, inputs, outputs, j);
            const uintptr_t other_start = (uintptr_t)other.tensor->data;
            if (!other.bytes || start >= other_start + other.bytes || other_start >= start + x.bytes) continue;
            return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                             "output \"%.160s\" overlaps %s \"%.160s\"; give each its own memory", x.name, other.role,
                             other.name);
        }
    }
    return PG_STATUS_OK;
}

/* Hands over the outputs, and the new states, whose addresses follow the outputs' in `homes`. */
static pg_status deliver(const pg_progress *progress, const pg_entry *entry, pg_tensor *outputs, char *const *homes,
                         pg_error *error) {
    for (size_t i = 0; i < entry->info.output_count; i++) {
        const size_t bytes = pg_tensor_so_far(progress, entry->graph->outputs[i]).bytes;
        const size_t room = outputs[i].data ? outputs[i].bytes : 0;
        if (outputs[i].bytes && room < bytes)
            return pg_report(error, PG_STATUS_BAD_ARGUMENT, "output \"%.160s\" needs %zu bytes, but has %zu",
                             entry->outputs[i].name, bytes, room);
    }
    for (size_t i = 0; i < (size_t)entry->graph->output_count; i++) {
        pg_tensor result = pg_tensor_so_far(progress, entry->graph->outputs[i]);
        const bool is_state = i >= entry->info.output_count, is_lent = !is_state && !outputs[i].bytes && result.bytes;
        if (!is_lent && result.bytes) memmove(homes[i], result.data, result.bytes);
        if (is_state) continue;
        if (!is_lent) result.data = outputs[i].data;
        result.bytes = outputs[i].bytes;
        outputs[i] = result;
    }
    return PG_STATUS_OK;
}

/* The session's memory has the addresses for `head`, which the stretches' plans may push out. */
static pg_status run_stretches(pg_session *session, const pg_plan *head, pg_tensor *outputs, pg_error *error) {
    if (!session->progress) session->progress = pg_new_progress(session->model);
    if (!session->progress) return pg_report(error, PG_STATUS_OUT_OF_MEMORY, "there is no memory for a run");
    pg_progress *progress = session->progress;
    const pg_entry *entry = head->entry;
    pg_begin(progress, head, session->memory + PG_FIRST_INPUT);
    for (const pg_stretch *stretch = entry->stretches; stretch < entry->stretches + entry->stretch_count; stretch++) {
        char *const *memory = NULL;
        const pg_tensor *inputs = pg_stretch_inputs(progress, stretch);
        pg_status status = select_plan(session, &stretch->entry, inputs, pg_sizes_so_far(progress), error);
        if (!status) status = pg_stretch_memory(progress, session->plans[0], session->memory[PG_ARENA], &memory, error);
        if (!status) status = pg_execute(session->plans[0], memory, &session->execution, error);
        if (!status) status = pg_bind_counts(progress, stretch, error);
        if (status) return status;
    }
    return deliver(progress, entry, outputs, session->memory + PG_FIRST_INPUT + entry->graph->input_count, error);
}

pg_status pg_session_run(pg_session *session, size_t index, const pg_tensor *inputs, size_t input_count,
                         pg_tensor *outputs, size_t output_count, pg_error *error) {
    pg_status status = check_signature(session, index, inputs, input_count, outputs, output_count, error);
    if (!status) status = select_plan(session, &session->model->entries[index], inputs, NULL, error);
    if (!status) status = check_memory(session->plans[0], inputs, outputs, error);
    if (status) return status;

    const pg_plan *plan = session->plans[0];
    const pg_entry *entry = plan->entry;
    const size_t read_count = (size_t)entry->graph->input_count - input_count;
    const size_t write_count = (size_t)entry->graph->output_count - output_count;
    char **home = session->memory + PG_FIRST_INPUT;
    for (size_t i = 0; i < input_count; i++) *home++ = inputs[i].data;
    for (size_t i = 0; i < read_count; i++) *home++ = session->states[entry->reads[i]].present;
    for (size_t i = 0; i < output_count; i++) *home++ = outputs[i].data;
    const bool *is_in_place = entry->stretch_count ? NULL : plan->is_in_place + output_count;
    for (size_t i = 0; i < write_count; i++) {
        const state *written = &session->states[entry->writes[i]];
        *home++ = is_in_place && is_in_place[i] ? written->present : written->next;
    }
    status = entry->stretch_count ? run_stretches(session, plan, outputs, error)
                                  : pg_execute(plan, session->memory, &session->execution, error);
    if (status) return status;

    for (size_t i = 0; i < write_count; i++) {
        state *written = &session->states[entry->writes[i]];
        if (is_in_place && is_in_place[i]) continue;
        char *const old = written->present;
        written->present = written->next;
        written->next = old;
    }
    if (!entry->stretch_count) describe_outputs(plan, outputs);
    return PG_STATUS_OK;
}
