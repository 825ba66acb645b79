/* Appending calls, each of which is held against its extents, and the calls that many rules share. */
#include "../executor.h"
#include "planner.h"

/* A copy runs along a longer axis than this instead, if it has one. */
#define SHORTEST_ROW 5
#define SPARE_STEPS (1 << 16)
#define STEPS_PER_NODE 1100 /* A transposed convolution has up to 1,024 phases. */

static pg_place place_of(const pg_array *x) { return (pg_place){x->buffer, x->start * pg_type_size(x->type)}; }

pg_step *pg_new_step(pg_planner *p, pg_step_kind kind, const pg_step *target, pg_array operand) {
    const int64_t most = pg_min(SPARE_STEPS + (int64_t)STEPS_PER_NODE * p->entry->node_count, INT32_MAX - 1);
    pg_need(p, ++p->steps_made <= most, "it would take too many calls");
    pg_step *step = PG_NEW(&p->guard, &p->plan->region, 1, pg_step);
    step->kind = kind;
    step->target = target;
    step->nodes = p->nodes;
    step->operands[0] = place_of(&operand);
    step->operand_count = operand.buffer != NULL;
    return step;
}

void pg_append(pg_planner *p, pg_step *step) {
    step->number = ++p->plan->step_count;
    *p->next_step = step;
    p->next_step = &step->next;
    p->plan->is_shared |= step->is_shared;
}

static bool is_writable(const pg_planner *p, const pg_buffer *buffer) {
    if (p->scope == PG_FOLDING) return buffer->home == PG_CONSTANT;
    return buffer->home == PG_ARENA || buffer->home >= PG_FIRST_INPUT + p->entry->graph->input_count;
}

/* The wall between a file and memory: no call is kept that could reach outside a buffer, or change an input. */
static void check_operand(pg_planner *p, pg_place place, int64_t extent, bool is_written) {
    const bool fits =
        place.buffer ? place.offset >= 0 && extent >= 0 && extent <= place.buffer->bytes - place.offset : extent == 0;
    pg_expect(&p->guard, fits, "a kernel would reach outside a tensor");
    if (!place.buffer) return;
    pg_expect(&p->guard, !is_written || is_writable(p, place.buffer), "a kernel would write to an input");
    pg_expect(&p->guard, p->scope != PG_FOLDING || place.buffer->home == PG_CONSTANT, "a constant has no data");
}

static pg_place working_space(pg_planner *p, int64_t bytes, int threads) {
    if (!bytes) return (pg_place){0};
    if (bytes > pg_max(p->model->options.max_tensor_bytes, 1 << 24))
        pg_fail(&p->guard, PG_STATUS_OVER_LIMIT,
                "it needs %lld bytes of working space; if that is meant, raise max_tensor_bytes", (long long)bytes);
    pg_buffer *buffer = PG_NEW(&p->guard, &p->plan->region, 1, pg_buffer);
    *buffer = (pg_buffer){.home = PG_ARENA, .bytes = bytes * threads};
    return (pg_place){buffer, 0};
}

static void run_at_once(pg_planner *p, const pg_step *step) {
    char *space = pg_allocate(&p->guard, &p->temporary, step->space_bytes + PG_CACHE_LINE, 1);
    char *const arena = space + (-(uintptr_t)space & (PG_CACHE_LINE - 1));
    const pg_status status = pg_run_call(step, &arena, NULL, p->guard.error);
    if (status) pg_pass_on(&p->guard, status);
}

void pg_emit(pg_planner *p, const pg_call *call) {
    pg_extents extents;
    pg_need(p, pg_find_extents(call->kernel, call->params, p->tiling, &extents), "its sizes are beyond the kernel's");

    pg_step *step = pg_new_step(p, PG_CALL, NULL, PG_NO_ARRAY);
    const size_t params_bytes = pg_params_bytes(call->kernel);
    step->params = memcpy(pg_allocate(&p->guard, &p->plan->region, 1, params_bytes), call->params, params_bytes);
    step->kernel = call->kernel;
    step->run = p->target->kernels ? pg_kernel_of(p->target->kernels, call->kernel) : NULL;
    step->tasks = (int32_t)extents.tasks;
    step->multiplies = extents.multiplies;
    step->is_shared = p->target->threads > 1 && step->tasks > 1 && call->cycles >= (double)p->target->shared_cycles &&
                      p->scope != PG_FOLDING;
    step->space_bytes = extents.space;
    step->space = working_space(p, extents.space, step->is_shared ? p->target->threads : 1);
    memcpy(step->reusable, call->reusable, sizeof step->reusable);
    for (int i = 0; i < PG_MAX_OPERANDS; i++) {
        step->operands[i] = place_of(&call->operands[i]);
        check_operand(p, step->operands[i], extents.operands[i], extents.written >> i & 1);
        if (step->operands[i].buffer) step->operand_count = i + 1;
    }
    if (p->scope == PG_FOLDING) run_at_once(p, step);
    else pg_append(p, step);
}

void pg_allow_reuse(pg_call *call, int first_operand, int count) {
    const pg_array *out = &call->operands[0];
    if (!pg_fills_buffer(out)) return;
    for (int i = 0; i < count; i++) {
        pg_buffer *buffer = call->operands[first_operand + i].buffer;
        bool is_read_in_step = buffer != NULL;
        for (int j = 1; is_read_in_step && j < PG_MAX_OPERANDS; j++) {
            const pg_array *x = &call->operands[j];
            if (x->buffer != buffer) continue;
            is_read_in_step = j >= first_operand && j < first_operand + count && pg_fills_buffer(x) &&
                              pg_count(x) == pg_count(out) && pg_type_size(x->type) == pg_type_size(out->type);
        }
        call->reusable[i] = is_read_in_step ? buffer : NULL;
    }
}

int32_t pg_task_share(const pg_planner *p, int64_t count, double cycles, int multiple) {
    const pg_target *target = p->target;
    if (target->threads > 1 && (double)count * cycles >= (double)target->shared_cycles)
        count = pg_min(pg_round_up(pg_divide_up(count, 2 * target->shares), multiple), count);
    return (int32_t)pg_min(count, INT32_MAX);
}

pg_split pg_split_lines(const pg_planner *p, int32_t images, int32_t lines, double cycles) {
    return (pg_split){images, (int32_t)pg_min(pg_task_share(p, (int64_t)images * lines, cycles, 1), lines), 1};
}

/* ---- Elementwise kernels ---- */

static void lengthen_rows(pg_array *arrays, int count) {
    const pg_shape shape = arrays[0].shape;
    if (pg_last_size(&shape) >= SHORTEST_ROW) return;
    int axis = shape.rank - 1;
    while (axis >= 0 && shape.at[axis] <= SHORTEST_ROW) axis--;
    for (int i = 0; axis >= 0 && i < count; i++) arrays[i] = pg_swapped(arrays[i], axis, shape.rank - 1);
}

/* `copy` transposes words in blocks if the input runs along the last axis but one, and the output along the last. */
static bool arrange_transpose(pg_array arrays[2]) {
    const pg_shape shape = arrays[0].shape;
    const int last = shape.rank - 1;
    if (pg_type_size(arrays[0].type) != 4 || arrays[0].strides[last] != 1 || arrays[1].strides[last] <= 1) return false;
    int axis = last - 1;
    while (axis >= 0 && arrays[1].strides[axis] != 1) axis--;
    if (axis < 0 || shape.at[axis] < 4 || shape.at[last] < 4) return false;
    for (int i = 0; i < 2; i++) arrays[i] = pg_swapped(arrays[i], axis, last - 1);
    return true;
}

/* A kernel gets an operand's lowest address, and counts from there. */
static pg_view view_from_lowest(pg_array *x) {
    pg_view view = {0};
    const int missing = PG_RANK - x->shape.rank;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        view.strides[missing + axis] = x->strides[axis];
        if (x->strides[axis] < 0) view.start += (1 - x->shape.at[axis]) * x->strides[axis];
    }
    x->start -= view.start;
    return view;
}

void pg_emit_walk(pg_planner *p, const pg_elementwise *job, pg_array out) {
    const int count = 1 + job->input_count;
    const bool only_moves = job->kernel == PG_KERNEL_copy || job->kernel == PG_KERNEL_cast;
    pg_call call = {job->kernel, job->params, {out}, (double)pg_count(&out) * job->cycles, {0}};
    pg_array *arrays = call.operands;
    memcpy(arrays + 1, job->inputs, (size_t)job->input_count * sizeof *arrays);
    if (job->kernel != PG_KERNEL_copy) pg_allow_reuse(&call, 1, job->input_count);
    pg_merge_axes(arrays, count, out.shape.rank);
    if (only_moves && !(job->kernel == PG_KERNEL_copy && arrange_transpose(arrays))) lengthen_rows(arrays, count);

    const pg_shape shape = arrays[0].shape;
    if (shape.rank > PG_RANK) {
        pg_elementwise part = *job;
        for (int32_t index = 0; index < shape.at[0]; index++) {
            for (int i = 1; i < count; i++) part.inputs[i - 1] = pg_entry_of(arrays[i], index);
            pg_emit_walk(p, &part, pg_entry_of(arrays[0], index));
        }
        return;
    }

    pg_walk *walk = job->params;
    pg_view *const views[] = {&walk->out, &walk->a, &walk->b, &walk->c};
    *walk = (pg_walk){.share = pg_task_share(p, pg_count(&out), job->cycles, 64)};
    for (int axis = 0; axis < PG_RANK; axis++) {
        const int own = axis - (PG_RANK - shape.rank);
        walk->sizes[axis] = own < 0 ? 1 : shape.at[own];
    }
    for (int i = 0; i < count; i++) *views[i] = view_from_lowest(&arrays[i]);
    arrays[count] = job->table;
    pg_emit(p, &call);
}

static bool can_read_rows(int kernel, int32_t stride) {
    switch (kernel) {
    case PG_KERNEL_copy:
    case PG_KERNEL_cast:
    case PG_KERNEL_choose:
    case PG_KERNEL_binary_scalar:
    case PG_KERNEL_binary_fixed: return true;
    case PG_KERNEL_binary:
    case PG_KERNEL_binary_quantized: return stride == 0 || stride == 1;
    default: return stride == 1;
    }
}

pg_array pg_map(pg_planner *p, pg_elementwise job, int type) {
    pg_shape shape = job.inputs[0].shape;
    for (int i = 1; i < job.input_count; i++) shape = pg_broadcast_shapes(p, shape, job.inputs[i].shape);
    int row_axis = shape.rank - 1;
    while (row_axis >= 0 && shape.at[row_axis] == 1) row_axis--;
    for (int i = 0; i < job.input_count; i++) {
        const pg_array view = pg_broadcast(job.inputs[i], shape);
        const bool is_readable = row_axis < 0 || can_read_rows(job.kernel, view.strides[row_axis]);
        job.inputs[i] = is_readable ? view : pg_broadcast(pg_dense(p, job.inputs[i]), shape);
    }
    const pg_array out = pg_new_array(p, type, shape);
    pg_emit_walk(p, &job, out);
    return out;
}

/* A plain transpose of the last two axes, such as that from channels first to last, has a kernel of its own. */
static bool try_to_interleave(pg_planner *p, pg_array from, pg_array to) {
    const int32_t size = (int32_t)pg_type_size(from.type);
    pg_merge_axes(&from, 1, from.shape.rank);
    const int rank = from.shape.rank;
    if ((size != 1 && size != 4) || rank < 2 || rank > 3 || !pg_is_dense(&to)) return false;
    const int32_t pixels = from.shape.at[rank - 2], planes = from.shape.at[rank - 1];
    const int32_t images = rank == 3 ? from.shape.at[0] : 1;
    if (from.strides[rank - 2] != 1 || from.strides[rank - 1] != pixels) return false;
    if (rank == 3 && from.strides[0] != pixels * planes) return false;
    const pg_interleave params = {images, planes, pixels, pg_task_share(p, pixels, (double)images * planes, 64), size};
    pg_emit(p, &(pg_call){PG_KERNEL_interleave, &params, {to, from}, (double)pg_count(&to), {0}});
    return true;
}

void pg_copy_into(pg_planner *p, pg_array from, pg_array to) {
    pg_expect(&p->guard, from.type == to.type && pg_same_shape(&from.shape, &to.shape), "a tensor changes its type");
    if (!pg_count(&to) || pg_same_view(&from, &to) || try_to_interleave(p, from, to)) return;
    pg_copy params = {.size = (int32_t)pg_type_size(from.type)};
    pg_emit_walk(p, &(pg_elementwise){PG_KERNEL_copy, &params, 1, {from}, .cycles = 0.25}, to);
}

pg_array pg_cast(pg_planner *p, pg_array x, int type) {
    if (x.type == type) return x;
    if (type == PG_F32 && x.type != PG_I64 && x.type != PG_BOOL) return pg_rescaled(p, x, type, 0, 1, 0);
    pg_rescale params = {.in_type = x.type, .out_type = type};
    return pg_map(p, (pg_elementwise){PG_KERNEL_cast, &params, 1, {x}, .cycles = 3}, type);
}

pg_array pg_rescaled(pg_planner *p, pg_array x, int type, int32_t in_zero_point, float multiplier, int32_t zero_point) {
    pg_rescale params = {
        .in_type = x.type,
        .out_type = type,
        .in_zero_point = in_zero_point,
        .zero_point = zero_point,
        .multiplier = multiplier,
        .low = type == PG_F32 ? 0 : (float)(pg_least(type) - zero_point),
        .high = type == PG_F32 ? 0 : (float)(pg_greatest(type) - zero_point),
    };
    return pg_map(p, (pg_elementwise){PG_KERNEL_rescale, &params, 1, {x}, .cycles = 0.25}, type);
}

pg_array pg_combine(pg_planner *p, int op, pg_array x, pg_array y, pg_bounds clamp) {
    const int type = op >= PG_EQUAL ? PG_BOOL : x.type;
    const bool has_vectors = x.type == PG_F32 && op < PG_POW;
    const int kernel = has_vectors ? PG_KERNEL_binary : PG_KERNEL_binary_scalar;
    pg_binary params = {.op = op, .type = x.type, .out_type = type, .low = (float)clamp.low, .high = (float)clamp.high};
    return pg_map(p, (pg_elementwise){kernel, &params, 2, {x, y}, .cycles = has_vectors ? 0.25 : 8}, type);
}
