// What every program starts with. The structs are mirrored in arguments.py, which also defines TYPE_* and OP_*.
//
// Tensors are dense and row-major, and work items handle quads: four neighbours along the last axis, which for an
// image are channels. Kernels that memory bounds learn a tensor's type at run time, from its Format. Every work item
// takes the same branch, so that costs little, and one program serves all types.

// Integer ops round each float32 step on its own. Inner loops ask for a multiply-add by name.
#pragma OPENCL FP_CONTRACT OFF

#define GROUP_SIZE 64
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define MAX_RANK 6

// Bad data is reported by the number of its launch. After a run, the host names the earliest.
#define FAULT_PARAMETERS global uint *first_fault, uint fault
#define REPORT_FAULT if (first_fault) atomic_min(first_fault, fault)

// How a tensor is stored. Floats have a zero of 0.
typedef struct {
    int type;
    float zero;
    float scale;      // Reading gives (stored - zero) * scale. Writing multiplies by it, so there it is the inverse.
    float low, high;  // The bounds of what is written, as stored.
} Format;

// A window that slides over images. Tap k of output i is at i * stride - before + k * dilation.
typedef struct {
    int input, output, taps, stride, dilation, before;
    int spread;  // In a transposed convolution, the inputs are this far apart, with zeros between them.
} Slide;

// The sum of two quantized tensors is (a * first + b * second + half) >> shift.
typedef struct {
    int first, second, shift;
} AddScaling;

// These keep NaN, which max, min and clamp drop.
INLINE float4 greater(float4 a, float4 b) { return select(a, b, (b > a) | isnan(b)); }
INLINE float4 lesser(float4 a, float4 b) { return select(a, b, (b < a) | isnan(b)); }
INLINE float4 bounded(float4 x, float low, float high) { return lesser(greater(x, (float4)low), (float4)high); }

// Up to four elements from p on. Where there are fewer, the last one is repeated.
#define QUAD(T, p, count) \
    ((count) >= 4 ? vload4(0, p) : (T##4)((p)[0], (p)[min(1, (count) - 1)], (p)[(count) - 1], (p)[(count) - 1]))

INLINE float4 half_quad(global const half* p, int count) {
    if (count >= 4) return vload_half4(0, p);
    float last = vload_half(count - 1, p);
    return (float4)(vload_half(0, p), vload_half(min(1, count - 1), p), last, last);
}

INLINE float4 load4(global const uchar* p, Format format, int index, int count) {
    float4 stored;
    switch (format.type) {
        case TYPE_FLOAT32: stored = QUAD(float, (global const float*)p + index, count); break;
        case TYPE_FLOAT16: stored = half_quad((global const half*)p + index, count); break;
        case TYPE_INT16: stored = convert_float4(QUAD(short, (global const short*)p + index, count)); break;
        case TYPE_INT8: stored = convert_float4(QUAD(char, (global const char*)p + index, count)); break;
        default: stored = convert_float4(QUAD(uchar, p + index, count));
    }
    return (stored - format.zero) * format.scale;
}

INLINE float load(global const uchar* p, Format format, int index) { return load4(p, format, index, 1).s0; }

// The numbers that a tensor of this format holds for x.
INLINE float4 stored(float4 x, Format format) {
    x *= format.scale;
    if (format.type != TYPE_FLOAT32 && format.type != TYPE_FLOAT16) x = rint(x) + format.zero;
    return bounded(x, format.low, format.high);
}

#define PUT_QUAD(p, four, count)             \
    if (count >= 4) {                        \
        vstore4(four, 0, p);                 \
    } else {                                 \
        (p)[0] = (four).s0;                  \
        if (count > 1) (p)[1] = (four).s1;   \
        if (count > 2) (p)[2] = (four).s2;   \
    }

INLINE void store4(global uchar* p, Format format, int index, int count, float4 x) {
    x = stored(x, format);
    if (format.type == TYPE_FLOAT32) {
        PUT_QUAD((global float*)p + index, x, count)
        return;
    }
    ushort4 bits;
    if (format.type == TYPE_FLOAT16) {
        vstore_half4(x, 0, (private half*)&bits);
    } else {
        bits = convert_ushort4(convert_int4(x));
    }
    if (format.type == TYPE_FLOAT16 || format.type == TYPE_INT16) {
        PUT_QUAD((global ushort*)p + index, bits, count)
    } else {
        uchar4 bytes = convert_uchar4(bits);
        PUT_QUAD(p + index, bytes, count)
    }
}

INLINE void store(global uchar* p, Format format, int index, float x) { store4(p, format, index, 1, (float4)x); }

INLINE float4 look_up(global const float* table, float4 position) {
    int4 at = convert_int4(position);
    return (float4)(table[at.s0], table[at.s1], table[at.s2], table[at.s3]);
}

// The activations that may be fused into a layer. Any other op gives x back.
INLINE float4 activate(int op, float4 x) {
    switch (op) {
        case OP_HARD_SIGMOID: return bounded(x + 3.0f, 0.0f, 6.0f) / 6.0f;
        case OP_HARD_SWISH: return x * bounded(x + 3.0f, 0.0f, 6.0f) / 6.0f;
        case OP_SIGMOID:
        case OP_SILU: return (op == OP_SILU ? x : (float4)1.0f) / (1.0f + exp(-x));
        case OP_GELU: return 0.5f * x * (1.0f + erf(x * M_SQRT1_2_F));
        default: return x;
    }
}
