/* What the Python extension needs of a session beyond the public header. */
#ifndef PG_SESSION_H
#define PG_SESSION_H

#include "include/pocketgraph.h"

#define PG_MOST_THREADS 256

/* The present contents of one of the model's states. */
const void *pg_session_state(const pg_session *, int32_t state);

#endif
