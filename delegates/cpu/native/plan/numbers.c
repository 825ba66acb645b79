#include "numbers.h"

/* In the order of params.h. */
#define UNARY_KINDS                                                                                                    \
    "abs neg floor ceil round reciprocal sqrt rsqrt exp tanh erf sigmoid elu hard_sigmoid hard_swish silu gelu "       \
    "gelu_tanh sign trunc expm1 log log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh softplus log2 log10 " \
    "not "
#define BINARY_KINDS "add sub mul div maximum minimum prelu pow atan2 floor_div trunc_div mod fmod and or xor "
#define COMPARE_KINDS "equal not_equal less less_equal greater greater_equal "

int32_t pg_quantize(const pg_value *value, double real) {
    const float steps = rintf((float)real * (1 / pg_scale(value, 0))) + (float)pg_zero_point(value, 0);
    return (int32_t)fminf(fmaxf(steps, (float)pg_least(value->type)), (float)pg_greatest(value->type));
}

pg_stored pg_stored_as(const pg_value *value, pg_bounds clamp) {
    const int32_t zero_point = pg_zero_point(value, 0);
    const int32_t low = pg_quantize(value, clamp.low), high = pg_quantize(value, clamp.high);
    return (pg_stored){value->type, zero_point, low - zero_point, (int32_t)pg_max(low, high) - zero_point};
}

bool pg_has_only_activations(const pg_node *node) {
    for (int32_t i = 0; i < node->input_count; i++)
        if (!pg_is_activation(node->inputs[i])) return false;
    return node->input_count && node->output_count == 1 && pg_is_activation(node->outputs[0]);
}

float pg_product_multiplier(const pg_node *node, int64_t channel) {
    const float product = pg_scale(node->inputs[0], 0) * pg_scale(node->inputs[1], channel);
    return pg_is_quantized(node->outputs[0]) ? product / pg_scale(node->outputs[0], 0) : product;
}

float pg_average_multiplier(const pg_node *node, int64_t count) {
    return pg_scale(node->inputs[0], 0) / (pg_scale(node->outputs[0], 0) * (float)count);
}

pg_multiplier pg_fixed_multiplier(double real) {
    int exponent;
    const int64_t significand = (int64_t)floor(frexp(fmin(real, 0x1p30 - 1), &exponent) * 0x1p31 + 0.5);
    const int carry = significand == 1LL << 31;
    return exponent + carry < -31 ? (pg_multiplier){0, 0}
                                  : (pg_multiplier){(int32_t)(significand >> carry), exponent + carry};
}

/* tflite-micro multiplies the two scales in float32 for a matrix product with one scale, and in float64 for the rest.
 */
pg_multiplier pg_fixed_product_multiplier(const pg_node *node, int64_t channel) {
    const float first = pg_scale(node->inputs[0], 0), second = pg_scale(node->inputs[1], channel);
    const bool is_single = (pg_is(node, "linear") || pg_is(node, "matmul")) && node->inputs[1]->quantization.count == 1;
    return pg_fixed_multiplier((is_single ? first * second : (double)first * second) / pg_scale(node->outputs[0], 0));
}

pg_multiplier pg_fixed_average_multiplier(const pg_node *node, int64_t count) {
    const pg_multiplier ratio =
        pg_fixed_multiplier((double)pg_scale(node->inputs[0], 0) / pg_scale(node->outputs[0], 0));
    const int extra = (int)pg_min(ilogb((double)count), 31 + ratio.shift);
    return (pg_multiplier){(int32_t)(((int64_t)ratio.significand << extra) / count), ratio.shift - extra};
}

/* For int8 the zero points are in the offset, modulo 2^32. */
pg_sum pg_sum_of(pg_planner *p, const pg_node *node, bool swapped) {
    const pg_value *a = node->inputs[0], *b = node->inputs[1], *out = node->outputs[0];
    const double ratios[] = {pg_scale(a, 0) / pg_scale(out, 0), pg_scale(b, 0) / pg_scale(out, 0)};
    int exponent = 0;
    if (isfinite(fmax(ratios[0], ratios[1]))) frexp(fmax(ratios[0], ratios[1]), &exponent);
    const int shift = (int)pg_clamp(21 - exponent, 1, 30);
    const int32_t first = (int32_t)rint(fmin(ldexp(ratios[0], shift), 0x1p21));
    const int32_t second = (int32_t)rint(fmin(ldexp(ratios[1], shift), 0x1p21)) * (pg_is(node, "sub") ? -1 : 1);
    const int64_t offset =
        (1 << (shift - 1)) - (int64_t)pg_zero_point(a, 0) * first - (int64_t)pg_zero_point(b, 0) * second;
    const pg_stored stored = pg_stored_as(out, pg_bounds_attribute(p, node, "clamp"));
    return (pg_sum){
        .a_multiplier = swapped ? second : first,
        .b_multiplier = swapped ? first : second,
        .offset = (int32_t)(uint32_t)offset,
        .shift = shift,
        .zero_point = stored.zero_point,
        .low = stored.low + stored.zero_point,
        .high = stored.high + stored.zero_point,
    };
}

bool pg_is_activation_node(const pg_node *node) {
    return pg_is(node, "unary") || pg_is(node, "clamp") || pg_is(node, "leaky_relu");
}

pg_activation pg_activation_of(pg_planner *p, const pg_node *node) {
    if (pg_is(node, "unary")) return (pg_activation){.op = PG_ABS + pg_choice_attribute(p, node, "kind", UNARY_KINDS)};
    if (pg_is(node, "leaky_relu"))
        return (pg_activation){PG_LEAKY_RELU, (float)pg_float_attribute(p, node, "slope", 0), 0};
    const pg_bounds bounds = pg_bounds_attribute(p, node, "bounds");
    return (pg_activation){PG_CLAMP, (float)bounds.low, (float)bounds.high};
}

int pg_binary_op_of(pg_planner *p, const pg_node *node) {
    if (pg_is(node, "compare")) return PG_EQUAL + pg_choice_attribute(p, node, "kind", COMPARE_KINDS);
    return PG_ADD + pg_choice_attribute(p, node, "kind", BINARY_KINDS);
}

pg_array pg_table_of(pg_planner *p, const pg_node *node, int type, int64_t count) {
    const pg_value *table = node->table;
    pg_expect(&p->guard, table && table->type == type && pg_element_count(table) >= count, "a node lacks its table");
    return pg_constant_at(p, table->data, type, PG_SHAPE((int32_t)pg_element_count(table)));
}

/* Hard-swish as arithmetic, which is quicker than a table. On int8 only if it gives every entry of the table. */
static bool find_swish(pg_planner *p, const pg_node *node, pg_swish *swish) {
    if (!node || !pg_is(node, "hard_swish")) return false;
    if (!pg_is_quantized(node->outputs[0])) {
        *swish = (pg_swish){.shift = 3, .top = 6, .scale = (float)(1.0 / 6)};
        return true;
    }
    const int8_t *table = (const int8_t *)pg_table_of(p, node, PG_I8, 256).buffer->data;
    const pg_stored out = pg_stored_as(node->outputs[0], PG_UNBOUNDED);
    const double step = pg_scale(node->inputs[0], 0), scale = step * step / 6 / pg_scale(node->outputs[0], 0);
    const pg_swish s = {(float)(3 / step), (float)(6 / step), (float)scale,
                        (float)out.low,    (float)out.high,   out.zero_point};
    for (int stored = INT8_MIN; stored <= INT8_MAX; stored++) {
        const float x = (float)(stored - pg_zero_point(node->inputs[0], 0));
        const float steps = x * (fminf(fmaxf(x + s.shift, 0), s.top) * s.scale);
        if (isnan(steps) || rintf(fminf(fmaxf(steps, s.low), s.high)) != (float)(table[stored + 128] - s.zero_point))
            return false;
    }
    *swish = s;
    return true;
}

pg_rounding pg_rounding_to(const pg_value *value) {
    const int32_t zero_point = pg_zero_point(value, 0);
    return (pg_rounding){.multiplier = 1 / pg_scale(value, 0),
                         .low = (float)(INT8_MIN - zero_point),
                         .high = (float)(INT8_MAX - zero_point),
                         .zero_point = zero_point};
}

pg_epilogue pg_epilogue_of(pg_planner *p, const pg_fused_layer *layer, int type) {
    pg_epilogue e = {.type = type, .has_residual = layer->sum != NULL};
    e.has_swish = find_swish(p, layer->activation, &e.swish);
    e.range_for_each_pixel = layer->mode == PG_DYNAMIC && pg_is(layer->node, "linear");
    if ((e.has_rounding = layer->scaling.rounding != NULL)) {
        e.rounding = pg_rounding_to(layer->output);
        e.zero_point = e.rounding.zero_point;
    }
    if (type == PG_F32 || e.has_rounding) {
        const pg_bounds after_sum = layer->sum ? pg_bounds_attribute(p, layer->sum, "clamp") : (pg_bounds){0, 0};
        e.low = (float)layer->clamp.low;
        e.high = (float)layer->clamp.high;
        e.residual_low = (float)after_sum.low;
        e.residual_high = (float)after_sum.high;
        if (layer->activation) e.activation = pg_activation_of(p, layer->activation);
        return e;
    }
    const pg_stored stored = pg_stored_as(layer->product, layer->clamp);
    e.low = (float)stored.low;
    e.high = (float)stored.high;
    e.zero_point = stored.zero_point;
    e.has_table = layer->activation != NULL;
    if (layer->sum) e.sum = pg_sum_of(p, layer->sum, layer->sum->inputs[0] == layer->residual);
    return e;
}
