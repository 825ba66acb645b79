/* Counts, pooled regions, random numbers, the Fourier transform and bit casts. */
#include "rules.h"

/* As schema/ops/signal.py has it. */
#define MOST_ROI_SAMPLES 1024

/* The session binds sizes between stretches, so a planner meets one only where it does not belong. */
static void refuse_binder(pg_planner *p, const pg_node *node) {
    (void)node;
    pg_fail_as_damaged(&p->guard, "a size is bound inside a branch or a loop");
}

static void infer_non_zero(pg_planner *p, const pg_node *node) {
    const pg_shape mask = pg_input_shape(p, node, 0);
    pg_expect(&p->guard, mask.rank == 1 && node->inputs[0]->type == PG_BOOL, "a mask is no vector of bools");
    pg_give(p, node->outputs[0], PG_I64, mask);
    pg_give(p, node->outputs[1], PG_I64, PG_SCALAR);
}

static void lower_non_zero(pg_planner *p, const pg_node *node) {
    const pg_array mask = pg_dense(p, pg_stored_array(p, node->inputs[0]));
    const pg_array positions = pg_result(p, node->outputs[0]), count = pg_result(p, node->outputs[1]);
    pg_emit(p, &(pg_call){PG_KERNEL_non_zero, &(pg_mask){mask.shape.at[0]}, {positions, mask, count}, 0, {0}});
}

static void infer_roi_align(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), images = pg_input_shape(p, node, 1);
    const pg_shape size = pg_shape_attribute(p, node, "size");
    const int index_type = pg_real_type(node->inputs[1]);
    const bool has_floats = pg_real_type(node->inputs[0]) == PG_F32 && pg_real_type(node->inputs[2]) == PG_F32;
    pg_expect(&p->guard, has_floats && (index_type == PG_I32 || index_type == PG_I64),
              "a node's inputs have wrong types");
    pg_expect(&p->guard, x.rank == 4 && images.rank == 1 && size.rank == 2, "a node's tensors have wrong ranks");
    pg_check_shape(p, node->inputs[2], PG_SHAPE(images.at[0], 4));
    pg_give(p, node->outputs[0], PG_F32, PG_SHAPE(images.at[0], size.at[0], size.at[1], x.at[3]));
}

static void lower_roi_align(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_dense(p, pg_real_array(p, node->inputs[0]));
    const pg_array images = pg_dense(p, pg_stored_array(p, node->inputs[1]));
    const pg_array boxes = pg_dense(p, pg_real_array(p, node->inputs[2]));
    const pg_array out = pg_new_array(p, PG_F32, pg_output_shape(p, node));
    const int64_t samples = pg_integer_attribute(p, node, "samples", 0);
    pg_expect(&p->guard, samples >= 0 && samples <= MOST_ROI_SAMPLES, "it takes too many samples");
    const double cycles = 4.0 * (double)pg_elements_between(&out.shape, 1, 4);
    const pg_regions params = {
        .images = x.shape.at[0],
        .height = x.shape.at[1],
        .width = x.shape.at[2],
        .channels = x.shape.at[3],
        .boxes = out.shape.at[0],
        .out_height = out.shape.at[1],
        .out_width = out.shape.at[2],
        .share = pg_task_share(p, out.shape.at[0], cycles, 1),
        .samples = (int32_t)samples,
        .most_samples = MOST_ROI_SAMPLES,
        .aligned = pg_integer_attribute(p, node, "aligned", 1) != 0,
        .maximum = pg_choice_attribute(p, node, "pooling", "average max "),
        .index_type = images.type,
        .scale = (float)pg_float_attribute(p, node, "scale", 1),
    };
    pg_emit(p, &(pg_call){PG_KERNEL_roi_align, &params, {out, x, images, boxes}, cycles * params.boxes, {0}});
    pg_define_real(p, node->outputs[0], out);
}

static void infer_random(pg_planner *p, const pg_node *node) {
    pg_expect(&p->guard, pg_real_type(node->inputs[0]) == PG_I64, "a random key is no integer");
    pg_check_shape(p, node->inputs[0], PG_SHAPE(2));
    pg_give(p, node->outputs[0], PG_F32, pg_shape_attribute(p, node, "shape"));
}

static void lower_random(pg_planner *p, const pg_node *node) {
    const pg_array key = pg_dense(p, pg_stored_array(p, node->inputs[0]));
    const pg_array out = pg_new_array(p, PG_F32, pg_output_shape(p, node));
    const pg_draw params = {
        .count = (int32_t)pg_count(&out),
        .share = pg_task_share(p, pg_divide_up(pg_count(&out), 4), 120, 1),
        .stream = (int32_t)pg_integer_attribute(p, node, "stream", 0),
        .normal = pg_choice_attribute(p, node, "kind", "uniform normal "),
    };
    pg_emit(p, &(pg_call){PG_KERNEL_draw, &params, {out, key}, 30.0 * params.count, {0}});
    pg_define_real(p, node->outputs[0], out);
}

static void infer_rfft(pg_planner *p, const pg_node *node) {
    pg_shape shape = pg_input_shape(p, node, 0);
    pg_check_floats(p, node);
    pg_check(p, shape.rank && shape.rank < PG_MAX_RANK && pg_last_size(&shape), "its input is empty");
    shape.at[shape.rank - 1] = pg_last_size(&shape) / 2 + 1;
    shape.at[shape.rank++] = 2;
    pg_give(p, node->outputs[0], PG_F32, shape);
}

static void lower_rfft(pg_planner *p, const pg_node *node) {
    const pg_array x = pg_dense(p, pg_real_array(p, node->inputs[0]));
    const pg_array out = pg_new_array(p, PG_F32, pg_output_shape(p, node));
    const int32_t length = pg_last_size(&x.shape), rows = (int32_t)(pg_count(&x) / length);
    double *numbers; /* No kernel has their type, so they pass for integers of their width. */
    const pg_array roots = pg_new_constant(p, PG_I64, PG_SHAPE(length, 2), &numbers);
    for (int64_t i = 0; i < length; i++) {
        const double angle = -6.283185307179586 * (double)i / length;
        numbers[2 * i] = cos(angle);
        numbers[2 * i + 1] = sin(angle);
    }
    const double cycles = 5 * length * log2(length + 1);
    const pg_transform params = {rows, length, pg_task_share(p, rows, cycles, 1)};
    pg_emit(p, &(pg_call){PG_KERNEL_fourier, &params, {out, x, roots}, cycles * rows, {0}});
    pg_define_real(p, node->outputs[0], out);
}

static void infer_bit_cast(pg_planner *p, const pg_node *node) {
    const pg_value *x = node->inputs[0], *out = node->outputs[0];
    const bool is_plain = !pg_is_quantized(x) && !pg_is_quantized(out) && out->type != PG_BOOL;
    pg_expect(&p->guard, is_plain && pg_type_size(x->type) == pg_type_size(out->type), "a type changes its width");
    pg_give(p, out, pg_real_type(out), pg_input_shape(p, node, 0));
}

static void lower_bit_cast(pg_planner *p, const pg_node *node) {
    pg_array x = pg_stored_array(p, node->inputs[0]);
    x.type = node->outputs[0]->type;
    pg_define(p, node->outputs[0], x);
}

const pg_rule pg_signal_rules[] = {
    {"bind_size", "size most is_limit ", 1, 1, 1, refuse_binder, refuse_binder, true},
    {"non_zero", "", 1, 1, 2, infer_non_zero, lower_non_zero, false},
    {"roi_align", "size scale samples aligned pooling ", 3, 3, 1, infer_roi_align, lower_roi_align, false},
    {"random", "kind shape stream ", 1, 1, 1, infer_random, lower_random, false},
    {"rfft", "", 1, 1, 1, infer_rfft, lower_rfft, false},
    {"bit_cast", "dtype ", 1, 1, 1, infer_bit_cast, lower_bit_cast, false},
    {0},
};
