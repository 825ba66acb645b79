/* pocketgraph-run runs a .pocket file on .npy files. It is also the example of the library's use: every call to the
 * library is in this file, in the order in which an app makes them. */
#include <pocketgraph.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "arguments.h"
#include "elements.h"
#include "messages.h"
#include "npy.h"
#include "outputs.h"

/* The arguments of `pg_session_run`. The tensors' memory is ours, but for outputs whose sizes depend on data. */
typedef struct call {
    size_t entry;
    pg_tensor *inputs, *outputs;
    size_t input_count, output_count;
} call;

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static pg_model *open_model(const char *path) {
    pg_model *model;
    pg_error error;
    if (pg_model_open(path, NULL, &model, &error)) fail("%s", error.message);
    return model;
}

static pg_session *open_session(pg_model *model, const arguments *command) {
    const char *kernel_set = getenv("POCKETGRAPH_ISA");
    const pg_session_options options = {
        .size = sizeof options,
        .threads = command->threads,
        .prefer_memory = command->prefer_memory,
        .has_seed = command->seed >= 0,
        .seed = (uint64_t)command->seed,
        .kernel_set = kernel_set && *kernel_set ? kernel_set : NULL,
    };
    pg_session *session;
    pg_error error;
    const pg_status status = pg_session_open(model, &options, &session, &error);
    if (status && options.kernel_set) fail("POCKETGRAPH_ISA is set, and %s", error.message);
    if (status) fail("%s", error.message);
    return session;
}

/* Chooses the entry point, and gives the inputs the types that it takes. The library checks their shapes. */
static call make_call(const pg_model *model, const arguments *command, pg_tensor *inputs) {
    size_t entry = 0;
    pg_error error;
    if (command->entry && pg_model_find_entry(model, command->entry, &entry, &error)) fail("%s", error.message);

    const pg_entry_info *info = pg_model_entry(model, entry);
    if (command->input_count < info->input_count)
        fail("input \"%s\" is missing; the model takes %zu input(s), each as a .npy file, in order",
             pg_model_input(model, entry, command->input_count)->name, info->input_count);
    if (command->input_count > info->input_count)
        fail("the model takes %zu input(s), but was given %zu", info->input_count, command->input_count);
    for (size_t i = 0; i < info->input_count; i++)
        cast_to_input(&inputs[i], pg_model_input(model, entry, i), command->inputs[i]);

    pg_tensor *outputs = allocate(info->output_count, sizeof *outputs);
    return (call){entry, inputs, outputs, info->input_count, info->output_count};
}

/* The outputs' sizes may follow from the inputs', so the library is asked for them. */
static void allocate_outputs(pg_session *session, const call *c) {
    pg_error error;
    if (pg_session_prepare(session, c->entry, c->inputs, c->input_count, c->outputs, c->output_count, &error))
        fail("%s", error.message);
    for (size_t i = 0; i < c->output_count; i++) c->outputs[i].data = allocate(c->outputs[i].bytes, 1);
}

static void run(pg_session *session, const call *c) {
    pg_error error;
    if (pg_session_run(session, c->entry, c->inputs, c->input_count, c->outputs, c->output_count, &error))
        fail("%s", error.message);
}

static int compare_times(const void *first, const void *second) {
    const double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

/* Each run starts from the model's initial state, so that it does the same work as the first. */
static double median_run_ms(pg_session *session, const call *c, size_t count) {
    double *times = allocate(count, sizeof *times);
    for (size_t i = 0; i < count; i++) {
        pg_session_reset(session);
        const double start = now_ms();
        run(session, c);
        times[i] = now_ms() - start;
    }
    qsort(times, count, sizeof *times, compare_times);
    const double median = (times[(count - 1) / 2] + times[count / 2]) / 2;
    free(times);
    return median;
}

static void free_tensors(pg_tensor *tensors, size_t count) {
    for (size_t i = 0; i < count; i++) free(tensors[i].data);
    free(tensors);
}

int main(int word_count, char **words) {
    const arguments command = parse_arguments(word_count, words);
    pg_tensor *inputs = allocate(command.input_count, sizeof *inputs);
    for (size_t i = 0; i < command.input_count; i++) inputs[i] = read_npy(command.inputs[i]);

    const double start = now_ms();
    pg_model *model = open_model(command.model);
    pg_session *session = open_session(model, &command);
    const call c = make_call(model, &command, inputs);
    const bool borrows_outputs = pg_model_entry(model, c.entry)->has_sizes_from_data;
    if (!borrows_outputs) allocate_outputs(session, &c);
    run(session, &c);
    const double load_ms = now_ms() - start;

    save_outputs(&command, c.outputs, c.output_count);
    const char *planned_for = pg_model_describe(model)->planned_for;
    if (*planned_for) note("%s was planned for %s, but all of it ran on the CPU", command.model, planned_for);

    char run_ms[32] = "null";
    if (command.repeat) snprintf(run_ms, sizeof run_ms, "%.6f", median_run_ms(session, &c, (size_t)command.repeat));
    printf("{\"load_ms\": %.6f, \"run_ms\": %s}\n", load_ms, run_ms);

    free_tensors(c.inputs, c.input_count);
    free_tensors(c.outputs, borrows_outputs ? 0 : c.output_count);
    pg_session_close(session);
    pg_model_close(model);
    if (fflush(stdout)) fail("cannot write to standard output");
    return 0;
}
