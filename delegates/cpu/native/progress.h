/* What passes between the stretches of an entry point whose sizes depend on data: tensors, and the sizes so far. */
#ifndef PG_PROGRESS_H
#define PG_PROGRESS_H

#include "plan/plan.h"

/* A session has one, for all its entry points. The memory of its tensors only grows. */
typedef struct pg_progress pg_progress;

/* NULL if memory is short. */
pg_progress *pg_new_progress(const pg_model *);
void pg_free_progress(pg_progress *);

/* `head` is the entry point's own plan, and `inputs` has the address of each input of its graph. */
void pg_begin(pg_progress *, const pg_plan *head, char *const *inputs);

const pg_interval *pg_sizes_so_far(const pg_progress *);

/* One for each input of the stretch. */
const pg_tensor *pg_stretch_inputs(pg_progress *, const pg_stretch *);

/* Makes room for the outputs of a stretch's plan, and gives the addresses that it runs on, the arena's first. */
pg_status pg_stretch_memory(pg_progress *, const pg_plan *, char *arena, char *const **memory, pg_error *);

/* After the stretch has run: its counts become sizes. */
pg_status pg_bind_counts(pg_progress *, const pg_stretch *, pg_error *);

/* A constant, an input, or a tensor that has left its stretch. */
pg_tensor pg_tensor_so_far(const pg_progress *, const pg_value *);

#endif
