#include "algorithms.h"

#include <stdlib.h>

#define LARGEST_WIDE_SUM (1LL << 40)
#define WINOGRAD_OFFSET 128

/* Winograd's algorithm must beat the direct product by this much in the cost model. */
#define WINOGRAD_MARGIN 0.9

/* Half-precision arithmetic must pay for copying the input, and for widening the sums. */
#define FEWEST_HALF_OUTPUTS 8
#define FEWEST_HALF_USES 24
#define FEWEST_HALF_STEPS 24

/* The weights of F(2x2, 3x3) are up to 9/4 of the filter's. */
#define WINOGRAD_EXPONENT 2

enum { SUMS_KEY, CHANNELS_KEY };

/* How large an integer layer's sums can get. */
struct pg_sums {
    const pg_weight_sums *weights;
    int64_t largest;      /* No sum, with its bias, is larger in size. */
    int64_t largest_half; /* Of one output's positive or negative weights. */
    bool steps_fit;       /* See `pg_epilogue`. */
    int64_t biases[];
};

static int32_t output_count(const pg_fused_layer *layer) { return (int32_t)layer->weight->shape.numbers[0]; }

static float requantized(const pg_fused_layer *layer, int64_t sum, int32_t channel) {
    const float scaled = (float)sum * pg_product_multiplier(layer->node, channel);
    if (!pg_is_quantized(layer->product))
        return fminf(fmaxf(scaled, (float)layer->clamp.low), (float)layer->clamp.high);
    const pg_stored stored = pg_stored_as(layer->product, layer->clamp);
    return fminf(fmaxf(rintf(scaled), (float)stored.low), (float)stored.high);
}

/* Converters give a dead channel a bias at the end of int32. A smaller one keeps its output, which is fixed. */
static int64_t eased_bias(const pg_fused_layer *layer, int32_t channel, int64_t bias, int64_t reach) {
    const int64_t room = pg_max(INT32_MAX - reach, 0), smaller = pg_clamp(bias, -room, room);
    if (smaller == bias) return bias;
    const float least = requantized(layer, pg_min(bias, smaller) - reach, channel);
    return least == requantized(layer, pg_max(bias, smaller) + reach, channel) ? smaller : bias;
}

/* A node has several algorithms only for several phases, or for the two weights of a recurrent layer. */
static pg_key key_of(int kind, const pg_algorithm *a) {
    const pg_packing *how = &a->packing;
    int32_t position = 0;
    while (a->layer->node->inputs[position] != a->layer->weight) position++;
    return (pg_key){{kind, position, a->layer->bias != NULL, how->down.first, how->down.count, how->across.first,
                     how->across.count}};
}

static const struct pg_sums *find_sums(pg_planner *p, const pg_algorithm *a) {
    const pg_fused_layer *layer = a->layer;
    const pg_key key = key_of(SUMS_KEY, a);
    const pg_cached *cached = pg_find_cached(layer->node->cache, &key);
    if (cached) return cached->data;

    const pg_weight_sums *weights = pg_sum_weights(p, layer->weight, &a->packing);
    const int64_t least = pg_least(a->in_type), greatest = pg_greatest(a->in_type);
    const int64_t largest_input =
        layer->mode == PG_DYNAMIC ? greatest - least : pg_max(greatest - a->zero_point, a->zero_point - least);
    const int64_t bytes = (int64_t)sizeof(struct pg_sums) + output_count(layer) * (int64_t)sizeof(int64_t);
    struct pg_sums *sums = pg_add_cached(&p->guard, layer->node->cache, &key, bytes)->data;
    *sums = (struct pg_sums){.weights = weights, .steps_fit = layer->mode == PG_INTEGERS};
    for (int32_t i = 0; i < output_count(layer); i++) {
        const pg_filter_sums filter = weights->outputs[i];
        const int64_t reach = largest_input * filter.absolute_sum;
        const int64_t bias = layer->bias && layer->mode == PG_INTEGERS ? pg_stored_integer(layer->bias, i) : 0;
        sums->biases[i] = eased_bias(layer, i, pg_clamp(bias, -(1LL << 60), 1LL << 60), reach);
        const int64_t largest = llabs(sums->biases[i]) + reach;
        sums->largest = pg_max(sums->largest, largest);
        sums->steps_fit = sums->steps_fit && (float)largest * pg_product_multiplier(layer->node, i) < 0x1p30f;
        sums->largest_half = pg_max(sums->largest_half, (filter.absolute_sum + llabs(filter.sum)) / 2);
    }
    return sums;
}

/* ---- Choosing ---- */

/* All but the method, the arithmetic and the form of the weights. */
static pg_algorithm start(pg_planner *p, const pg_fused_layer *layer, int32_t images, pg_window window,
                          const pg_taps *phase, int32_t merged) {
    const pg_shape weight = pg_shape_of(p, layer->weight);
    const bool has_integers = layer->mode == PG_INTEGERS;
    pg_algorithm a = {.layer = layer, .packing = pg_plain_packing(p, layer->weight, PG_AS_REAL)};
    a.has_floats = layer->mode == PG_FLOATS || (layer->mode == PG_DYNAMIC && layer->is_depthwise);
    a.in_type = a.has_floats ? PG_F32 : has_integers ? layer->input->type : PG_I8;
    a.out_type = layer->scaling.rounding ? PG_I8 : has_integers ? layer->product->type : PG_F32;
    a.zero_point = has_integers ? pg_zero_point(layer->input, 0) : 0;
    pg_need(p, a.in_type != PG_U8 && a.out_type != PG_U8, "its integers are unsigned");
    pg_expect(&p->guard, a.out_type != PG_F16, "a layer gives float16");
    a.product = (pg_product){window,
                             images,
                             layer->groups / merged,
                             pg_size(p, (int64_t)pg_last_size(&weight) * merged),
                             weight.at[0] / layer->groups * merged,
                             PG_FLOAT};

    /* The packing takes the window from the product, so the two agree even if the window has been turned. */
    if (!phase) {
        a.packing.height = window.kernel_y;
        a.packing.width = window.kernel_x;
    }
    a.packing.down = phase ? phase[0] : (pg_taps){0, 1, window.kernel_y};
    a.packing.across = phase ? phase[1] : (pg_taps){0, 1, window.kernel_x};
    a.packing.lanes = p->tiling.lanes;
    a.packing.columns = p->tiling.lanes * p->tiling.panel;
    if (!a.has_floats) {
        a.sums = find_sums(p, &a);
        pg_need(p, a.sums->largest < (has_integers ? LARGEST_WIDE_SUM : 1LL << 31), "its sums may be too large");
    }
    return a;
}

/* Float16 and quantized weights stay that small, unless their scales follow no layout that a kernel has. */
static void choose_float_format(const pg_planner *p, pg_algorithm *a) {
    const pg_value *weight = a->layer->weight;
    const pg_quantization *q = &weight->quantization;
    if (weight->type == PG_F16) {
        a->format = PG_HALVES;
        a->packing.form = PG_AS_STORED;
    }
    const pg_shape shape = pg_shape_of(p, weight);
    const int64_t taps = (int64_t)a->packing.down.count * a->packing.across.count, inputs = pg_last_size(&shape);
    if (!q->count || pg_type_size(weight->type) > 1 || a->packing.merged > 1 || !taps) return;
    if (q->block_size ? q->axis != shape.rank - 1 || (inputs % q->block_size && taps > 1) : q->axis > 0) return;
    a->block = q->block_size ? q->block_size : (int32_t)(taps * inputs);
    const bool has_nibbles = weight->type == PG_I4 && a->block % 2 == 0 && inputs % 2 == 0;
    a->format = has_nibbles ? PG_SCALED_NIBBLES : PG_SCALED_BYTES;
    a->packing.form = has_nibbles ? PG_AS_STORED : PG_AS_SIGNED_BYTES;
}

/* One row is bound by reading its weights. Huge weights would leave the inputs too little of a half's range. */
static bool takes_half_sums(pg_planner *p, const pg_algorithm *a) {
    const int arithmetic = p->model->arithmetic;
    const bool is_allowed =
        arithmetic == PG_FP16_EVERYWHERE || (arithmetic == PG_FP16_IF_NATIVE && p->target->set.has_half_arithmetic);
    if (!is_allowed || a->format != PG_HALVES || a->layer->scaling.rounding) return false;
    const pg_window *w = &a->product.window;
    const int64_t outputs = output_count(a->layer) / a->layer->groups;
    const double uses_of_an_input = (double)outputs * (double)pg_window_taps(w) / w->stride_y / w->stride_x;
    const bool gains = outputs >= FEWEST_HALF_OUTPUTS && uses_of_an_input >= FEWEST_HALF_USES &&
                       pg_product_depth(&a->product) >= FEWEST_HALF_STEPS && (w->out_height > 1 || w->out_width > 1);
    return gains && pg_half_exponent(p, a->layer->weight) <= PG_MOST_WEIGHT_EXPONENT;
}

static void choose_integer_format(const pg_planner *p, pg_algorithm *a) {
    const bool is_narrow = a->sums->weights->is_narrow;
    a->is_wide = a->sums->largest > INT32_MAX;
    const bool has_bytes = a->in_type == PG_I8 && !a->is_wide && is_narrow && p->tiling.dot;
    a->product.arithmetic = has_bytes ? PG_BYTES : PG_PAIRS;
    a->offset = has_bytes ? p->target->set.dot_offset : 0;
    a->format = !has_bytes && is_narrow ? PG_NARROW_PAIRS : PG_AS_READ;
    a->packing.form = is_narrow ? PG_AS_CENTRED_BYTES : PG_AS_CENTRED_SHORTS;
    a->packing.unit = has_bytes ? p->tiling.dot : 2;
}

pg_algorithm pg_choose_tiles(pg_planner *p, const pg_fused_layer *layer, int32_t images, pg_window window,
                             const pg_taps *phase) {
    /* As many groups run as one as a vector holds. */
    int32_t merged = (int32_t)pg_max(p->tiling.lanes / (output_count(layer) / layer->groups), 1);
    while (layer->groups % merged) merged--;

    pg_algorithm a = start(p, layer, images, window, phase, merged);
    a.method = PG_TILES;
    a.packing.groups = layer->groups;
    a.packing.merged = merged;
    a.packing.runs_by_pixel = a.product.groups > 1 || window.dilation_x > 1;
    if (a.has_floats) choose_float_format(p, &a);
    else choose_integer_format(p, &a);
    a.has_half_sums = takes_half_sums(p, &a);
    return a;
}

/* In integers it must be exact: sums are recovered from 4 or 576 times themselves, modulo 2^32. Staged inputs are not
 * negative, so the larger half of a filter bounds them. Small float weights would grow too much. */
static bool allows_winograd(const pg_algorithm *a, int tile) {
    if (a->has_floats) return a->layer->weight->type == PG_F32;
    const bool is_exact = a->sums->largest_half * 255 < (tile == 2 ? 1 << 29 : 1 << 25);
    return is_exact && !a->is_wide && a->in_type == PG_I8 && a->sums->weights->is_narrow;
}

/* By the shape alone, so that the emulation on another processor makes the same choice. The transforms cost twice as
 * much beside half-precision products, so it takes wide layers, whole tiles of rows, and few wasted outputs. */
static bool takes_half_winograd(pg_planner *p, const pg_algorithm *a) {
    const pg_window *w = &a->product.window;
    const int64_t tiles = pg_divide_up(w->out_height, 2) * pg_divide_up(w->out_width, 2);
    const bool is_wide = a->product.inputs >= 32 && a->product.inputs % 16 == 0 && a->product.outputs >= 32;
    const bool is_large = tiles >= 16 && 3 * tiles <= (int64_t)w->out_height * w->out_width;
    return is_wide && is_large && pg_suits_winograd(&a->product) &&
           pg_half_exponent(p, a->layer->weight) + WINOGRAD_EXPONENT <= PG_MOST_WEIGHT_EXPONENT;
}

pg_algorithm pg_choose_product(pg_planner *p, const pg_fused_layer *layer, int32_t images, pg_window window,
                               const pg_taps *phase) {
    const pg_algorithm tiles = pg_choose_tiles(p, layer, images, window, phase);
    pg_algorithm other = tiles;
    other.format = PG_AS_READ;
    other.block = 0;
    other.has_half_sums = false;
    if (tiles.has_floats && !layer->activation && !layer->sum && pg_is_thin(&tiles.product, p->target)) {
        other.method = PG_THIN;
        other.packing.form = PG_AS_REAL;
        other.packing.unit = p->tiling.lanes;
        other.packing.lanes = other.packing.columns = 1;
        return other;
    }
    if (phase || p->target->prefer_memory) return tiles;
    if (tiles.has_half_sums && takes_half_winograd(p, &tiles)) {
        other = tiles;
        other.method = PG_WINOGRAD;
        other.packing.winograd_tile = 2;
        other.packing.runs_by_pixel = true;
        return other;
    }

    double least_cost = WINOGRAD_MARGIN;
    for (int tile = 2; tile <= 4; tile += 2) {
        const double cost = pg_winograd_cost(&tiles.product, tile, p->target);
        if (cost >= least_cost || !allows_winograd(&tiles, tile)) continue;
        least_cost = cost;
        other.packing.winograd_tile = tile;
    }
    if (!other.packing.winograd_tile) return tiles;
    other.method = PG_WINOGRAD;
    other.packing.runs_by_pixel = true;
    if (!other.has_floats) {
        other.product.arithmetic = PG_PAIRS;
        other.offset = WINOGRAD_OFFSET;
        other.packing.unit = 2;
    }
    return other;
}

pg_algorithm pg_choose_filter(pg_planner *p, const pg_fused_layer *layer, int32_t images, pg_window window,
                              bool may_use_bytes) {
    pg_algorithm a = start(p, layer, images, window, NULL, 1);
    a.method = PG_FILTER;
    a.packing.columns = p->tiling.lanes;
    if (a.has_floats) return a;
    if (may_use_bytes && p->tiling.dot && a.sums->weights->is_narrow && a.sums->largest <= INT32_MAX) {
        a.product.arithmetic = PG_BYTES;
        a.offset = p->target->set.dot_offset;
        a.packing.form = PG_AS_CENTRED_BYTES;
        a.packing.unit = 4;
    } else {
        a.packing.form = PG_AS_CENTRED_FLOATS;
        a.has_split_biases = a.sums->largest >= 1 << 24;
    }
    return a;
}

/* ---- Packing ---- */

static uint32_t bits_of(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

static float channel_number(const pg_value *constant, int32_t channel, float neutral) {
    return constant ? ((const float *)constant->data)[channel % pg_element_count(constant)] : neutral;
}

/* Of an integer field, the low 32 bits are kept. */
static void fill_channel(const pg_algorithm *a, int32_t i, float real_bias, uint32_t fields[PG_CHANNEL_FIELDS]) {
    const pg_fused_layer *layer = a->layer;
    fields[PG_REAL_BIAS_FIELD] = bits_of(real_bias);
    if (a->has_floats) {
        fields[PG_BIAS_FIELD] = bits_of(real_bias);
        return;
    }
    const float scale = layer->mode == PG_DYNAMIC ? pg_scale(layer->weight, i) : pg_product_multiplier(layer->node, i);
    const int64_t weight_sum = a->sums->weights->outputs[i].sum;
    fields[PG_SCALE_FIELD] = bits_of(scale);
    if (a->product.arithmetic == PG_FLOAT) {
        const int64_t bias = a->sums->biases[i], low = a->has_split_biases ? bias & 0xffff : bias;
        fields[PG_WEIGHT_SUM_FIELD] = bits_of((float)(bias - low));
        fields[PG_REAL_BIAS_FIELD] = bits_of((float)low);
        return;
    }
    const int64_t bias = a->sums->biases[i] - (a->zero_point + a->offset) * weight_sum;
    fields[PG_BIAS_FIELD] = (uint32_t)(a->is_wide ? bias & 0xffff : bias);
    fields[PG_WEIGHT_SUM_FIELD] = (uint32_t)(a->is_wide ? bias >> 16 : weight_sum);
}

static int32_t channel_groups(const pg_algorithm *a) { return a->method == PG_FILTER ? 1 : a->product.groups; }

/* Of one array of the channels' numbers, in which each group fills whole vectors. */
static int64_t channel_bytes(const pg_algorithm *a, int lanes) {
    return channel_groups(a) * pg_round_up(output_count(a->layer) / channel_groups(a), lanes) * PG_CHANNEL_FIELDS * 4;
}

static pg_array pack_channels(pg_planner *p, const pg_algorithm *a) {
    const pg_fused_layer *layer = a->layer;
    const int lanes = p->tiling.lanes;
    pg_key key = key_of(CHANNELS_KEY, a);
    const int32_t rest[] = {lanes, a->offset, a->product.arithmetic, layer->scaling.rounding != NULL};
    memcpy(key.numbers + 8, rest, sizeof rest);
    const pg_cached *cached = pg_find_cached(layer->node->cache, &key);
    if (cached) return pg_cached_bytes(p, cached);

    const bool has_real_bias = layer->bias && layer->mode != PG_INTEGERS;
    const float *real_biases = has_real_bias ? pg_converted_constant(p, layer->bias, PG_AS_REAL) : NULL;
    const int32_t outputs = output_count(layer) / channel_groups(a);
    const int64_t padded = pg_round_up(outputs, lanes), first_bytes = channel_bytes(a, lanes);
    const int64_t bytes = layer->scaling.rounding ? 2 * first_bytes : first_bytes;
    cached = pg_add_cached(&p->guard, layer->node->cache, &key, bytes);
    uint32_t *words = memset(cached->data, 0, (size_t)bytes);
    for (int32_t i = 0; i < output_count(layer); i++) {
        uint32_t fields[PG_CHANNEL_FIELDS] = {0};
        fill_channel(a, i, real_biases ? real_biases[i] : 0, fields);
        uint32_t *first = words + pg_channel_index(i / outputs * padded + i % outputs, 0, lanes);
        for (int field = 0; field < PG_CHANNEL_FIELDS; field++) first[field * lanes] = fields[field];
        if (!layer->scaling.rounding) continue;
        uint32_t *second = first + first_bytes / 4;
        second[PG_FACTOR_FIELD * lanes] = bits_of(channel_number(layer->scaling.factors, i, 1));
        second[PG_OFFSET_FIELD * lanes] = bits_of(channel_number(layer->scaling.offsets, i, 0));
    }
    return pg_cached_bytes(p, cached);
}

static bool has_zero_points(const pg_value *weight) {
    for (int32_t i = 0; i < weight->quantization.zero_point_count; i++)
        if (pg_zero_point(weight, i) != (weight->type == PG_U8 ? 128 : 0)) return true;
    return false;
}

static pg_array pack_scales(pg_planner *p, const pg_algorithm *a, bool with_zero_points) {
    pg_packing how = a->packing;
    how.form = with_zero_points ? PG_AS_SCALES_AND_ZERO_POINTS : PG_AS_SCALES;
    if (!a->layer->weight->quantization.block_size) {
        how.height = how.width = 1;
        how.down = how.across = (pg_taps){0, 1, 1};
    }
    return pg_pack(p, a->layer->weight, &how);
}

pg_layer pg_apply_algorithm(pg_planner *p, const pg_algorithm *a, int64_t rows, pg_array *operands) {
    const pg_fused_layer *layer = a->layer;
    pg_layer params = {
        .window = a->product.window,
        .groups = a->product.groups,
        .in_channels = a->product.inputs,
        .out_channels = a->product.outputs,
        .arithmetic = a->product.arithmetic,
        .in_type = a->in_type,
        .in_zero_point = a->zero_point,
        .in_offset = a->offset,
        .weights = a->format,
        .block = a->block,
        .has_zero_points = a->block && has_zero_points(layer->weight),
        .epilogue = pg_epilogue_of(p, layer, a->out_type),
    };
    params.epilogue.steps_fit = a->sums && a->sums->steps_fit;
    if (layer->scaling.rounding) params.epilogue.rounding.scaling_at = pg_size(p, channel_bytes(a, p->tiling.lanes));
    pg_choose_chunks(&params, pg_product_depth(&a->product), rows, p->target);
    if (a->is_wide) { /* A chunk's own sums must fit in 32 bits. */
        params.chunk = (int32_t)pg_min(params.chunk, a->sums->weights->is_narrow ? 254 : 126);
        params.block_rows = (int32_t)pg_min(rows, 96);
    }
    if (a->has_half_sums)
        params.halves = (pg_halves){
            .lines = (int32_t)pg_divide_up(rows, params.window.out_width),
            .weight_exponent = pg_half_exponent(p, layer->weight) + (a->method == PG_WINOGRAD ? WINOGRAD_EXPONENT : 0),
            .emulated = !p->target->set.has_half_arithmetic,
        };
    operands[PG_WEIGHTS] = pg_pack(p, layer->weight, &a->packing);
    operands[PG_CHANNELS] = pack_channels(p, a);
    if (params.epilogue.has_table) operands[PG_EXTRA] = pg_table_of(p, layer->activation, PG_I8, 256);
    if (a->block) operands[PG_EXTRA] = pack_scales(p, a, params.has_zero_points);
    return params;
}
