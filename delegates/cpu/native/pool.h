/* A pool of threads that share the tasks of one job at a time with the thread that calls. */
#ifndef PG_POOL_H
#define PG_POOL_H

#include <stdint.h>

typedef struct pg_pool pg_pool;

/* Does one task, and gives zero or what went wrong. `thread` is below the pool's size, and 0 for the caller. */
typedef int (*pg_task)(void *context, int32_t task, int thread);

/* NULL if memory is short. Workers start with the first job, so a model that is too small to share never has any. */
pg_pool *pg_pool_create(int threads);
void pg_pool_destroy(pg_pool *);
int pg_pool_threads(const pg_pool *);

/* Takes the pool for a series of jobs; gives 0 if another thread has it. In a forked child it starts afresh. */
int pg_pool_acquire(pg_pool *);
void pg_pool_release(pg_pool *);

/* Runs all tasks, and gives the status of one that failed, if any did. */
int pg_pool_run(pg_pool *, pg_task, void *context, int32_t tasks);

int64_t pg_nanoseconds(void);

#endif
