/* What the rules in rules/ work with. A graph is planned in two passes: each node's `infer` checks its types and gives
 * the shapes of its outputs, and then each node's `lower`, or that of its fused group, appends calls. */
#ifndef PG_PLANNER_H
#define PG_PLANNER_H

#include <math.h>

#include "../file/formulas.h"
#include "arrays.h"

/* Code that may not run, or runs again, has a scope of its own, and what it derives serves no other. */
enum { PG_FOLDING = -1 };

/* What is known of a computed tensor. */
typedef struct {
    pg_shape shape;
    bool is_foldable; /* It is small and follows from constants and sizes, so it is computed while planning. */
    pg_array stored;
    struct pg_derived *derived;
} pg_slot;

typedef struct {
    pg_guard guard;
    pg_model *model;
    const pg_entry *entry;
    const pg_target *target;
    pg_tiling tiling;
    pg_plan *plan;
    pg_region temporary;

    pg_interval symbols[PG_MOST_SYMBOLS];
    bool is_misdeclared[PG_MOST_SYMBOLS]; /* Whether a tensor's size is not what its formula in this symbol says. */
    pg_slot *slots;

    const pg_nodes *nodes; /* Those being lowered. */
    int32_t scope, scope_count, steps_made;
    pg_step **next_step;
    char *workspace;
    int64_t workspace_bytes;
} pg_planner;

typedef struct pg_rule {
    const char *op;
    const char *attributes; /* Each with a space after it. */
    int32_t least_inputs, most_inputs, outputs;
    void (*infer)(pg_planner *, const pg_node *);
    void (*lower)(pg_planner *, const pg_node *);
    bool takes_empty_inputs;
} pg_rule;

enum { PG_ANY_NUMBER = INT32_MAX };

#define PG_TEMPORARY(p, count, type) PG_NEW(&(p)->guard, &(p)->temporary, count, type)

static inline bool pg_is(const pg_node *node, const char *op_or_kind) {
    return node && (!strcmp(node->op, op_or_kind) || !strcmp(node->kind, op_or_kind));
}

/* ---- graphs.c ---- */

void pg_infer_graph(pg_planner *, const pg_graph *);
void pg_lower_graph(pg_planner *, const pg_graph *);

/* Names the nodes that the next calls and errors belong to. */
void pg_work_on(pg_planner *, pg_nodes);

/* ---- shapes.c ---- */

/* Unless the condition holds, the node cannot take these tensors: its inputs' sizes do not suit it, or it is damaged.
 */
void pg_check(pg_planner *, bool condition, const char *problem);

/* Unless the condition holds, the node is sound but no kernel computes it. */
void pg_need(pg_planner *, bool condition, const char *lack);

/* Gives each symbol its size, and each input of the entry its shape. */
void pg_bind(pg_planner *, const pg_tensor *inputs);

/* The same for a stretch, whose sizes and shapes are all known. */
void pg_bind_stretch(pg_planner *, const pg_tensor *inputs, const pg_interval *sizes);

/* Gives the plan the largest shape that each output can have, whatever the stretches count. */
void pg_bound_outputs(pg_planner *);

static inline pg_slot *pg_slot_of(const pg_planner *p, const pg_value *computed) { return &p->slots[computed->index]; }
pg_shape pg_shape_of(const pg_planner *, const pg_value *);
static inline pg_shape pg_input_shape(const pg_planner *p, const pg_node *node, int i) {
    return pg_shape_of(p, node->inputs[i]);
}
static inline pg_shape pg_output_shape(const pg_planner *p, const pg_node *node) {
    return pg_shape_of(p, node->outputs[0]);
}

/* One size of a shape. */
int32_t pg_size(pg_planner *, int64_t);

/* Sets the shape of a computed tensor, which must stand for numbers of `real_type`. */
void pg_give(pg_planner *, const pg_value *, int real_type, pg_shape);
pg_shape pg_broadcast_shapes(pg_planner *, pg_shape, pg_shape);

/* The real type that the inputs from `first` up to `end` share. */
int pg_common_type(pg_planner *, const pg_node *, int first, int end);
void pg_check_floats(pg_planner *, const pg_node *);
void pg_check_shape(pg_planner *, const pg_value *, pg_shape);

/* ---- attributes.c. One that a node leaves out has the default that is given here. ---- */

typedef struct {
    double low, high;
} pg_bounds;

#define PG_UNBOUNDED ((pg_bounds){-INFINITY, INFINITY})
static inline bool pg_is_unbounded(pg_bounds b) { return b.low == -INFINITY && b.high == INFINITY; }

const pg_attribute *pg_attribute_of(const pg_node *, const char *name);
int64_t pg_integer_attribute(pg_planner *, const pg_node *, const char *name, int64_t otherwise);
void pg_integer_attributes(pg_planner *, const pg_node *, const char *name, int count, int64_t otherwise, int64_t *to);
double pg_float_attribute(pg_planner *, const pg_node *, const char *name, double otherwise);
pg_bounds pg_bounds_attribute(pg_planner *, const pg_node *, const char *name);

/* A list of up to PG_MAX_RANK sizes or axes. */
pg_shape pg_shape_attribute(pg_planner *, const pg_node *, const char *name);
int pg_axis_attribute(pg_planner *, const pg_node *, int rank);

/* The position of `word` among `words`, which each have a space after them; -1 if it is not there. */
int pg_find_word(const char *words, const char *word);

/* The position of the attribute's text among `choices`, whose first is the default. */
int pg_choice_attribute(pg_planner *, const pg_node *, const char *name, const char *choices);

/* ---- tensors.c: where values lie, and in which forms ---- */

pg_array pg_new_array(pg_planner *, int type, pg_shape);

/* A constant that the plan owns. The caller fills `*data`, which is cleared. */
pg_array pg_new_constant(pg_planner *, int type, pg_shape, void *data_address);
pg_array pg_scalar_constant(pg_planner *, int type, const void *number);

/* Of memory that outlives the plan. */
pg_array pg_constant_at(pg_planner *, const void *data, int type, pg_shape);
pg_array pg_cached_bytes(pg_planner *, const pg_cached *);

/* The value as it is stored, and the numbers that it stands for, each with any strides. */
pg_array pg_stored_array(pg_planner *, const pg_value *);
pg_array pg_real_array(pg_planner *, const pg_value *);

/* From how `like` is stored to the numbers, and back. */
pg_array pg_widened(pg_planner *, pg_array, const pg_value *like);
pg_array pg_narrowed(pg_planner *, pg_array, const pg_value *like);

void pg_define(pg_planner *, const pg_value *, pg_array);

/* Stores these numbers as the value, quantizing them if it is quantized. */
void pg_define_real(pg_planner *, const pg_value *, pg_array);

/* A new dense array that is the value. */
pg_array pg_result(pg_planner *, const pg_value *);

/* Where a kernel whose pixels may lie apart should write the value: in the concatenation that it is for. */
pg_array pg_destination(pg_planner *, const pg_value *);

pg_array pg_dense(pg_planner *, pg_array);

/* Two arrays that hold a form of a computed value which several nodes may read. They have no buffers at first. */
enum { PG_REAL_FORM = -1, PG_BLOCKS_FORM = -2 };
pg_array *pg_derived_form(pg_planner *, const pg_value *, int64_t form);

/* ---- calls.c ---- */

typedef struct {
    int kernel;
    const void *params;
    pg_array operands[PG_MAX_OPERANDS];
    double cycles; /* A guess for the whole call. */
    pg_buffer *reusable[PG_MOST_REUSABLE];
} pg_call;

void pg_emit(pg_planner *, const pg_call *);

/* A step that is no call. It takes its place in the plan with `pg_append`. */
pg_step *pg_new_step(pg_planner *, pg_step_kind, const pg_step *target, pg_array operand);
void pg_append(pg_planner *, pg_step *);

/* For a kernel that reads each element of these operands just before it writes that of the output. */
void pg_allow_reuse(pg_call *, int first_operand, int count);

/* How many of `count` things, which take `cycles` each, make a task. */
int32_t pg_task_share(const pg_planner *, int64_t count, double cycles, int multiple);

/* Tasks of whole lines, which take `cycles` each. */
pg_split pg_split_lines(const pg_planner *, int32_t images, int32_t lines, double cycles);

/* An elementwise kernel, whose parameters start with a `pg_walk`. */
typedef struct {
    int kernel;
    void *params;
    int input_count;
    pg_array inputs[3], table;
    double cycles; /* A guess for one element. */
} pg_elementwise;

/* Into `out`, whose shape the inputs have. */
void pg_emit_walk(pg_planner *, const pg_elementwise *, pg_array out);

/* The dense result, for inputs that broadcast. */
pg_array pg_map(pg_planner *, pg_elementwise, int type);

void pg_copy_into(pg_planner *, pg_array from, pg_array to);
pg_array pg_cast(pg_planner *, pg_array, int type);
pg_array pg_rescaled(pg_planner *, pg_array, int type, int32_t in_zero_point, float multiplier, int32_t zero_point);

/* A function of two floats or two plain integers, such as PG_ADD. */
pg_array pg_combine(pg_planner *, int op, pg_array, pg_array, pg_bounds clamp);

/* ---- arena.c ---- */

/* Gives each buffer of the arena its position. */
void pg_place_buffers(pg_planner *);

#endif
