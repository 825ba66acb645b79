/* The kernels and their parameters: the whole contract between the planner and the kernels.
 *
 * The C export prints parameters as words, so a struct here holds only 32-bit numbers.
 * A call is a kernel, its parameters, pointers to its operands in the order that a comment here gives, and working
 * space. It is done by running each of its tasks once, in any order and on any threads. */
#ifndef PG_PARAMS_H
#define PG_PARAMS_H

#include "base.h"

/* X(kernel, parameters, file in kernels/). Sets that differ only in their dot products share the second list, and all
 * sets share the third. */
#define PG_DOT_KERNELS(X)                                                                                              \
    X(conv_quantized, pg_conv, conv)                                                                                   \
    X(conv_dequantized, pg_conv, conv)                                                                                 \
    X(conv_wide, pg_conv, wide)                                                                                        \
    X(winograd_integer, pg_conv, winograd)                                                                             \
    X(block_quantized, pg_block, depthwise)                                                                            \
    X(linear_blocks, pg_linear_blocks, blocks)                                                                         \
    X(block_mixed, pg_block, depthwise)                                                                                \
    X(matmul_integer, pg_matmul, matmul)
#define PG_VECTOR_KERNELS(X)                                                                                           \
    X(conv_float, pg_conv, conv)                                                                                       \
    X(conv_half, pg_conv, half)                                                                                        \
    X(conv_thin, pg_conv, thin)                                                                                        \
    X(winograd_float, pg_conv, winograd)                                                                               \
    X(winograd_half, pg_conv, half)                                                                                    \
    X(block_float, pg_block, depthwise)                                                                                \
    X(block_half, pg_block, half)                                                                                      \
    X(depthwise_pixel, pg_block, depthwise)                                                                            \
    X(matmul_float, pg_matmul, matmul)                                                                                 \
    X(attention, pg_attention, matmul)                                                                                 \
    X(quantize_blocks, pg_quantize_blocks, blocks)                                                                     \
    X(cache_write, pg_cache_write, decoding)                                                                           \
    X(cached_attention, pg_cached_attention, decoding)                                                                 \
    X(rotary, pg_rotary, decoding)                                                                                     \
    X(gated, pg_gated, decoding)                                                                                       \
    X(lstm, pg_recurrent, recurrent)                                                                                   \
    X(gru, pg_recurrent, recurrent)                                                                                    \
    X(unary, pg_unary, elementwise)                                                                                    \
    X(binary, pg_binary, elementwise)                                                                                  \
    X(affine, pg_affine, elementwise)                                                                                  \
    X(binary_quantized, pg_binary, quantize)                                                                           \
    X(rescale, pg_rescale, quantize)                                                                                   \
    X(lookup, pg_lookup, quantize)                                                                                     \
    X(quantize_rows, pg_quantize_rows, quantize)                                                                       \
    X(pool_float, pg_pooling, pooling)                                                                                 \
    X(pool_quantized, pg_pooling, pooling)                                                                             \
    X(resize_float, pg_resize, resize)                                                                                 \
    X(resize_quantized, pg_resize, resize)                                                                             \
    X(reduce_float, pg_reduce, reduce)                                                                                 \
    X(reduce_quantized, pg_reduce, reduce)                                                                             \
    X(softmax_float, pg_softmax, rows)                                                                                 \
    X(normalize, pg_normalize, rows)                                                                                   \
    X(roi_align, pg_regions, signals)                                                                                  \
    X(interleave, pg_interleave, movement)
#define PG_SCALAR_KERNELS(X)                                                                                           \
    X(softmax_quantized, pg_softmax, rows)                                                                             \
    X(copy, pg_copy, movement)                                                                                         \
    X(gather, pg_gather, movement)                                                                                     \
    X(gather_blocks, pg_gather_blocks, blocks)                                                                         \
    X(copy_window, pg_copy_window, movement)                                                                           \
    X(unary_library, pg_unary, scalar)                                                                                 \
    X(binary_scalar, pg_binary, scalar)                                                                                \
    X(choose, pg_copy, scalar)                                                                                         \
    X(cast, pg_rescale, scalar)                                                                                        \
    X(cumsum, pg_reduce, scalar)                                                                                       \
    X(scatter, pg_scatter, scalar)                                                                                     \
    X(top_k, pg_top, selection)                                                                                        \
    X(suppress, pg_suppress, selection)                                                                                \
    X(non_zero, pg_mask, selection)                                                                                    \
    X(draw, pg_draw, signals)                                                                                          \
    X(fourier, pg_transform, signals)                                                                                  \
    X(reduce_scalar, pg_reduce, scalar)                                                                                \
    X(conv_direct, pg_direct, direct)                                                                                  \
    X(conv_fixed, pg_direct, direct)                                                                                   \
    X(conv_fixed_wide, pg_direct, direct)                                                                              \
    X(binary_fixed, pg_fixed_binary, fixed)                                                                            \
    X(pool_fixed, pg_fixed_pool, fixed)                                                                                \
    X(normalize_integer, pg_integer_norm, integer_norm)                                                                \
    X(softmax_fixed, pg_fixed_softmax, fixed)
#define PG_KERNELS(X) PG_DOT_KERNELS(X) PG_VECTOR_KERNELS(X) PG_SCALAR_KERNELS(X)

#define PG_MAX_OPERANDS 13
#define PG_RANK 5

/* What a task gives. */
enum { PG_OK, PG_NOT_A_NUMBER, PG_BAD_INDEX, PG_DIVIDED_BY_ZERO, PG_OUTSIDE_CACHE };

/* Element types. The last two are the halves of a byte of two int4, which only `cast` reads. */
enum { PG_F32, PG_I8, PG_I16, PG_I32, PG_I64, PG_U8, PG_BOOL, PG_F16, PG_LOW_I4, PG_HIGH_I4 };

/* Functions of one number. `unary` and epilogues have those before PG_SIGN, and `unary_library` the rest. */
enum {
    PG_IDENTITY,
    PG_CLAMP,
    PG_LEAKY_RELU,
    PG_ABS,
    PG_NEG,
    PG_FLOOR,
    PG_CEIL,
    PG_ROUND,
    PG_RECIPROCAL,
    PG_SQRT,
    PG_RSQRT,
    PG_EXP,
    PG_TANH,
    PG_ERF,
    PG_SIGMOID,
    PG_ELU,
    PG_HARD_SIGMOID,
    PG_HARD_SWISH,
    PG_SILU,
    PG_GELU,
    PG_GELU_TANH,
    PG_SIGN,
    PG_TRUNC,
    PG_EXPM1,
    PG_LOG,
    PG_LOG1P,
    PG_SIN,
    PG_COS,
    PG_TAN,
    PG_ASIN,
    PG_ACOS,
    PG_ATAN,
    PG_SINH,
    PG_COSH,
    PG_ASINH,
    PG_ACOSH,
    PG_ATANH,
    PG_SOFTPLUS,
    PG_LOG2,
    PG_LOG10
};

/* Functions of two, and reductions. `binary` has those before PG_POW. */
enum {
    PG_ADD,
    PG_SUB,
    PG_MUL,
    PG_DIV,
    PG_MAXIMUM,
    PG_MINIMUM,
    PG_PRELU,
    PG_POW,
    PG_ATAN2,
    PG_FLOOR_DIV,
    PG_TRUNC_DIV,
    PG_MOD,
    PG_FMOD,
    PG_AND,
    PG_OR,
    PG_XOR,
    PG_EQUAL,
    PG_NOT_EQUAL,
    PG_LESS,
    PG_LESS_EQUAL,
    PG_GREATER,
    PG_GREATER_EQUAL,
    PG_ARGMAX,
    PG_ARGMIN,
    PG_REPLACE
};

/* What a tile multiplies: floats, pairs of int16, or bytes with a dot-product instruction. */
enum { PG_FLOAT, PG_PAIRS, PG_BYTES };

/* How weights are stored: as a tile reads them; int8 for pairs; float16, int8 or int4 for floats. */
enum { PG_AS_READ, PG_NARROW_PAIRS, PG_HALVES, PG_SCALED_BYTES, PG_SCALED_NIBBLES };

/* The operands of a convolution. A block has the last three again for the layers before and after its depthwise one.
 * PG_EXTRA is the epilogue's table or the weights' scales. */
enum { PG_OUT, PG_IN, PG_RESIDUAL, PG_RANGES, PG_WEIGHTS, PG_CHANNELS, PG_EXTRA };
#define PG_EXPAND_OPERANDS 3
#define PG_PROJECT_OPERANDS 6

/* How a row was quantized as the model ran. */
typedef struct {
    float scale;
    int32_t zero_point;
} pg_range;

typedef struct {
    int32_t op;
    float first, second; /* The bounds of a clamp, or a slope. */
} pg_activation;

/* clamp((a * a_multiplier + b * b_multiplier + offset >> shift) + zero_point), on stored values. */
typedef struct {
    int32_t a_multiplier, b_multiplier, offset, shift, zero_point, low, high;
} pg_sum;

/* Hard-swish, as x * (clamp(x + shift, 0, top) * scale). On steps, the result is clamped and rounded again. */
typedef struct {
    float shift, top, scale, low, high;
    int32_t zero_point;
} pg_swish;

/* A float to int8, as round(clamp(x * multiplier)) + zero_point. */
typedef struct {
    float multiplier, low, high;
    int32_t zero_point;
    int32_t scaling_at; /* In a layer, the bytes from a channel's other numbers to its factor and offset. */
} pg_rounding;

/* In order: the clamp; the activation or the table; the residual, with its own clamp or as `sum` says. Or, in the
 * residual's place, a float result gets a factor and an offset for each channel, and is then rounded. */
typedef struct {
    int32_t type;
    float low, high; /* For a quantized result, in steps from the zero point. */
    int32_t zero_point;
    pg_activation activation;
    int32_t has_table, has_residual;
    int32_t has_swish; /* Whether `swish` gives just what the activation or the table does. */
    pg_swish swish;
    float residual_low, residual_high;
    pg_sum sum;
    int32_t range_for_each_pixel;
    int32_t steps_fit; /* Whether every integer sum, once scaled, is known to lie within int32. */
    int32_t has_rounding;
    pg_rounding rounding;
} pg_epilogue;

/* Padding after follows from the output's size. Negative padding crops. */
typedef struct {
    int32_t height, width, out_height, out_width;
    int32_t kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
} pg_window;

/* Half-precision arithmetic, for a float layer whose weights are PG_HALVES. A sum in halves has so many steps. */
#define PG_HALF_STEPS 64
#define PG_MOST_WEIGHT_EXPONENT 7

typedef struct {
    int32_t lines;           /* The most output lines that a task multiplies for; 0 for float32 arithmetic. */
    int32_t weight_exponent; /* Every weight is smaller than two to this power. */
    int32_t emulated;
} pg_halves;

typedef struct {
    pg_window window;
    int32_t groups, in_channels, out_channels; /* Channels are those of one group. */
    int32_t arithmetic, in_type, in_zero_point, in_offset;
    int32_t weights, block, has_zero_points; /* `block` steps share a scale. */
    int32_t chunk, block_rows;               /* Steps that are multiplied, and rows that are finished, at a time. */
    pg_halves halves;
    pg_epilogue epilogue;
} pg_layer;

/* Tasks: each image in strips of `lines`, and each strip's channels in `parts`. */
typedef struct {
    int32_t images, lines, parts;
} pg_split;

typedef struct {
    pg_layer layer;
    pg_split split;
    int32_t out_image, out_line, out_step; /* Strides of the output and the residual, in elements. */
    int32_t dynamic;                       /* Whether PG_RANGES holds the input's quantization. */
    int32_t tile;                          /* Winograd's output tile, 2 or 4, of whose rows strips are made; or 0. */
    int32_t wide;                          /* Whether sums may pass 32 bits. */
} pg_conv;

typedef struct {
    pg_layer expand, depthwise, project;
    int32_t has_expand, has_project;
    int32_t split_biases; /* Whether biases are too large for floats to add exactly, and so come in two halves. */
    int32_t out_step;     /* From one pixel of the output and the residual to the next, in elements. */
    pg_split split;
} pg_block;

/* Matrices under two batch axes. Strides are in words of four bytes, but an output's in elements. */
typedef struct {
    int32_t outer, inner, row, column;
} pg_strides;

/* Operands: out, a, b, channels. A word holds a float, or two int16 along the depth. The split's lines are rows. */
typedef struct {
    pg_layer layer;
    pg_split split;
    int32_t inner, rows, depth, columns;
    pg_strides out, a, b;
} pg_matmul;

/* Operands: out, query, key, value, mask. */
typedef struct {
    pg_split split;
    int32_t heads, queries, keys, depth, value_depth;
    pg_strides out, query, key, value, mask;
    float scale;
    int32_t has_mask, causal;
} pg_attention;

/* Operands: states, projected inputs, first hidden state, first cell, weights, channels, extra, last hidden state,
 * last cell. A task is one sequence; the layer is the recurrent product. */
typedef struct {
    pg_layer layer;
    int32_t batch, length, size, reverse;
    float clip;
} pg_recurrent;

/* Where an operand's elements lie, in elements from its lowest address. */
typedef struct {
    int32_t start, strides[PG_RANK];
} pg_view;

/* Elementwise work, in tasks of `share` elements. Operands: out, a, b, c. */
typedef struct {
    int32_t sizes[PG_RANK], share;
    pg_view out, a, b, c;
} pg_walk;

typedef struct {
    pg_walk walk;
    pg_activation function;
} pg_unary;

typedef struct {
    pg_walk walk;
    int32_t op, type, out_type;
    float low, high;
    pg_sum sum;
    float multiplier; /* Of a quantized product, with its zero points. */
    int32_t a_zero_point, b_zero_point, zero_point;
} pg_binary;

/* Operands: out, in, factors, offsets. Rows of the input lie `in_row` elements apart. */
typedef struct {
    int32_t rows, length, share, in_row;
    float low, high;
    int32_t has_rounding; /* Otherwise it gives floats. */
    pg_rounding rounding;
} pg_affine;

/* (a - in_zero_point) * multiplier; a quantized output is that rounded and clamped, plus the zero point. */
typedef struct {
    pg_walk walk;
    int32_t in_type, out_type, in_zero_point, zero_point;
    float multiplier, low, high;
} pg_rescale;

/* Operands: out, a, table. The table is indexed by the signed value, from the least. */
typedef struct {
    pg_walk walk;
    int32_t type;
} pg_lookup;

/* For `choose`, c is the condition. */
typedef struct {
    pg_walk walk;
    int32_t size;
} pg_copy;

/* Operands: out, in, ranges. A float output holds the numbers that the integers would stand for. */
typedef struct {
    int32_t rows, length, share, out_type;
} pg_quantize_rows;

/* Operands: out, in, and for an average a float for each output pixel: the divisor, or if quantized the multiplier. */
typedef struct {
    pg_window window;
    pg_split split;
    int32_t channels, type, average, in_zero_point, zero_point;
    float low, high;
} pg_pooling;

/* Operands: out, in, then for rows and for columns the pixels and the weights, each [output][tap]. */
typedef struct {
    pg_split split;
    int32_t height, width, out_height, out_width, channels, taps, type;
} pg_resize;

/* Over the middle axis of [outer][length][inner]. Operands: out, in. A float sum is divided by `scale`, and a quantized
 * one multiplied. */
typedef struct {
    int32_t outer, length, inner, share, op, type, out_type, in_zero_point, zero_point;
    float scale, low, high;
} pg_reduce;

/* Operands: out, in, and if quantized the table of powers. `unit` is 64 bits, low half first. */
typedef struct {
    int32_t rows, length, share, logarithm, type, out_type, unit[2], zero_point, low, high;
} pg_softmax;

/* Operands: out, in, weight, and if `centre` a bias. */
typedef struct {
    int32_t rows, length, share, centre;
    float epsilon;
} pg_normalize;

/* [image][plane][pixel] to [image][pixel][plane], in tasks of `share` pixels. Operands: out, in. */
typedef struct {
    int32_t images, planes, pixels, share, size;
} pg_interleave;

/* Operands: out, in, indices. Each of `count` rows of `depth` indices picks `bytes` from [outer][sizes...][bytes]. */
typedef struct {
    int32_t outer, count, depth, sizes[PG_RANK], bytes, index_type, share;
} pg_gather;

/* Operands: out, updates, indices. Each of `count` rows of `depth` indices combines `length` updates with the elements
 * of [sizes...][length] that it picks. */
typedef struct {
    int32_t count, depth, sizes[PG_RANK], length, index_type, type, op;
} pg_scatter;

/* Operands: out, in, starts. Copies a window out of a whole tensor, or `into` one. */
typedef struct {
    int32_t rank, whole[PG_RANK], window[PG_RANK], size, index_type, into;
} pg_copy_window;

/* How a quantized tensor is stored. The bounds are in steps from the zero point. */
typedef struct {
    int32_t type, zero_point, low, high;
} pg_stored;

/* significand * 2^(shift - 31). */
typedef struct {
    int32_t significand, shift;
} pg_multiplier;

/* The multipliers are floats for `conv_direct`, and the biases int64 for `conv_fixed_wide`. */
enum { PG_DIRECT_OUT, PG_DIRECT_IN, PG_DIRECT_WEIGHTS, PG_DIRECT_BIASES, PG_DIRECT_MULTIPLIERS };
#define PG_DIRECT_BLOCK 8

typedef struct {
    pg_window window; /* If `transposed`, its padding is cropped from the output. */
    pg_split split;
    int32_t groups, in_channels, out_channels, transposed;
    int32_t held; /* Output lines that wait in working space, so that the output may be the input. */
    pg_stored input, weights, out;
    int32_t short_multipliers, weights_for_each_image;
    int32_t float_multipliers; /* For `conv_fixed_wide`: whether each significand holds the bits of a float instead. */
} pg_direct;

typedef struct {
    pg_walk walk;
    int32_t op, headroom;
    pg_stored a, b, result;
    pg_multiplier a_multiplier, b_multiplier, multiplier;
} pg_fixed_binary;

/* Operands: out, in, and for each output pixel what its sum is scaled by: an int32 for PG_DIV, a `pg_multiplier` for
 * PG_MUL, and nothing for PG_MAXIMUM. */
typedef struct {
    pg_window window;
    pg_split split;
    int32_t channels, op;
    pg_stored input, out;
} pg_fixed_pool;

/* Operands: out, in, the table of powers. */
typedef struct {
    int32_t rows, length, share;
} pg_fixed_softmax;

/* Operands: out, in, and `length` int32 gains, then as many offsets. `epsilon` is in halves of 30 bits, low first. */
typedef struct {
    int32_t rows, length, share, centre, epsilon[2], shift;
    pg_stored input, out;
} pg_integer_norm;

/* Operands: values, in, positions. */
typedef struct {
    int32_t rows, length, share, k, largest, type;
} pg_top;

/* Operands: chosen, boxes, scores, count. */
typedef struct {
    int32_t boxes, limit;
    float iou_threshold, score_threshold;
} pg_suppress;

/* The inputs that share a scale, in a weight and in the activations that it multiplies. */
#define PG_BLOCK 32
#define PG_LEAST_BLOCK 1e-30f /* Activations that are all smaller count as zeros. */

/* Within each eight steps, the even ones come first. `sum` is that of the numbers which they stand for. */
typedef struct {
    int8_t steps[PG_BLOCK];
    float scale, sum;
} pg_quantized_block;

/* Operands: out, in. */
typedef struct {
    int32_t count, share;
} pg_quantize_blocks;

typedef struct {
    int32_t columns, blocks, bits;
} pg_block_weights;

/* Operands: out, quantized blocks, packed weights, bias, residual. The split's lines are rows. */
typedef struct {
    pg_block_weights weights;
    pg_split split;
    int32_t rows, has_bias;
    pg_epilogue epilogue;
} pg_linear_blocks;

/* Operands: out, packed weights, indices. */
typedef struct {
    pg_block_weights weights;
    int32_t panel_columns, count, share, index_type;
} pg_gather_blocks;

#define PG_CACHE_TILE 64

typedef struct {
    int32_t heads, tiles, features;
} pg_cache_sizes;

/* Operands: cache, positions, start. A task is one head. */
typedef struct {
    pg_cache_sizes cache;
    int32_t positions, transposed;
} pg_cache_write;

/* Operands: out, query, keys, values, length. Each head of the cache is an image of the split, and serves `group`. */
typedef struct {
    pg_cache_sizes cache;
    pg_split split;
    int32_t positions, group, causal;
    float scale;
} pg_cached_attention;

/* Operands: out, in, cosines, sines. */
typedef struct {
    int32_t positions, heads, features, pairs, share;
} pg_rotary;

/* Operands: out, gate, in. */
typedef struct {
    int32_t count, share;
    pg_activation function;
} pg_gated;

/* Operands: positions, mask, count. */
typedef struct {
    int32_t length;
} pg_mask;

/* Operands: out, in, the image of each box, the boxes. With 0 `samples`, a bin takes one for each of its pixels. */
typedef struct {
    int32_t images, height, width, channels, boxes, out_height, out_width, share;
    int32_t samples, most_samples, aligned, maximum, index_type;
    float scale;
} pg_regions;

/* Operands: out, key. A task has `share` blocks of four. */
typedef struct {
    int32_t count, share, stream, normal;
} pg_draw;

/* Operands: out, in, and the `length` roots of unity, clockwise, as doubles. */
typedef struct {
    int32_t rows, length, share;
} pg_transform;

typedef int (*pg_kernel)(const void *params, void *const *operands, char *space, int32_t task);

#endif
