/* Windows over images, pooling and resizing. */
#include <stdlib.h>

#include "rules.h"

#define LONGEST_STEP (1 << 16)
#define RESIZE_BITS 11

/* ---- Windows ---- */

pg_sliding pg_sliding_of(pg_planner *p, const pg_node *node) {
    const bool is_transposed = pg_is(node, "conv_transpose");
    pg_sliding s;
    pg_integer_attributes(p, node, "window", 2, 1, s.kernel);
    pg_integer_attributes(p, node, "strides", 2, 1, s.strides);
    pg_integer_attributes(p, node, "dilations", 2, 1, s.dilations);
    pg_integer_attributes(p, node, is_transposed ? "crop" : "padding", 4, 0, s.padding);
    for (int i = 0; i < 2; i++) {
        if (node->input_count > 1) s.kernel[i] = pg_input_shape(p, node, 1).at[1 + i];
        pg_expect(&p->guard, s.kernel[i] >= 1 && s.strides[i] >= 1 && s.dilations[i] >= 1, "a window is not positive");
        pg_check(p, is_transposed || pg_min(s.padding[2 * i], s.padding[2 * i + 1]) >= 0, "its padding is negative");
        const int64_t padding = pg_max(llabs(s.padding[2 * i]), llabs(s.padding[2 * i + 1]));
        pg_need(p, pg_max(padding, pg_max(s.strides[i], s.dilations[i])) <= LONGEST_STEP,
                "its strides or padding are too long");
        pg_size(p, s.kernel[i]);
    }
    return s;
}

pg_shape pg_slid_shape(pg_planner *p, const pg_node *node, int32_t channels) {
    pg_shape shape = pg_input_shape(p, node, 0);
    pg_expect(&p->guard, shape.rank == 4, "an image does not have four axes");
    const pg_sliding s = pg_sliding_of(p, node);
    for (int i = 0; i < 2; i++) {
        const int64_t padded = shape.at[1 + i] + s.padding[2 * i] + s.padding[2 * i + 1];
        const int64_t room = padded - (s.kernel[i] - 1) * s.dilations[i] - 1;
        pg_check(p, room >= 0, "its image is too small for its window");
        shape.at[1 + i] = pg_size(p, room / s.strides[i] + 1);
    }
    shape.at[3] = channels;
    return shape;
}

pg_window pg_window_of(pg_planner *p, const pg_node *node) {
    const pg_sliding s = pg_sliding_of(p, node);
    const pg_shape in = pg_input_shape(p, node, 0), out = pg_output_shape(p, node);
    return (pg_window){
        .height = in.at[1],
        .width = in.at[2],
        .out_height = out.at[1],
        .out_width = out.at[2],
        .kernel_y = (int32_t)s.kernel[0],
        .kernel_x = (int32_t)s.kernel[1],
        .stride_y = out.at[1] > 1 ? (int32_t)s.strides[0] : 1,
        .stride_x = out.at[2] > 1 ? (int32_t)s.strides[1] : 1,
        .dilation_y = s.kernel[0] > 1 ? (int32_t)s.dilations[0] : 1,
        .dilation_x = s.kernel[1] > 1 ? (int32_t)s.dilations[1] : 1,
        .pad_top = (int32_t)s.padding[0],
        .pad_left = (int32_t)s.padding[2],
    };
}

/* ---- Pools ---- */

static int64_t counted_taps(const pg_sliding *s, const int64_t *counted, int axis, int64_t size, int64_t output) {
    const int64_t before = pg_min(counted[2 * axis], s->padding[2 * axis]);
    const int64_t after = pg_min(counted[2 * axis + 1], s->padding[2 * axis + 1]);
    const int64_t start = output * s->strides[axis] - s->padding[2 * axis];
    return pg_max(pg_min(start + s->kernel[axis], size + after) - pg_max(start, -before), 1);
}

const int64_t *pg_pool_counts(pg_planner *p, const pg_node *node) {
    const pg_sliding s = pg_sliding_of(p, node);
    const pg_shape in = pg_input_shape(p, node, 0), out = pg_output_shape(p, node);
    int64_t counted[4], *counts = PG_TEMPORARY(p, (int64_t)out.at[1] * out.at[2], int64_t);
    pg_integer_attributes(p, node, "counted", 4, 0, counted);
    for (int i = 0; i < 4; i++) pg_check(p, counted[i] >= 0, "its counted padding is negative");
    for (int64_t y = 0; y < out.at[1]; y++)
        for (int64_t x = 0; x < out.at[2]; x++)
            counts[y * out.at[2] + x] =
                counted_taps(&s, counted, 0, in.at[1], y) * counted_taps(&s, counted, 1, in.at[2], x);
    return counts;
}

static void infer_pool(pg_planner *p, const pg_node *node) {
    pg_give_moved(p, node, pg_slid_shape(p, node, pg_input_shape(p, node, 0).at[3]));
}

static void lower_pool(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    const bool is_average = pg_is(node, "average_pool"),
               is_signed = input->type == output->type && input->type != PG_U8;
    const bool has_integers =
        pg_has_only_activations(node) && (is_average || (is_signed && pg_stored_alike(input, output)));
    const pg_array x = pg_dense(p, has_integers ? pg_stored_array(p, input) : pg_real_array(p, input));
    const pg_window w = pg_window_of(p, node);
    const double cycles = (double)w.out_width * (double)pg_window_taps(&w) * (1 + x.shape.at[3] / 8.0);
    pg_pooling params = {w, pg_split_lines(p, x.shape.at[0], w.out_height, cycles), x.shape.at[3], x.type,
                         .average = is_average};
    pg_need(p, has_integers || x.type == PG_F32, "its elements are plain integers");
    if (has_integers) {
        const pg_stored stored = pg_stored_as(output, PG_UNBOUNDED);
        const bool fits = !is_average || pg_window_taps(&w) < 1LL << (31 - 8 * pg_type_size(x.type));
        pg_need(p, is_signed && fits, "its integers are unsigned or too wide");
        params.in_zero_point = pg_zero_point(input, 0);
        params.zero_point = stored.zero_point;
        params.low = (float)stored.low;
        params.high = (float)stored.high;
    }
    pg_call call = {has_integers ? PG_KERNEL_pool_quantized : PG_KERNEL_pool_float, &params, {[1] = x}, 0, {0}};
    call.operands[0] = pg_new_array(p, x.type, pg_output_shape(p, node));
    call.cycles = (double)x.shape.at[0] * w.out_height * cycles;
    if (is_average) {
        const int64_t *counts = pg_pool_counts(p, node);
        float *factors;
        call.operands[2] = pg_new_constant(p, PG_F32, PG_SHAPE(w.out_height, w.out_width), &factors);
        for (int32_t i = 0; i < w.out_height * w.out_width; i++)
            factors[i] = has_integers ? pg_average_multiplier(node, counts[i]) : (float)counts[i];
    }
    pg_emit(p, &call);
    (has_integers ? pg_define : pg_define_real)(p, output, call.operands[0]);
}

/* ---- Resizing. It follows `Resize.taps` of schema/ops/spatial.py step for step. ---- */

enum { NEAREST, LINEAR, CUBIC };
enum { HALF_PIXEL, ASYMMETRIC, ALIGN_CORNERS };
enum { FLOOR, CEIL, HALF_UP, HALF_DOWN };

typedef struct {
    int interpolation, coordinates, nearest, taps;
    double steps[2];
} resizing;

static resizing resizing_of(pg_planner *p, const pg_node *node) {
    resizing r = {
        .interpolation = pg_choice_attribute(p, node, "interpolation", "nearest linear cubic "),
        .coordinates = pg_choice_attribute(p, node, "coordinates", "half_pixel asymmetric align_corners "),
        .nearest = pg_choice_attribute(p, node, "nearest", "floor ceil half_up half_down "),
    };
    r.taps = 1 << r.interpolation;
    const pg_attribute *steps = pg_attribute_of(node, "steps");
    for (int i = 0; steps && i < 2; i++) {
        pg_expect(&p->guard, steps->float_count == 2 && steps->floats[i] >= 0 && steps->floats[i] < 1e9,
                  "a step is no step");
        r.steps[i] = steps->floats[i];
    }
    return r;
}

static void infer_resize(pg_planner *p, const pg_node *node) {
    const pg_shape x = pg_input_shape(p, node, 0), size = pg_shape_attribute(p, node, "size");
    pg_expect(&p->guard, x.rank == 4 && size.rank == 2, "an image does not have four axes");
    pg_check(p, x.at[1] && x.at[2] && size.at[0] && size.at[1], "an image is empty");
    if (resizing_of(p, node).interpolation != NEAREST) pg_check_floats(p, node);
    pg_give_moved(p, node, PG_SHAPE(x.at[0], size.at[0], size.at[1], x.at[3]));
}

/* In float32, as PyTorch and TFLite work it out. */
static double source_position(const resizing *r, int axis, int32_t length, int32_t count, int32_t index) {
    const float step = (float)(r->steps[axis] ? r->steps[axis] : (double)length / count);
    if (r->coordinates == ALIGN_CORNERS) return (float)index * (float)((length - 1.0) / (double)pg_max(count - 1, 1));
    return r->coordinates == HALF_PIXEL ? ((float)index + 0.5f) * step - 0.5f : (float)index * step;
}

static double first_tap(const resizing *r, double position) {
    if (r->interpolation != NEAREST) return floor(position) - (r->interpolation == CUBIC);
    if (r->nearest == FLOOR || r->nearest == HALF_UP) return floor(position + (r->nearest == HALF_UP ? 0.5 : 0));
    return ceil(position - (r->nearest == HALF_DOWN ? 0.5 : 0));
}

static double tap_weight(const resizing *r, double d) {
    if (r->interpolation != CUBIC) return 1 - d;
    return d <= 1 ? (1.25 * d - 2.25) * d * d + 1 : -0.75 * (((d - 5) * d + 8) * d - 4);
}

/* Two tables of [output][tap]: the pixels, and their weights as floats or as integers that sum to 1 << RESIZE_BITS. */
static void make_taps(pg_planner *p, const pg_node *node, int axis, bool has_integers, pg_array *tables) {
    const resizing r = resizing_of(p, node);
    const int32_t length = pg_input_shape(p, node, 0).at[1 + axis], count = pg_output_shape(p, node).at[1 + axis];
    int32_t *pixels;
    void *weights;
    tables[0] = pg_new_constant(p, PG_I32, PG_SHAPE(count, r.taps), &pixels);
    tables[1] = pg_new_constant(p, has_integers ? PG_I32 : PG_F32, PG_SHAPE(count, r.taps), &weights);
    for (int32_t i = 0; i < count; i++) {
        const double position = source_position(&r, axis, length, count, i), first = first_tap(&r, position);
        const int32_t second =
            has_integers ? (int32_t)rint(tap_weight(&r, fabs(position - (first + 1))) * (1 << RESIZE_BITS)) : 0;
        for (int tap = 0; tap < r.taps; tap++) {
            const int32_t at = i * r.taps + tap;
            pixels[at] = (int32_t)fmin(fmax(first + tap, 0), length - 1);
            if (has_integers) ((int32_t *)weights)[at] = tap ? second : (1 << RESIZE_BITS) - second;
            else ((float *)weights)[at] = (float)tap_weight(&r, fabs(position - (first + tap)));
        }
    }
}

static void lower_resize(pg_planner *p, const pg_node *node) {
    const pg_value *input = node->inputs[0], *output = node->outputs[0];
    const resizing r = resizing_of(p, node);
    const bool has_integers =
        r.interpolation == LINEAR && pg_has_only_activations(node) && pg_stored_alike(input, output);
    pg_call call = {.kernel = has_integers ? PG_KERNEL_resize_quantized : PG_KERNEL_resize_float};
    pg_array *rows = call.operands + 2, *columns = call.operands + 4;
    make_taps(p, node, 0, has_integers, rows);
    make_taps(p, node, 1, has_integers, columns);
    if (r.interpolation == NEAREST) {
        pg_define(p, output, pg_take(p, pg_take(p, pg_as_output(p, node, 0), 2, *columns, 1), 1, *rows, 1));
        return;
    }
    pg_need(p, !has_integers || output->type == PG_I8, "its integers are not int8");
    const pg_array x = pg_dense(p, has_integers ? pg_stored_array(p, input) : pg_real_array(p, input));
    const pg_shape in = x.shape, out = pg_output_shape(p, node);
    const double cycles = out.at[2] * (4 + in.at[3] / 4.0);
    const pg_resize params = {pg_split_lines(p, in.at[0], out.at[1], cycles),
                              in.at[1],
                              in.at[2],
                              out.at[1],
                              out.at[2],
                              in.at[3],
                              r.taps,
                              x.type};
    call.params = &params;
    call.operands[0] = pg_new_array(p, x.type, out);
    call.operands[1] = x;
    call.cycles = (double)in.at[0] * out.at[1] * cycles;
    pg_emit(p, &call);
    (has_integers ? pg_define : pg_define_real)(p, output, call.operands[0]);
}

const pg_rule pg_spatial_rules[] = {
    {"max_pool", "window strides padding dilations ", 1, 1, 1, infer_pool, lower_pool, false},
    {"average_pool", "window strides padding counted ", 1, 1, 1, infer_pool, lower_pool, false},
    {"resize", "size interpolation coordinates nearest steps ", 1, 1, 1, infer_resize, lower_resize, false},
    {0},
};
