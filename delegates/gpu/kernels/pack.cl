// Lays a matmul's second input out as convolution.cl wants its weights, so that one kernel serves both.
//
// x: [matrix][depth][columns], or its transpose. y: [matrix][block of 8 columns][depth][8], padded with zeros.
// A work item writes one quad.

KERNEL pack(global const uchar* x, global uchar* y, Format x_format, Format y_format, int items, int depth,
            int columns, int transposed) {
    int id = get_global_id(0), blocks = (columns + 7) / 8;
    if (id >= items) return;
    int k = id / 2 % depth, block = id / 2 / depth, first = block % blocks * 8 + id % 2 * 4;
    float four[4] = {0};
    for (int i = 0; i < min(4, columns - first); i++) {
        int within = transposed ? (first + i) * depth + k : k * columns + first + i;
        four[i] = load(x, x_format, block / blocks * depth * columns + within);
    }
    store4(y, y_format, id * 4, 4, vload4(0, four));
}
