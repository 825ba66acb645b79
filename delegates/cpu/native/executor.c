#include "executor.h"

#ifdef PG_X86
#include <xmmintrin.h>
#define SUBNORMALS_ARE_ZERO 0x8040
#endif

#define BYTES_BETWEEN_CLOCKS (4 << 20)
#define NANOSECONDS_BETWEEN_SIGNALS 200000000

typedef struct {
    const call *call;
    void *operands[PG_MAX_OPERANDS];
    char *space;
} job;

static void *address(const program *p, const Py_buffer *variables, place at) {
    if (at.buffer < 0) return NULL;
    const Py_buffer *buffer =
        at.buffer < p->variable_count ? &variables[at.buffer] : &p->constants[at.buffer - p->variable_count];
    return (char *)buffer->buf + at.offset;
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
    const call *c = j->call;
    const unsigned mode = c->multiplies ? flush_subnormals() : 0;
    char *space = j->space ? j->space + thread * c->space_bytes : NULL;
    int status = PG_OK;
    for (int32_t task = first; task < end && !status; task++) status = c->kernel(&c->params, j->operands, space, task);
    if (c->multiplies) restore_floats(mode);
    return status;
}

static int do_task(void *context, int32_t task, int thread) { return do_tasks(context, task, task + 1, thread); }

/* A long run takes the GIL back now and then, so that Ctrl-C can end it. A short one never even reads the clock. */
typedef struct {
    PyThreadState *thread;
    int64_t bytes, since;
} signal_watch;

static int is_interrupted(signal_watch *watch, int64_t bytes) {
    if ((watch->bytes += bytes) < BYTES_BETWEEN_CLOCKS) return 0;
    const int64_t now = pg_nanoseconds();
    watch->bytes = 0, watch->since = watch->since ? watch->since : now;
    if (now - watch->since < NANOSECONDS_BETWEEN_SIGNALS) return 0;
    PyEval_RestoreThread(watch->thread);
    const int raised = PyErr_CheckSignals();
    watch->thread = PyEval_SaveThread(), watch->since = now;
    return raised;
}

Py_ssize_t pg_execute(const program *p, pg_pool *pool, const Py_buffer *variables, int64_t *times, int *status) {
    signal_watch watch = {PyEval_SaveThread(), 0, 0};
    const int together = p->any_shared && pg_pool_acquire(pool);
    Py_ssize_t index = 0;
    job j = {0};
    for (; index < p->call_count; index++) {
        const call *c = j.call = &p->calls[index];
        const int64_t start = times ? pg_nanoseconds() : 0;
        j.space = address(p, variables, c->space);
        for (int i = 0; i < c->operand_count; i++) j.operands[i] = address(p, variables, c->operands[i]);
        *status = together && c->shared ? pg_pool_run(pool, do_task, &j, c->tasks) : do_tasks(&j, 0, c->tasks, 0);
        if (times) times[index] = pg_nanoseconds() - start;
        if (!*status && is_interrupted(&watch, c->touched)) *status = PG_INTERRUPTED;
        if (*status) break;
    }
    if (together) pg_pool_release(pool);
    PyEval_RestoreThread(watch.thread);
    return index;
}
