/* A plan: an entry point at given sizes, as a flat list of kernel calls and jumps on buffers.
 * The executor runs it, and the C export prints it. */
#ifndef PG_PLAN_H
#define PG_PLAN_H

#include "../extents.h"
#include "../file/formulas.h"
#include "../sets.h"

/* The facts of a header in isa/ that planning follows from. */
typedef struct {
    char name[12];
    pg_tiling tiling;
    int dot_offset; /* What is added to activations for the dot-product instruction. */
    bool has_half_arithmetic;
} pg_set_facts;

/* The sets of every processor, by index; NULL after the last. */
const pg_set_facts *pg_known_set(int index);

/* What a plan is made for. The C export plans for other processors than its own, so this only describes one. */
typedef struct {
    pg_set_facts set;
    const pg_kernel_set *kernels; /* NULL if the plan is not to run here. */
    int threads;
    int shares;            /* Even tasks that keep those busy: as many, or more if their cores are unequal. */
    int64_t cache_bytes;   /* One core's second-level cache. Strips and chunks are sized by it. */
    int64_t shared_cycles; /* Below about this much work, handing out tasks costs more than it saves. */
    bool prefer_memory;    /* No algorithm whose weights are larger than the file's. */
    bool lean;             /* Int8 layers take little memory and code rather than little time, for a microcontroller. */
} pg_target;

/* For one thread of this processor. Without a name, its fastest kernel set. */
pg_status pg_host_target(const char *kernel_set, pg_target *, pg_error *);

/* For any processor that has this kernel set; false if there is no such set. */
bool pg_foreign_target(const char *kernel_set, pg_target *);

/* The extra axis is for the planner's own views. */
typedef struct {
    int32_t rank, at[PG_MAX_RANK + 1];
} pg_shape;

/* The memory that a run brings is numbered: the arena, then the graph's inputs, then its outputs. */
enum { PG_CONSTANT = -1, PG_ARENA = 0, PG_FIRST_INPUT = 1 };

typedef struct pg_buffer {
    int32_t home;
    int64_t bytes;
    int64_t position; /* In the arena. */
    const char *data; /* A constant's. */

    int32_t first, last;     /* The steps that use it, counted from 1. */
    struct pg_buffer *owner; /* Whose place it takes, if it is written over an input that has died. */

    /* Only while planning. */
    struct pg_dense_copy *dense_copies;
    const pg_node *carrier; /* The loop that carries it from trip to trip. */
} pg_buffer;

typedef struct {
    pg_buffer *buffer; /* NULL for an operand that a call does not use. */
    int64_t offset;
} pg_place;

/* The first operand of PG_JUMP_UNLESS is a bool, and that of the two after it an int64 counter. */
typedef enum { PG_CALL, PG_LABEL, PG_JUMP, PG_JUMP_UNLESS, PG_START_LOOP, PG_COUNT_TRIP } pg_step_kind;

#define PG_MOST_FUSED_NODES 15
#define PG_MOST_REUSABLE 3

typedef struct {
    int count;
    const pg_node *at[PG_MOST_FUSED_NODES];
} pg_nodes;

typedef struct pg_step {
    struct pg_step *next;
    pg_step_kind kind;
    int32_t number; /* From 1. */

    pg_kernel run;
    const void *params;
    int32_t tasks;
    bool is_shared;  /* Whether there is enough work for threads to share. */
    bool multiplies; /* Whether it is a matrix product, which runs with subnormal numbers as zero. */
    int kernel, operand_count;
    pg_place operands[PG_MAX_OPERANDS], space;
    int64_t space_bytes; /* For each thread. */

    const struct pg_step *target;          /* Of a jump. */
    const pg_nodes *nodes;                 /* Those that it computes, or helps to. */
    pg_buffer *reusable[PG_MOST_REUSABLE]; /* Inputs whose memory may be the output's, if nothing reads them later. */
} pg_step;

typedef struct {
    pg_region region;
    const pg_entry *entry;
    pg_step *steps;
    int32_t step_count;
    int threads;    /* 0 if the plan is not to run here. */
    bool is_shared; /* Whether any step is. */
    int64_t arena_bytes, max_loop_trips;
    pg_shape *inputs, *outputs; /* Of the entry's graph, states included. */
    bool *is_in_place;          /* For each of those outputs: whether it is a state that is changed where it lies. */
    pg_interval *sizes;         /* Of its symbols. */
    bool *depends_on;           /* For each symbol, whether an attribute holds it. */
} pg_plan;

/* Gives each node its rule. It fails for an op, a kind or an attribute that this release does not know. */
void pg_find_rules(pg_guard *, const pg_graph *);

/* The ops that have rules, by index; NULL after the last. */
const char *pg_op_name(int index);

/* There is a tensor for each of the entry's own inputs, of which only the shape is read. `sizes` is NULL, but for a
 * stretch. The plan of an entry that has stretches has no steps, and the shapes of its outputs are bounds. */
pg_status pg_make_plan(pg_model *, const pg_entry *, const pg_tensor *inputs, const pg_interval *sizes,
                       const pg_target *, pg_plan **, pg_error *);
void pg_free_plan(pg_plan *);

static inline int64_t pg_elements(const pg_shape *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) count *= shape->at[axis];
    return count;
}

#endif
