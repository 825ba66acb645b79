// Convolution with one filter for each channel.
//
// weights: [window row][window column][channel], with the channels padded to a multiple of 4.
// A work item computes 4 pixels by 4 channels, and its neighbours take the next channels.

KERNEL depthwise(global const INPUT* x, global const WEIGHT* weights, global const SUM* biases, int pixels,
                 int channels, int zero, Slide down, Slide across, EPILOGUE_PARAMETERS) {
    int id = get_global_id(0), quads = (channels + 3) / 4;
    int channel = id % quads * 4, count = channels - channel, first = id / quads * 4;
    if (first >= pixels) return;
    Tile tile = tile_at(first, pixels, down, across);

    x += channel;
    weights += channel;
    SUM4 s0 = vload4(0, biases + channel), s1 = s0, s2 = s0, s3 = s0;
    for (int i = 0; i < down.taps; i++) {
        int4 row = locate(tile.row, i, down);
        for (int j = 0; j < across.taps; j++, weights += quads * 4) {
            int4 column = locate(tile.column, j, across), inside = (row | column) >= 0;
            int4 at = ((tile.image * down.input + row) * across.input + column) * channels;
            SUM4 w = READ(WEIGHT, 4, weights);
#define ONE_TAP(s) if (inside.s) s = MULTIPLY_ADD(CENTRED(READ_QUAD(INPUT, x + at.s, count), zero), w, s);
            ONE_TAP(s0) ONE_TAP(s1) ONE_TAP(s2) ONE_TAP(s3)
        }
    }

    for (int pixel = first; pixel < min(first + 4, pixels); pixel++) {
        finish(s0, channel, tile.image.s0, pixel * channels + channel, count, EPILOGUE_ARGUMENTS);
        s0 = s1, s1 = s2, s2 = s3, tile.image = tile.image.s1230;
    }
}
