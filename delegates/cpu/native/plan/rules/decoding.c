/* A decoder's cache, attention on it, the rotary embedding and the gated product. */
#include "rules.h"

#define ATTENDING_ROWS 24 /* In a task. Later queries see more keys, so small tasks even out. */

static pg_array dense_input(pg_planner *p, const pg_node *node, int input) {
    return pg_dense(p, pg_real_array(p, node->inputs[input]));
}

/* ---- The cache ---- */

/* Gives the shape of the node's positions, which is (positions, heads, features). */
static pg_shape check_positions(pg_planner *p, const pg_node *node, int input) {
    const pg_value *length = node->inputs[node->input_count - 1];
    const pg_shape shape = pg_input_shape(p, node, input);
    pg_expect(&p->guard, node->inputs[input]->type == PG_F32 && shape.rank == 3,
              "positions are not float32, with three axes");
    pg_expect(&p->guard, length->type == PG_I32 && !pg_is_quantized(length), "a cache's length is not int32");
    pg_check_shape(p, length, PG_SCALAR);
    return shape;
}

static pg_cache_sizes check_cache(pg_planner *p, const pg_value *cache, int32_t features, bool is_transposed) {
    const pg_shape shape = pg_shape_of(p, cache);
    pg_expect(&p->guard, cache->type == PG_F16 && shape.rank == 4, "a cache is not float16, with four axes");
    const int32_t rows = is_transposed ? features : PG_CACHE_TILE, columns = is_transposed ? PG_CACHE_TILE : features;
    pg_check_shape(p, cache, PG_SHAPE(shape.at[0], shape.at[1], rows, columns));
    return (pg_cache_sizes){shape.at[0], shape.at[1], features};
}

static pg_cache_write cache_write_of(pg_planner *p, const pg_node *node) {
    const pg_shape rows = check_positions(p, node, 1);
    const bool is_transposed = pg_integer_attribute(p, node, "transposed", 0);
    const pg_cache_sizes cache = check_cache(p, node->inputs[0], rows.at[2], is_transposed);
    pg_check(p, cache.heads == rows.at[1], "its cache has another number of heads");
    return (pg_cache_write){cache, rows.at[0], is_transposed};
}

static void infer_cache_write(pg_planner *p, const pg_node *node) {
    cache_write_of(p, node);
    pg_expect(&p->guard, node->outputs[0]->type == PG_F16, "a cache is not float16");
    pg_give_moved(p, node, pg_input_shape(p, node, 0));
}

/* The state that the value is as the call begins, or -1. */
static int32_t state_read_as(const pg_entry *entry, const pg_value *value) {
    for (int32_t i = (int32_t)entry->info.input_count; i < entry->graph->input_count; i++)
        if (entry->graph->inputs[i] == value) return entry->reads[i - (int32_t)entry->info.input_count];
    return -1;
}

/* The output of the entry that the node may make in its cache's own memory, or -1. The start must be a state too: it
 * moves only when a call succeeds, so whatever a failed call has written lies beyond it. */
static int32_t output_in_place(const pg_entry *entry, const pg_node *node) {
    const int32_t state = state_read_as(entry, node->inputs[0]), first = (int32_t)entry->info.output_count;
    if (state < 0 || node->inputs[0]->sole_reader != node || state_read_as(entry, node->inputs[2]) < 0) return -1;
    for (int32_t i = first; i < entry->graph->output_count; i++)
        if (entry->graph->outputs[i] == node->outputs[0] && entry->writes[i - first] == state) return i;
    return -1;
}

static void lower_cache_write(pg_planner *p, const pg_node *node) {
    const pg_cache_write params = cache_write_of(p, node);
    const pg_array out = pg_result(p, node->outputs[0]);
    const int32_t output = output_in_place(p->entry, node);
    if (output < 0) {
        pg_copy_into(p, pg_stored_array(p, node->inputs[0]), out);
    } else {
        out.buffer->home = PG_FIRST_INPUT + p->entry->graph->input_count + output;
        p->plan->is_in_place[output] = true;
    }
    const pg_array rows = dense_input(p, node, 1), start = pg_stored_array(p, node->inputs[2]);
    pg_emit(p, &(pg_call){PG_KERNEL_cache_write, &params, {out, rows, start}, 2.0 * (double)pg_count(&rows), {0}});
}

/* ---- Attention ---- */

static pg_cached_attention cached_attention_of(pg_planner *p, const pg_node *node) {
    const pg_shape query = check_positions(p, node, 0);
    const pg_cache_sizes cache = check_cache(p, node->inputs[1], query.at[2], true);
    const pg_cache_sizes values = check_cache(p, node->inputs[2], query.at[2], false);
    const bool suits = cache.heads && query.at[1] % cache.heads == 0;
    pg_check(p, suits && values.heads == cache.heads && values.tiles == cache.tiles,
             "its caches do not suit its queries");
    return (pg_cached_attention){
        .cache = cache,
        .positions = query.at[0],
        .group = query.at[1] / cache.heads,
        .causal = pg_integer_attribute(p, node, "causal", 0) != 0,
        .scale = (float)pg_float_attribute(p, node, "scale", 1),
    };
}

static void infer_cached_attention(pg_planner *p, const pg_node *node) {
    cached_attention_of(p, node);
    pg_give_moved(p, node, pg_input_shape(p, node, 0));
}

static void lower_cached_attention(pg_planner *p, const pg_node *node) {
    pg_cached_attention params = cached_attention_of(p, node);
    params.split = (pg_split){params.cache.heads, (int32_t)pg_min(params.positions * params.group, ATTENDING_ROWS), 1};
    const pg_array query = dense_input(p, node, 0), out = pg_new_array(p, PG_F32, query.shape);
    const double cycles = (double)pg_count(&query) * params.cache.tiles * PG_CACHE_TILE / p->tiling.lanes;
    pg_call call = {PG_KERNEL_cached_attention, &params, {out, query}, cycles, {0}};
    for (int i = 1; i < 4; i++) call.operands[1 + i] = pg_dense(p, pg_stored_array(p, node->inputs[i]));
    pg_emit(p, &call);
    pg_define_real(p, node->outputs[0], out);
}

/* ---- Fused steps ---- */

static void infer_rotary(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), table = pg_input_shape(p, node, 1);
    pg_check_floats(p, node);
    const bool suits = x.rank == 3 && table.rank == 2 && table.at[0] == x.at[0] && table.at[1] <= x.at[2] / 2;
    pg_check(p, suits, "its angles do not suit its input");
    pg_check_shape(p, node->inputs[2], table);
    pg_give_moved(p, node, x);
}

static void lower_rotary(pg_planner *p, const pg_node *node) {
    const pg_array x = dense_input(p, node, 0), cosines = dense_input(p, node, 1), sines = dense_input(p, node, 2);
    const int32_t *sizes = x.shape.at;
    const double cycles = (double)sizes[1] * sizes[2] / 2;
    const pg_rotary params = {sizes[0], sizes[1], sizes[2], cosines.shape.at[1], pg_task_share(p, sizes[0], cycles, 1)};
    pg_call call = {
        PG_KERNEL_rotary, &params, {pg_new_array(p, PG_F32, x.shape), x, cosines, sines}, sizes[0] * cycles, {0}};
    pg_allow_reuse(&call, 1, 1);
    pg_emit(p, &call);
    pg_define_real(p, node->outputs[0], call.operands[0]);
}

static void infer_gated(pg_planner *p, const pg_node *node) {
    pg_check_floats(p, node);
    pg_check_shape(p, node->inputs[0], pg_input_shape(p, node, 1));
    pg_give_moved(p, node, pg_input_shape(p, node, 1));
}

static void lower_gated(pg_planner *p, const pg_node *node) {
    const int functions[] = {PG_SILU, PG_GELU, PG_GELU_TANH, PG_SIGMOID};
    const int function = functions[pg_choice_attribute(p, node, "activation", "silu gelu gelu_tanh sigmoid ")];
    const pg_array gate = dense_input(p, node, 0), x = dense_input(p, node, 1);
    const int32_t count = (int32_t)pg_count(&x);
    const pg_gated params = {count, pg_task_share(p, count, 1, 64), {.op = function}};
    pg_call call = {PG_KERNEL_gated, &params, {pg_new_array(p, PG_F32, x.shape), gate, x}, count, {0}};
    pg_allow_reuse(&call, 1, 2);
    pg_emit(p, &call);
    pg_define_real(p, node->outputs[0], call.operands[0]);
}

const pg_rule pg_decoding_rules[] = {
    {"cache_write", "transposed ", 3, 3, 1, infer_cache_write, lower_cache_write, false},
    {"cached_attention", "scale causal ", 4, 4, 1, infer_cached_attention, lower_cached_attention, false},
    {"rotary", "", 3, 3, 1, infer_rotary, lower_rotary, false},
    {"gated", "activation ", 2, 2, 1, infer_gated, lower_gated, false},
    {0},
};
