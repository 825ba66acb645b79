/* How work fails. Decoding and planning can fail almost anywhere, so they jump straight back to `pg_attempt`.
 * All that they allocate belongs to a region or a cache, and so nothing leaks on the way. */
#ifndef PG_FAILURE_H
#define PG_FAILURE_H

#include <setjmp.h>

#include "include/pocketgraph.h"

#ifdef __GNUC__
#define PG_PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))
#else
#define PG_PRINTF(format_at)
#endif

typedef struct {
    jmp_buf jump;
    pg_status status;
    pg_error *error;
    const char *op, *name; /* Of the node at hand, if there is one. A message starts with them. */
} pg_guard;

/* Writes the message, with control characters spelled out, and gives `status` back. */
PG_PRINTF(3) pg_status pg_report(pg_error *, pg_status, const char *format, ...);

/* Calls `work`, and gives the status with which it failed, if it did. */
pg_status pg_attempt(pg_guard *, pg_error *, void (*work)(void *), void *context);

_Noreturn PG_PRINTF(3) void pg_fail(pg_guard *, pg_status, const char *format, ...);

/* For a status whose message has been written. */
_Noreturn void pg_pass_on(pg_guard *, pg_status);

/* Fails with PG_STATUS_BAD_FILE unless the condition holds. */
_Noreturn void pg_fail_as_damaged(pg_guard *, const char *problem);
static inline void pg_expect(pg_guard *guard, bool condition, const char *problem) {
    if (!condition) pg_fail_as_damaged(guard, problem);
}

#endif
