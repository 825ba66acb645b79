/* A job is done when its tasks are, not when every worker has come by, so a worker that is asleep or has lost its core
 * holds nobody up. Workers spin for a moment after a task, since the next layer follows at once, and then sleep. */
#define _POSIX_C_SOURCE 200809L

#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define SPIN_NANOSECONDS 300000
#define SPINS_BETWEEN_YIELDS 256

typedef struct {
    pg_pool *pool;
    pthread_t id;
    int thread;
} worker;

struct pg_pool {
    /* The job. It is written while no task is out, and read only by who has claimed one. */
    pg_task task;
    void *context;
    int32_t tasks;
    /* Tasks are claimed from both ends, so that with two threads each keeps its half of an image from layer to layer.
     */
    atomic_int unclaimed, from_front, from_back, unfinished, status;
    atomic_int sleepers, stopping;
    atomic_long holder; /* The id of the process in which a thread holds the pool, or 0. */
    pid_t process;      /* In which the workers were started, or 0. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int threads, started;
    worker workers[];
};

int64_t pg_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Does tasks until none is left to claim; says whether there were any. */
static int take_tasks(pg_pool *pool, int thread) {
    int worked = 0;
    for (int left = atomic_load(&pool->unclaimed); left > 0;) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        const int32_t task = thread % 2 ? pool->tasks - 1 - atomic_fetch_add(&pool->from_back, 1)
                                        : atomic_fetch_add(&pool->from_front, 1);
        const int status = pool->task(pool->context, task, thread);
        if (status) atomic_store(&pool->status, status);
        atomic_fetch_sub(&pool->unfinished, 1);
        worked = 1, left = atomic_load(&pool->unclaimed);
    }
    return worked;
}

static void sleep_until_work(pg_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    if (!atomic_load(&pool->unclaimed) && !atomic_load(&pool->stopping)) pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_all(pg_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *argument) {
    const worker *self = argument;
    pg_pool *pool = self->pool;
    int64_t idle_since = 0;
    for (unsigned spins = 1; !atomic_load(&pool->stopping); spins++) {
        if (take_tasks(pool, self->thread)) idle_since = 0;
        relax();
        if (spins % SPINS_BETWEEN_YIELDS) continue;
        const int64_t now = pg_nanoseconds();
        if (!idle_since) idle_since = now;
        if (now - idle_since < SPIN_NANOSECONDS) sched_yield();
        else sleep_until_work(pool), idle_since = 0;
    }
    return NULL;
}

/* Workers take no signals, which are the program's to handle. If the system gives fewer threads, the rest do more. */
static void start_workers(pg_pool *pool) {
    pool->process = (pid_t)atomic_load(&pool->holder);
    pool->started = 0;
    atomic_store(&pool->unclaimed, 0);
    atomic_store(&pool->sleepers, 0);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->started < pool->threads - 1; pool->started++) {
        worker *next = &pool->workers[pool->started];
        next->pool = pool, next->thread = pool->started + 1;
        if (pthread_create(&next->id, NULL, work, next)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

pg_pool *pg_pool_create(int threads) {
    pg_pool *pool = calloc(1, sizeof(pg_pool) + (size_t)threads * sizeof(worker));
    if (pool) pool->threads = threads;
    return pool;
}

void pg_pool_destroy(pg_pool *pool) {
    if (pool->process == getpid()) {
        atomic_store(&pool->stopping, 1);
        wake_all(pool);
        for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].id, NULL);
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

int pg_pool_threads(const pg_pool *pool) { return pool->threads; }

/* A holder from another process was a thread of the parent, which a fork does not copy. */
int pg_pool_acquire(pg_pool *pool) {
    const long process = getpid();
    return atomic_exchange(&pool->holder, process) != process;
}

void pg_pool_release(pg_pool *pool) { atomic_store(&pool->holder, 0); }

int pg_pool_run(pg_pool *pool, pg_task task, void *context, int32_t tasks) {
    if (pool->process != atomic_load(&pool->holder)) start_workers(pool);
    pool->task = task, pool->context = context, pool->tasks = tasks;
    atomic_store_explicit(&pool->from_front, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->from_back, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->status, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    atomic_store(&pool->unclaimed, tasks);
    if (atomic_load(&pool->sleepers)) wake_all(pool);
    take_tasks(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) {
        if (spins % SPINS_BETWEEN_YIELDS) relax();
        else sched_yield();
    }
    return atomic_load(&pool->status);
}
