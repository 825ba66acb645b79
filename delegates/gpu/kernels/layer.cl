// What convolution and depthwise convolution share: their types, and the epilogue that follows the sums.
//
// Their inner loops are compiled for each case: INPUT and WEIGHT are the stored types, and SUM is float, int or long.

#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)
#define SUM4 JOIN(SUM, 4)
#define SUM8 JOIN(SUM, 8)

// READ(T, n, p) gives n elements of type T as SUM.
#define READ(T, n, p) JOIN(READ_, T)(n, p)
#define READ_half(n, p) vload_half##n(0, p)
#define READ_float(n, p) vload##n(0, p)
#define READ_char(n, p) JOIN(convert_, JOIN(SUM, n))(vload##n(0, p))
#define READ_uchar READ_char
#define READ_short READ_char

// The same for one element, and for a quad that may be cut short.
#define READ_ONE(T, p) READ_QUAD(T, p, 1).s0
#define READ_QUAD(T, p, count) JOIN(QUAD_, T)(p, count)
#define QUAD_half half_quad
#define QUAD_float(p, count) QUAD(float, p, count)
#define QUAD_char(p, count) JOIN(convert_, SUM4)(QUAD(char, p, count))
#define QUAD_uchar(p, count) JOIN(convert_, SUM4)(QUAD(uchar, p, count))
#define QUAD_short(p, count) JOIN(convert_, SUM4)(QUAD(short, p, count))

#define MULTIPLY_ADD JOIN(MULTIPLY_ADD_, SUM)
#define MULTIPLY_ADD_float mad
#define MULTIPLY_ADD_int mad24  // Mobile GPUs multiply 24 bits at full rate, and 32 bits at a fraction of it.
#define MULTIPLY_ADD_long(a, b, c) ((a) * (b) + (c))

// Integer inputs are centred as they are read, so that padding is zero for every type.
#ifdef INTEGER
#define CENTRED(x, zero) ((x) - (SUM)(zero))
#else
#define CENTRED(x, zero) (x)
#endif

typedef struct {
    Format y;
    int fused;       // OP_NONE, an activation, OP_LOOK_UP, or OP_ADD of the other tensor.
    int dynamic;     // Whether each image has a scale of its own.
    Format layer;    // The layer's own output, which a fused op reads.
    Format other;
    AddScaling sum;
} Epilogue;

// Arrays with an entry for each channel are padded as the weights are.
#define EPILOGUE_PARAMETERS                                                                                         \
    global const float *scales, global const float *offsets, global const float *image_scales,                      \
        global const uchar *other, global uchar *y, Epilogue epilogue
#define EPILOGUE_ARGUMENTS scales, offsets, image_scales, other, y, epilogue

// Turns a quad of sums into outputs, with the very bits that the layer and the fused op would give one after the other.
INLINE void finish(SUM4 sums, int channel, int image, int index, int count, EPILOGUE_PARAMETERS) {
#ifdef INTEGER
    float4 x = convert_float4(sums);
    if (epilogue.dynamic) x *= image_scales[image];
    x = x * vload4(0, scales + channel) + vload4(0, offsets + channel);
#else
    float4 x = sums;
#endif
    if (epilogue.fused != OP_NONE) x = stored(x, epilogue.layer);
    if (epilogue.fused == OP_ADD) {
        float4 residual = load4(other, epilogue.other, index, count);
        if (epilogue.sum.shift) {
            int4 total = convert_int4(x - epilogue.layer.zero) * epilogue.sum.first;
            total += convert_int4(residual) * epilogue.sum.second + (1 << (epilogue.sum.shift - 1));
            x = convert_float4(total >> epilogue.sum.shift);
        } else {
            x += residual;
        }
    } else if (epilogue.fused == OP_LOOK_UP) {
        x = look_up((global const float*)other, x - epilogue.other.zero);
    } else {
        x = activate(epilogue.fused, x);
    }
    store4(y, epilogue.y, index, count, x);
}

// Where a tap of four outputs lies in the input, or -1 in the padding.
INLINE int4 locate(int4 outputs, int tap, Slide slide) {
    int4 at = outputs * slide.stride + (tap * slide.dilation - slide.before);
    if (slide.spread != 1) at = select(at / slide.spread, (int4)(-1), at % slide.spread != 0);
    return select(at, (int4)(-1), (at < 0) | (at >= slide.input));
}

// Four neighbouring output pixels. Those past the end repeat the last, and are not stored.
typedef struct {
    int4 image, row, column;
} Tile;

INLINE Tile tile_at(int first, int pixels, Slide down, Slide across) {
    int4 pixel = min(first + (int4)(0, 1, 2, 3), (int4)(pixels - 1)), line = pixel / across.output;
    Tile tile = {line / down.output, line % down.output, pixel % across.output};
    return tile;
}
