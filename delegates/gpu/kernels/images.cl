// Pooling and resizing. A work item computes one quad of channels of one output pixel.

typedef struct {
    int image, row, column, channel, index;
} Place;

INLINE Place place_of(int id, int channels, Slide down, Slide across) {
    int quads = (channels + 3) / 4, pixel = id / quads, line = pixel / across.output, channel = id % quads * 4;
    Place place = {line / down.output, line % down.output, pixel % across.output, channel, pixel * channels + channel};
    return place;
}

// The maximum; or, given `factors` for each output position, the sum times its factor.
KERNEL pool(global const uchar* x, global const float* factors, global uchar* y, Format x_format, Format y_format,
            int items, int channels, Slide down, Slide across) {
    if (get_global_id(0) >= items) return;
    Place out = place_of(get_global_id(0), channels, down, across);
    float4 result = factors ? 0.0f : -INFINITY;
    for (int i = 0; i < down.taps; i++) {
        int row = out.row * down.stride - down.before + i * down.dilation;
        if (row < 0 || row >= down.input) continue;
        for (int j = 0; j < across.taps; j++) {
            int column = out.column * across.stride - across.before + j * across.dilation;
            if (column < 0 || column >= across.input) continue;
            int pixel = (out.image * down.input + row) * across.input + column;
            float4 tap = load4(x, x_format, pixel * channels + out.channel, channels - out.channel);
            result = factors ? result + tap : greater(result, tap);
        }
    }
    if (factors) result *= factors[out.row * across.output + out.column];
    store4(y, y_format, out.index, channels - out.channel, result);
}

// `pixels` and `weights` hold the taps of each output row, and then of each output column.
// With a shift, the weights and the inputs are whole numbers, and their blend is exact until one rounding.
KERNEL resize(global const uchar* x, global const int* pixels, global const float* weights, global uchar* y,
              Format x_format, Format y_format, int items, int channels, Slide down, Slide across, int shift) {
    if (get_global_id(0) >= items) return;
    Place out = place_of(get_global_id(0), channels, down, across);
    int rows = out.row * down.taps, columns = (down.output + out.column) * across.taps;
    float4 blend = 0.0f;
    long4 exact = 0;
    for (int i = rows; i < rows + down.taps; i++) {
        for (int j = columns; j < columns + across.taps; j++) {
            int pixel = (out.image * down.input + pixels[i]) * across.input + pixels[j];
            float4 tap = load4(x, x_format, pixel * channels + out.channel, channels - out.channel);
            if (shift) {
                exact += convert_long4(convert_int4(tap)) * (int)(weights[i] * weights[j]);
            } else {
                blend += tap * (weights[i] * weights[j]);
            }
        }
    }
    if (shift) blend = convert_float4(convert_int4((exact + (1 << (shift - 1))) >> shift));
    store4(y, y_format, out.index, channels - out.channel, blend);
}
