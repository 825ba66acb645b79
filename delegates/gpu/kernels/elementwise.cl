// Elementwise ops of up to three inputs, which broadcast. The output is dense.
//
// With RARE defined it also holds the ops that few models use, which would slow every model's compilation.
// With PLAIN defined it works on plain integers and bools instead of real numbers.

typedef struct {
    int items, rank;
    int sizes[MAX_RANK], a[MAX_RANK], b[MAX_RANK], c[MAX_RANK];  // Innermost axis first: sizes, and each input's strides.
} Walk;

// Where the elements of a, b and c are that meet at a column of a line of the output.
INLINE int3 find(const Walk* walk, int line, int column) {
    int3 at = column * (int3)(walk->a[0], walk->b[0], walk->c[0]);
    for (int axis = 1; axis < walk->rank; line /= walk->sizes[axis++]) {
        at += line % walk->sizes[axis] * (int3)(walk->a[axis], walk->b[axis], walk->c[axis]);
    }
    return at;
}

#ifndef PLAIN

INLINE float4 truth(int4 mask) { return select((float4)0.0f, (float4)1.0f, mask); }

INLINE float4 apply(int op, float4 a, float4 b, float4 c, AddScaling sum) {
    switch (op) {
        case OP_ADD: return a + b;
        case OP_SUB: return a - b;
        case OP_MUL: return a * b;
        case OP_DIV: return a / b;
        case OP_SCALED_ADD: {
            long4 total = convert_long4(convert_int4(a)) * sum.first + convert_long4(convert_int4(b)) * sum.second;
            return convert_float4(convert_int4_sat((total + (1 << (sum.shift - 1))) >> sum.shift));
        }
        case OP_MAXIMUM: return greater(a, b);
        case OP_MINIMUM: return lesser(a, b);
        case OP_PRELU: return select(a * b, a, a > 0.0f);
        case OP_EQUAL: return truth(a == b);
        case OP_NOT_EQUAL: return truth(a != b);
        case OP_LESS: return truth(a < b);
        case OP_LESS_EQUAL: return truth(a <= b);
        case OP_GREATER: return truth(a > b);
        case OP_GREATER_EQUAL: return truth(a >= b);
        case OP_WHERE: return select(c, b, a != 0.0f);
        case OP_ABS: return fabs(a);
        case OP_NEG: return -a;
        case OP_SIGN: return select(sign(a), a, isnan(a));
        case OP_FLOOR: return floor(a);
        case OP_CEIL: return ceil(a);
        case OP_ROUND: return rint(a);
        case OP_TRUNC: return trunc(a);
        case OP_RECIPROCAL: return 1.0f / a;
        case OP_SQRT: return sqrt(a);
        case OP_RSQRT: return rsqrt(a);
        case OP_EXP: return exp(a);
        case OP_TANH: return tanh(a);
#ifdef RARE
        case OP_POW: return pow(a, b);
        case OP_LOG: return log(a);
        case OP_LOG1P: return log1p(a);
        case OP_EXPM1: return expm1(a);
        case OP_SIN: return sin(a);
        case OP_COS: return cos(a);
        case OP_ERF: return erf(a);
        case OP_ELU: return select(expm1(a), a, a > 0.0f);
        case OP_SOFTPLUS: return greater(a, (float4)0.0f) + log1p(exp(-fabs(a)));
        case OP_GELU_TANH: return 0.5f * a * (1.0f + tanh(0.7978845608f * (a + 0.044715f * a * a * a)));
#endif
        default: return activate(op, a);
    }
}

// A work item computes one quad. For OP_LOOK_UP, b is the table. NaN is a fault where one is asked for.
KERNEL elementwise(int op, global const uchar* a, global const uchar* b, global const uchar* c, global uchar* y,
                   Format a_format, Format b_format, Format c_format, Format y_format, Walk walk, AddScaling sum,
                   FAULT_PARAMETERS) {
    int id = get_global_id(0), quads = (walk.sizes[0] + 3) / 4;
    if (id >= walk.items) return;
    int line = id / quads, column = id % quads * 4, count = walk.sizes[0] - column;
    int3 at = find(&walk, line, column);

    float4 x = load4(a, a_format, at.s0, walk.a[0] ? count : 1);
    if (op == OP_LOOK_UP) {
        x = look_up((global const float*)b, x);
    } else {
        float4 second = b ? load4(b, b_format, at.s1, walk.b[0] ? count : 1) : x;
        float4 third = c ? load4(c, c_format, at.s2, walk.c[0] ? count : 1) : x;
        x = apply(op, x, second, third, sum);
    }
    if (any(isnan(x))) REPORT_FAULT;
    store4(y, y_format, line * walk.sizes[0] + column, count, x);
}

#else

INLINE long load_integer(global const uchar* p, int type, int index) {
    switch (type) {
        case TYPE_INT64: return ((global const long*)p)[index];
        case TYPE_INT32: return ((global const int*)p)[index];
        case TYPE_INT16: return ((global const short*)p)[index];
        case TYPE_INT8: return ((global const char*)p)[index];
        default: return p[index];
    }
}

// Sums and products wrap, as NumPy's do.
INLINE long apply(int op, long a, long b, long c, bool logical) {
    switch (op) {
        case OP_ADD: return (ulong)a + (ulong)b;
        case OP_SUB: return (ulong)a - (ulong)b;
        case OP_MUL: return (ulong)a * (ulong)b;
        case OP_MAXIMUM: return max(a, b);
        case OP_MINIMUM: return min(a, b);
        case OP_AND: return a & b;
        case OP_OR: return a | b;
        case OP_XOR: return a ^ b;
        case OP_NOT: return logical ? !a : ~a;
        case OP_EQUAL: return a == b;
        case OP_NOT_EQUAL: return a != b;
        case OP_LESS: return a < b;
        case OP_LESS_EQUAL: return a <= b;
        case OP_GREATER: return a > b;
        case OP_GREATER_EQUAL: return a >= b;
        case OP_WHERE: return a ? b : c;
        default: return a;
    }
}

// A work item computes one element: these tensors are masks and positions, and small.
KERNEL elementwise(int op, global const uchar* a, global const uchar* b, global const uchar* c, global uchar* y,
                   int a_type, int b_type, int c_type, int y_type, Walk walk) {
    int id = get_global_id(0);
    if (id >= walk.items) return;
    int3 at = find(&walk, id / walk.sizes[0], id % walk.sizes[0]);
    long second = b ? load_integer(b, b_type, at.s1) : 0, third = c ? load_integer(c, c_type, at.s2) : 0;
    long x = apply(op, load_integer(a, a_type, at.s0), second, third, y_type == TYPE_BOOL);
    switch (y_type) {
        case TYPE_FLOAT32: ((global float*)y)[id] = convert_float(x); break;
        case TYPE_INT64: ((global long*)y)[id] = x; break;
        case TYPE_INT32: ((global int*)y)[id] = x; break;
        case TYPE_INT16: ((global short*)y)[id] = x; break;
        case TYPE_BOOL: y[id] = x != 0; break;
        default: y[id] = x;
    }
}

#endif
