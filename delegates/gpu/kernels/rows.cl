// Kernels that combine the elements along an axis. A tensor is [outer][length][inner], and a row is one run of `length`.
//
// 16 work items, its lanes, share a row and meet in local memory. Lanes past the last row must still reach the
// barriers, so they get a row of no elements. One kernel is compiled at a time, chosen by its name in capitals.

#define LANES 16

typedef struct {
    int rows, length, inner;
} Rows;

typedef struct {
    int row, lane, length, start;  // The row's first element is at `start`.
} Lane;

INLINE Lane lane_in(Rows rows) {
    int row = get_global_id(0) / LANES;
    int start = row / rows.inner * rows.length * rows.inner + row % rows.inner;
    Lane lane = {row, get_global_id(0) % LANES, row < rows.rows ? rows.length : 0, start};
    return lane;
}

// Gives every lane what each of the row's lanes holds. An array serves only once.
#define SHARE(array, value) \
    (array[get_local_id(0)] = value, barrier(CLK_LOCAL_MEM_FENCE), vload16(get_local_id(0) / LANES, array))

INLINE float sum4(float4 x) { return (x.s0 + x.s1) + (x.s2 + x.s3); }
INLINE float sum16(float16 x) { return sum4((x.lo.lo + x.lo.hi) + (x.hi.lo + x.hi.hi)); }
INLINE float min4(float4 x) { return fmin(fmin(x.s0, x.s1), fmin(x.s2, x.s3)); }
INLINE float min16(float16 x) { return min4(fmin(fmin(x.lo.lo, x.lo.hi), fmin(x.hi.lo, x.hi.hi))); }
INLINE float max4(float4 x) { return fmax(fmax(x.s0, x.s1), fmax(x.s2, x.s3)); }
INLINE float max16(float16 x) { return max4(fmax(fmax(x.lo.lo, x.lo.hi), fmax(x.hi.lo, x.hi.hi))); }

// x, with `filler` in the places past `count`.
INLINE float4 first_of(float4 x, int count, float filler) { return select((float4)filler, x, (int4)(0, 1, 2, 3) < count); }

#ifdef SOFTMAX
// For OP_ATTEND, a row that is wholly hidden gives zeros, and with `queries` row i sees only the keys up to i % queries.
KERNEL softmax(int op, global const uchar* x, global uchar* y, Format x_format, Format y_format, Rows rows, int queries) {
    local float peaks[GROUP_SIZE], totals[GROUP_SIZE];
    Lane me = lane_in(rows);
    int seen = queries ? min(me.row % queries + 1, me.length) : me.length;
    float peak = -INFINITY, total = 0.0f;
    for (int i = me.lane; i < seen; i += LANES) peak = fmax(peak, load(x, x_format, me.start + i * rows.inner));
    peak = max16(SHARE(peaks, peak));
    if (op == OP_ATTEND && peak == -INFINITY) peak = 0.0f;
    for (int i = me.lane; i < seen; i += LANES) total += exp(load(x, x_format, me.start + i * rows.inner) - peak);
    total = sum16(SHARE(totals, total));
    for (int i = me.lane; i < me.length; i += LANES) {
        float shifted = load(x, x_format, me.start + i * rows.inner) - peak;
        float result = op == OP_LOG_SOFTMAX ? shifted - log(total) : exp(shifted) / total;
        store(y, y_format, me.start + i * rows.inner, i < seen && total != 0.0f ? result : 0.0f);
    }
}
#endif

#ifdef INTEGER_SOFTMAX
KERNEL integer_softmax(global const uchar* x, global const int* powers, global uchar* y, Format x_format,
                       Format y_format, Rows rows, long unit) {
    local float peaks[GROUP_SIZE];
    local long totals[GROUP_SIZE];
    Lane me = lane_in(rows);
    float peak = -INFINITY;
    for (int i = me.lane; i < me.length; i += LANES) peak = fmax(peak, load(x, x_format, me.start + i * rows.inner));
    peak = max16(SHARE(peaks, peak));
    long total = 0;
    for (int i = me.lane; i < me.length; i += LANES) {
        total += powers[(int)(peak - load(x, x_format, me.start + i * rows.inner))];
    }
    long16 each = SHARE(totals, total);
    long4 four = each.lo.lo + each.lo.hi + each.hi.lo + each.hi.hi;
    long factor = unit / max(four.s0 + four.s1 + four.s2 + four.s3, 1L);
    for (int i = me.lane; i < me.length; i += LANES) {
        long power = powers[(int)(peak - load(x, x_format, me.start + i * rows.inner))];
        store(y, y_format, me.start + i * rows.inner, (int)((power * factor + (1L << 31)) >> 32));
    }
}
#endif

#ifdef NORM
// Layer norm along the last axis; without a bias, RMS norm. Weight and bias are float32.
KERNEL norm(global const uchar* x, global const float* weight, global const float* bias, global uchar* y,
            Format x_format, Format y_format, Rows rows, float epsilon) {
    local float totals[GROUP_SIZE], powers[GROUP_SIZE];
    Lane me = lane_in(rows);
    float4 total = 0.0f, power = 0.0f;
    for (int i = me.lane * 4; bias && i < me.length; i += LANES * 4) {
        total += first_of(load4(x, x_format, me.start + i, me.length - i), me.length - i, 0.0f);
    }
    float mean = sum16(SHARE(totals, sum4(total))) / rows.length;
    for (int i = me.lane * 4; i < me.length; i += LANES * 4) {
        float4 centred = first_of(load4(x, x_format, me.start + i, me.length - i) - mean, me.length - i, 0.0f);
        power += centred * centred;
    }
    float factor = rsqrt(sum16(SHARE(powers, sum4(power))) / rows.length + epsilon);
    for (int i = me.lane * 4; i < me.length; i += LANES * 4) {
        int count = me.length - i;
        float4 result = (load4(x, x_format, me.start + i, count) - mean) * factor * QUAD(float, weight + i, count);
        store4(y, y_format, me.start + i, count, bias ? result + QUAD(float, bias + i, count) : result);
    }
}
#endif

#ifdef REDUCE
// Partial results are kept as bits, since those of OP_SCALED_ADD are integers and the others floats.
INLINE int4 combine(int op, int4 a, int4 b) {
    switch (op) {
        case OP_SCALED_ADD: return a + b;
        case OP_ADD: return as_int4(as_float4(a) + as_float4(b));
        case OP_MUL: return as_int4(as_float4(a) * as_float4(b));
        case OP_MAXIMUM: return as_int4(greater(as_float4(a), as_float4(b)));
        default: return as_int4(lesser(as_float4(a), as_float4(b)));
    }
}

// Quads lie along `inner`, so that four rows are reduced at once and `rows` counts quads. With no inner axis they lie
// along the row, and are folded at the end.
KERNEL reduce(int op, global const uchar* x, global uchar* y, Format x_format, Format y_format, Rows rows, float neutral) {
    local int4 partials[GROUP_SIZE];
    Lane me = lane_in(rows);
    int quads = (rows.inner + 3) / 4, outer = me.row / quads, column = me.row % quads * 4;
    int width = rows.inner == 1 ? 4 : 1;
    int4 result = as_int(neutral);
    for (int i = me.lane * width; i < me.length; i += LANES * width) {
        int count = rows.inner == 1 ? me.length - i : rows.inner - column;
        float4 four = first_of(load4(x, x_format, (outer * rows.length + i) * rows.inner + column, count), count, neutral);
        result = combine(op, result, op == OP_SCALED_ADD ? convert_int4(four) : as_int4(four));
    }
    partials[get_local_id(0)] = result;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me.lane != 0 || me.length == 0) return;
    for (int i = 1; i < LANES; i++) result = combine(op, result, partials[get_local_id(0) + i]);
    if (rows.inner == 1) {
        result = combine(op, result, result.s2301);
        result = combine(op, result, result.s1032);
    }
    float4 reduced = op == OP_SCALED_ADD ? convert_float4(result) : as_float4(result);
    store4(y, y_format, outer * rows.inner + column, rows.inner - column, reduced);
}
#endif

#ifdef QUANTIZE_ROWS
// OpenCL's division may be 2.5 units off in the last place, which would move some inputs to the next step.
INLINE float divide(float a, float b) {
    float quotient = a / b;
    quotient = fma(fma(-quotient, b, a), 1.0f / b, quotient);
    return fma(fma(-quotient, b, a), 1.0f / b, quotient);
}

// For a dynamic layer: each row's own scale, and its int8 steps less their zero point. NaN reaches the row's scale.
KERNEL quantize_rows(global const uchar* x, global short* y, global float* scales, Format x_format, Rows rows) {
    local float lows[GROUP_SIZE], highs[GROUP_SIZE];
    Lane me = lane_in(rows);
    float4 low = 0.0f, high = 0.0f;
    for (int i = me.lane * 4; i < me.length; i += LANES * 4) {
        float4 four = load4(x, x_format, me.start + i, me.length - i);
        low = fmin(low, four);
        high = fmax(high, select(four, (float4)INFINITY, isnan(four)));
    }
    float least = min16(SHARE(lows, min4(low)));  // Not a negated maximum, which Intel's CPU driver turns into 0.
    float scale = divide(max16(SHARE(highs, max4(high))) - least, 255.0f);
    if (scale < FLT_MIN) scale = 1.0f;
    float inverse = divide(1.0f, scale), first = rint(least * inverse);
    if (me.lane == 0 && me.length) scales[me.row] = scale;
    for (int i = me.lane * 4; i < me.length; i += LANES * 4) {
        int count = me.length - i;
        float4 steps = bounded(rint(load4(x, x_format, me.start + i, count) * inverse), first, first + 255.0f);
        short4 four = convert_short4_sat(steps);
        PUT_QUAD(y + me.start + i, four, count)
    }
}
#endif
