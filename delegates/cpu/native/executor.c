#include "executor.h"

#ifdef PG_X86
#include <xmmintrin.h>
#define SUBNORMALS_ARE_ZERO 0x8040
#endif

typedef struct {
    const pg_step *step;
    void *const *operands;
    char *space;
} job;

static char *address(pg_place place, char *const *memory) {
    const pg_buffer *buffer = place.buffer;
    if (!buffer) return NULL;
    return (buffer->home == PG_CONSTANT ? (char *)buffer->data : memory[buffer->home] + buffer->position) +
           place.offset;
}

/* On x86 a subnormal operand costs a hundred cycles, and dead channels are full of them. So matrix products take them
 * as zero. This gives the thread's mode before, for `restore_floats`. */
static unsigned flush_subnormals(void) {
#ifdef PG_X86
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | SUBNORMALS_ARE_ZERO);
    return mode;
#else
    return 0;
#endif
}

static void restore_floats(unsigned mode) {
#ifdef PG_X86
    _mm_setcsr(mode);
#endif
    (void)mode;
}

static int do_tasks(const job *j, int32_t first, int32_t end, int thread) {
    const pg_step *step = j->step;
    const unsigned mode = step->multiplies ? flush_subnormals() : 0;
    char *space = j->space ? j->space + thread * step->space_bytes : NULL;
    int outcome = PG_OK;
    for (int32_t task = first; task < end && !outcome; task++)
        outcome = step->run(step->params, j->operands, space, task);
    if (step->multiplies) restore_floats(mode);
    return outcome;
}

static int do_task(void *context, int32_t task, int thread) { return do_tasks(context, task, task + 1, thread); }

static void describe_bad_index(const pg_step *step, const pg_node *node, pg_error *problem) {
    const pg_gather *gather = step->kernel == PG_KERNEL_gather ? step->params : NULL;
    const pg_scatter *scatter = step->kernel == PG_KERNEL_scatter ? step->params : NULL;
    pg_report(problem, PG_STATUS_OK, "an index in the tensor \"%.160s\" is out of range",
              node->inputs[node->input_count > 1]->name);
    for (int axis = 0; axis < (gather ? gather->depth : scatter ? scatter->depth : 0); axis++)
        pg_report(problem, PG_STATUS_OK, "%s %s %d", problem->message, axis ? "by" : "for an axis of",
                  gather ? gather->sizes[axis] : scatter->sizes[axis]);
}

static pg_status report_bad_data(const pg_step *step, int outcome, pg_error *error) {
    const pg_node *node = step->nodes->at[step->nodes->count - 1];
    pg_error problem = {"an integer is divided by zero"};
    if (outcome == PG_BAD_INDEX) describe_bad_index(step, node, &problem);
    if (outcome == PG_OUTSIDE_CACHE)
        pg_report(&problem, PG_STATUS_OK, "its positions lie outside the cache, which may be full");
    if (outcome == PG_NOT_A_NUMBER) {
        const pg_value *culprit = node->inputs[0];
        for (int32_t i = node->input_count - 1; i >= 0; i--)
            if (node->inputs[i]->type == PG_F32) culprit = node->inputs[i];
        pg_report(&problem, PG_STATUS_OK, "the tensor \"%.160s\" holds NaN, which %s cannot", culprit->name,
                  pg_type_name(pg_public_type(node->outputs[0]->type)));
    }
    return pg_report(error, PG_STATUS_BAD_DATA, "%.40s \"%.160s\": %s; check the inputs", node->kind, node->name,
                     problem.message);
}

pg_status pg_run_call(const pg_step *step, char *const *memory, pg_pool *pool, pg_error *error) {
    void *operands[PG_MAX_OPERANDS];
    PG_UNROLL for (int i = 0; i < PG_MAX_OPERANDS; i++)
        operands[i] = i < step->operand_count ? address(step->operands[i], memory) : NULL;
    job j = {step, operands, address(step->space, memory)};
    const int outcome =
        pool && step->is_shared ? pg_pool_run(pool, do_task, &j, step->tasks) : do_tasks(&j, 0, step->tasks, 0);
    return outcome ? report_bad_data(step, outcome, error) : PG_STATUS_OK;
}

static pg_status count_trip(const pg_plan *plan, const pg_step *step, int64_t *trips, pg_error *error) {
    if (++*trips <= plan->max_loop_trips) return PG_STATUS_OK;
    return pg_report(
        error, PG_STATUS_OVER_LIMIT,
        "while \"%.160s\": the loop has passed the limit of %lld trips; if that is meant, raise max_loop_trips",
        step->nodes->at[0]->name, (long long)plan->max_loop_trips);
}

pg_status pg_execute(const pg_plan *plan, char *const *memory, const pg_execution *how, pg_error *error) {
    pg_pool *const pool = plan->is_shared && pg_pool_acquire(how->pool) ? how->pool : NULL;
    pg_status status = PG_STATUS_OK;
    for (const pg_step *step = plan->steps; step && !status; step = step->next) {
        if (how->is_cancelled && how->is_cancelled(how->context)) {
            status = pg_report(error, PG_STATUS_CANCELLED, "the run was cancelled");
            break;
        }
        const int64_t start = how->nanoseconds ? pg_nanoseconds() : 0;
        void *const first = step->kind == PG_CALL ? NULL : address(step->operands[0], memory);
        switch (step->kind) {
        case PG_CALL: status = pg_run_call(step, memory, pool, error); break;
        case PG_LABEL: break;
        case PG_JUMP: step = step->target; break;
        case PG_JUMP_UNLESS: step = *(const char *)first ? step : step->target; break;
        case PG_START_LOOP: *(int64_t *)first = 0; break;
        case PG_COUNT_TRIP: status = count_trip(plan, step, first, error); break;
        }
        if (how->nanoseconds) how->nanoseconds[step->number - 1] += pg_nanoseconds() - start;
    }
    if (pool) pg_pool_release(pool);
    return status;
}
