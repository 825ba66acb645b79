/* Runs a plan. It allocates nothing, and checks nothing but the data: the planner has checked every call. */
#ifndef PG_EXECUTOR_H
#define PG_EXECUTOR_H

#include "plan/plan.h"
#include "pool.h"

typedef struct {
    pg_pool *pool; /* Of as many threads as the plan was made for. If another run has it, this one goes alone. */
    bool (*is_cancelled)(void *context);
    void *context;
    int64_t *nanoseconds; /* If not NULL, each step's time is added here. */
} pg_execution;

/* `memory` has an address for each home of a buffer, from PG_ARENA on. */
pg_status pg_execute(const pg_plan *, char *const *memory, const pg_execution *, pg_error *);

/* On the threads of `pool`, which the caller has acquired, or with NULL on its own. */
pg_status pg_run_call(const pg_step *, char *const *memory, pg_pool *, pg_error *);

#endif
