/* Binding symbols to the inputs' sizes, and what the rules' `infer` functions share. */
#include <stdio.h>

#include "planner.h"

#define SHAPE_TEXT_BYTES 160

void pg_check(pg_planner *p, bool condition, const char *problem) {
    if (condition) return;
    if (!p->entry->symbol_count) pg_fail_as_damaged(&p->guard, problem);
    pg_fail(&p->guard, PG_STATUS_BAD_ARGUMENT, "at these sizes %s; change the inputs' sizes", problem);
}

void pg_need(pg_planner *p, bool condition, const char *lack) {
    if (!condition) pg_fail(&p->guard, PG_STATUS_UNSUPPORTED, "no kernel takes it, as %s; run it from Python", lack);
}

pg_shape pg_shape_of(const pg_planner *p, const pg_value *value) {
    if (!value->data) return pg_slot_of(p, value)->shape;
    pg_shape shape = {.rank = value->shape.count};
    for (int axis = 0; axis < shape.rank; axis++) shape.at[axis] = (int32_t)value->shape.numbers[axis];
    return shape;
}

int32_t pg_size(pg_planner *p, int64_t size) {
    pg_check(p, size >= 0, "a size is negative");
    pg_need(p, size <= PG_MOST_ELEMENTS, "a tensor has more than 2**31 elements");
    return (int32_t)size;
}

/* A broadcast can make a size other than its formula says. Later formulas in those symbols would then be wrong. */
static void compare_with_declared(pg_planner *p, const pg_value *value, const pg_shape *shape) {
    const pg_sizes *declared = &value->shape;
    pg_expect(&p->guard, declared->count == shape->rank, "a tensor has another rank than its op gives");
    for (int axis = 0; axis < shape->rank; axis++) {
        const char *formula = declared->formulas ? declared->formulas[axis] : "";
        if (!*formula)
            pg_check(p, declared->numbers[axis] == shape->at[axis], "a tensor has another shape than is stated");
        else if (pg_evaluate(&p->guard, p->entry, formula, p->symbols, NULL).low != shape->at[axis])
            pg_evaluate(&p->guard, p->entry, formula, p->symbols, p->is_misdeclared);
    }
}

void pg_give(pg_planner *p, const pg_value *value, int real_type, pg_shape shape) {
    pg_expect(&p->guard, pg_real_type(value) == real_type, "a tensor has another type than its op gives");
    compare_with_declared(p, value, &shape);
    double bytes = (double)pg_type_size(value->type);
    for (int axis = 0; axis < shape.rank; axis++) bytes *= (double)pg_max(shape.at[axis], 1);
    if (bytes > (double)p->model->options.max_tensor_bytes)
        pg_fail(
            &p->guard, PG_STATUS_OVER_LIMIT,
            "the tensor \"%.160s\" has %.0f bytes, over the limit of %lld; if that is meant, raise max_tensor_bytes",
            value->name, bytes, (long long)p->model->options.max_tensor_bytes);
    pg_need(p, bytes <= (double)(PG_MOST_ELEMENTS * pg_type_size(value->type)),
            "a tensor has more than 2**31 elements");
    pg_slot_of(p, value)->shape = shape;
}

pg_shape pg_broadcast_shapes(pg_planner *p, pg_shape a, pg_shape b) {
    pg_shape result = a.rank >= b.rank ? a : b;
    const pg_shape *other = a.rank >= b.rank ? &b : &a;
    for (int axis = 0; axis < other->rank; axis++) {
        int32_t *size = &result.at[axis + result.rank - other->rank];
        pg_check(p, *size == other->at[axis] || *size == 1 || other->at[axis] == 1, "its inputs do not broadcast");
        if (*size == 1) *size = other->at[axis];
    }
    return result;
}

int pg_common_type(pg_planner *p, const pg_node *node, int first, int end) {
    const int type = pg_real_type(node->inputs[first]);
    for (int i = first; i < end; i++)
        pg_expect(&p->guard, pg_real_type(node->inputs[i]) == type, "a node's inputs mix types");
    return type;
}

void pg_check_floats(pg_planner *p, const pg_node *node) {
    pg_expect(&p->guard, pg_common_type(p, node, 0, node->input_count) == PG_F32, "a node's inputs are no floats");
}

void pg_check_shape(pg_planner *p, const pg_value *value, pg_shape expected) {
    const pg_shape shape = pg_shape_of(p, value);
    pg_check(p, pg_same_shape(&shape, &expected), "its inputs' shapes do not fit together");
}

/* ---- Binding ---- */

/* As in "(1, length, 384)". `names` may be NULL. */
static void write_shape(char text[SHAPE_TEXT_BYTES], int32_t rank, const int64_t *sizes, const char *const *names) {
    pg_error so_far = {""};
    for (int32_t axis = 0; axis < rank; axis++) {
        const char *comma = axis ? ", " : "";
        if (names && names[axis]) pg_report(&so_far, PG_STATUS_OK, "%s%s%s", so_far.message, comma, names[axis]);
        else pg_report(&so_far, PG_STATUS_OK, "%s%s%lld", so_far.message, comma, (long long)sizes[axis]);
    }
    snprintf(text, SHAPE_TEXT_BYTES, "(%.150s)", so_far.message);
}

_Noreturn static void fail_to_bind(pg_planner *p, const pg_tensor_info *input, const pg_tensor *given) {
    char has[SHAPE_TEXT_BYTES], takes[SHAPE_TEXT_BYTES];
    write_shape(has, (int32_t)pg_clamp(given->rank, 0, PG_MAX_RANK), given->shape, NULL);
    write_shape(takes, input->rank, input->shape, input->size_names);
    pg_fail(&p->guard, PG_STATUS_BAD_ARGUMENT,
            "input \"%.80s\" has shape %s, but the model takes %s; change the input, or convert with another "
            "--input-shape",
            input->name, has, takes);
}

static int64_t value_with(pg_planner *p, const char *formula, int32_t symbol, int64_t size) {
    p->symbols[symbol] = (pg_interval){size, size};
    return pg_evaluate(&p->guard, p->entry, formula, p->symbols, NULL).low;
}

/* Solves for the one symbol of a formula that has no size yet, as if the formula were linear in it. */
static bool solve(pg_planner *p, const pg_tensor_info *input, const char *formula, int64_t size, bool *is_bound) {
    bool uses[PG_MOST_SYMBOLS] = {0};
    pg_evaluate(&p->guard, p->entry, formula, p->symbols, uses);
    int32_t unknown = 0, unknown_count = 0;
    for (int32_t i = 0; i < p->entry->symbol_count; i++) {
        if (!uses[i] || is_bound[i]) continue;
        unknown = i;
        unknown_count++;
    }
    if (unknown_count != 1) return false;

    const int64_t offset = value_with(p, formula, unknown, 0), slope = value_with(p, formula, unknown, 1) - offset;
    const int64_t solution = (size - offset) / (slope ? slope : 1);
    const pg_symbol *symbol = &p->entry->symbols[unknown];
    if (solution < symbol->low || solution > symbol->high)
        pg_fail(&p->guard, PG_STATUS_BAD_ARGUMENT,
                "input \"%.160s\" has %.80s = %lld, but the model takes %lld to %lld; convert it with other bounds in "
                "--input-shape",
                input->name, symbol->name, (long long)solution, (long long)symbol->low, (long long)symbol->high);
    p->symbols[unknown] = (pg_interval){solution, solution};
    is_bound[unknown] = true;
    return true;
}

/* A size that is just a symbol settles it beyond doubt, so those go first. */
static bool solve_some(pg_planner *p, const pg_tensor *inputs, bool only_plain, bool *is_bound) {
    bool solved = false;
    for (size_t i = 0; i < p->entry->info.input_count; i++) {
        const pg_tensor_info *input = &p->entry->inputs[i];
        for (int32_t axis = 0; axis < input->rank; axis++) {
            const char *formula = input->size_names[axis];
            if (formula && !(only_plain && strpbrk(formula, "+-*/(")))
                solved |= solve(p, input, formula, inputs[i].shape[axis], is_bound);
        }
    }
    return solved;
}

void pg_bind(pg_planner *p, const pg_tensor *inputs) {
    const pg_entry *entry = p->entry;
    for (size_t i = 0; i < entry->info.input_count; i++) {
        bool is_shape = inputs[i].rank == entry->inputs[i].rank;
        for (int32_t axis = 0; is_shape && axis < inputs[i].rank; axis++)
            is_shape = inputs[i].shape[axis] >= 0 && inputs[i].shape[axis] < 1LL << 61;
        if (!is_shape) fail_to_bind(p, &entry->inputs[i], &inputs[i]);
    }

    bool is_bound[PG_MOST_SYMBOLS] = {0};
    solve_some(p, inputs, true, is_bound);
    while (solve_some(p, inputs, false, is_bound)) continue;
    for (int32_t i = 0; i < entry->symbol_count; i++)
        if (!is_bound[i] && !entry->symbols[i].is_counted)
            pg_fail(&p->guard, PG_STATUS_UNSUPPORTED, "no input gives the size %.80s; fix it with --input-shape",
                    entry->symbols[i].name);

    for (int32_t i = 0; i < entry->graph->input_count; i++) {
        const pg_value *value = entry->graph->inputs[i];
        pg_shape shape = {.rank = value->shape.count};
        for (int32_t axis = 0; axis < shape.rank; axis++) {
            const char *formula = value->shape.formulas ? value->shape.formulas[axis] : "";
            const int64_t size =
                *formula ? pg_evaluate(&p->guard, entry, formula, p->symbols, NULL).low : value->shape.numbers[axis];
            if ((size_t)i < entry->info.input_count && size != inputs[i].shape[axis])
                fail_to_bind(p, &entry->inputs[i], &inputs[i]);
            shape.at[axis] = pg_size(p, size);
        }
        pg_give(p, value, pg_real_type(value), shape);
    }
}

void pg_bind_stretch(pg_planner *p, const pg_tensor *inputs, const pg_interval *sizes) {
    memcpy(p->symbols, sizes, (size_t)p->entry->symbol_count * sizeof *sizes);
    for (int32_t i = 0; i < p->entry->graph->input_count; i++) {
        const pg_value *value = p->entry->graph->inputs[i];
        pg_shape shape = {.rank = inputs[i].rank};
        for (int32_t axis = 0; axis < shape.rank; axis++) shape.at[axis] = pg_size(p, inputs[i].shape[axis]);
        pg_give(p, value, pg_real_type(value), shape);
    }
}

void pg_bound_outputs(pg_planner *p) {
    const pg_entry *entry = p->entry;
    for (const pg_stretch *stretch = entry->stretches; stretch < entry->stretches + entry->stretch_count; stretch++)
        for (const pg_binder *each = stretch->binders; each < stretch->binders + stretch->binder_count; each++)
            p->symbols[each->symbol] = (pg_interval){0, pg_most_of(&p->guard, entry, each, p->symbols)};
    for (int32_t i = 0; i < entry->graph->output_count; i++) {
        const pg_sizes *declared = &entry->graph->outputs[i]->shape;
        p->plan->outputs[i].rank = declared->count;
        for (int32_t axis = 0; axis < declared->count; axis++) {
            const char *formula = declared->formulas ? declared->formulas[axis] : "";
            const int64_t most =
                *formula ? pg_evaluate(&p->guard, entry, formula, p->symbols, NULL).high : declared->numbers[axis];
            p->plan->outputs[i].at[axis] = (int32_t)pg_clamp(most, 0, PG_MOST_ELEMENTS);
        }
    }
}
