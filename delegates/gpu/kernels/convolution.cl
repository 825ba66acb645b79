// Plain, grouped and transposed convolution. A linear layer is the case of a 1x1 window, and a matmul is a linear
// layer with a group for each matrix.
//
// weights: [group][block of 8 outputs][window row][window column][input channel][8], padded with zeros.
// A work item computes 4 pixels by 8 channels, reading 4 input channels at a time: 128 multiply-adds for 8 loads.

typedef struct {
    int pixels, groups, depth, outputs;  // Depth and outputs are channels in one group.
    int x_pixel, x_group, y_pixel, y_group;  // Strides, in elements.
    int zero;
    int band;  // This many tiles go to neighbouring work items, which then read the same weights.
} Product;

KERNEL convolution(global const INPUT* x, global const WEIGHT* weights, global const SUM* biases, Product p,
                   Slide down, Slide across, EPILOGUE_PARAMETERS) {
    int id = get_global_id(0), blocks = (p.outputs + 7) / 8;
    int block = id / p.band % (blocks * p.groups), group = block / blocks;
    int first = (id / (p.band * blocks * p.groups) * p.band + id % p.band) * 4;
    if (first >= p.pixels) return;
    Tile tile = tile_at(first, p.pixels, down, across);

    x += group * p.x_group;
    weights += block * down.taps * across.taps * p.depth * 8;
    SUM8 s0 = biases ? vload8(block, biases) : (SUM8)0, s1 = s0, s2 = s0, s3 = s0;
    for (int i = 0; i < down.taps; i++) {
        int4 row = locate(tile.row, i, down);
        for (int j = 0; j < across.taps; j++, weights += p.depth * 8) {
            int4 column = locate(tile.column, j, across), inside = (row | column) >= 0;
            if (!any(inside)) continue;
            // A pixel in the padding reads the first one instead, and drops what it read.
            int4 at = ((tile.image * down.input + row) * across.input + column) * p.x_pixel & inside;
            int c = 0;
            for (; c + 4 <= p.depth; c += 4) {
                global const WEIGHT* w = weights + c * 8;
                SUM8 w0 = READ(WEIGHT, 8, w), w1 = READ(WEIGHT, 8, w + 8);
                SUM8 w2 = READ(WEIGHT, 8, w + 16), w3 = READ(WEIGHT, 8, w + 24);
#define FOUR_CHANNELS(s)                                                  \
    {                                                                     \
        SUM4 a = CENTRED(READ(INPUT, 4, x + at.s + c), p.zero);           \
        a = inside.s ? a : (SUM4)0;                                       \
        s = MULTIPLY_ADD((SUM8)a.s0, w0, s);                              \
        s = MULTIPLY_ADD((SUM8)a.s1, w1, s);                              \
        s = MULTIPLY_ADD((SUM8)a.s2, w2, s);                              \
        s = MULTIPLY_ADD((SUM8)a.s3, w3, s);                              \
    }
                FOUR_CHANNELS(s0) FOUR_CHANNELS(s1) FOUR_CHANNELS(s2) FOUR_CHANNELS(s3)
            }
            for (; c < p.depth; c++) {
                SUM8 w = READ(WEIGHT, 8, weights + c * 8);
#define ONE_CHANNEL(s) s = MULTIPLY_ADD((SUM8)(inside.s ? CENTRED(READ_ONE(INPUT, x + at.s + c), p.zero) : 0), w, s);
                ONE_CHANNEL(s0) ONE_CHANNEL(s1) ONE_CHANNEL(s2) ONE_CHANNEL(s3)
            }
        }
    }

    // The sums take turns in s0, so the epilogue is compiled once and no register needs an index.
    for (int pixel = first; pixel < min(first + 4, p.pixels); pixel++) {
        int start = block % blocks * 8, index = pixel * p.y_pixel + group * p.y_group;
        for (int c = start; c < min(start + 8, p.outputs); c += 4, s0.lo = s0.hi) {
            finish(s0.lo, block * 8 + c - start, tile.image.s0, index + c, p.outputs - c, EPILOGUE_ARGUMENTS);
        }
        s0 = s1, s1 = s2, s2 = s3, tile.image = tile.image.s1230;
    }
}
