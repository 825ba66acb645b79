// Kernels that move bytes and never look at them. A work item moves one unit of `width` bytes: 1, 2, 4, 8 or 16.

typedef struct {
    int items, rank, x_start, y_start;
    int sizes[MAX_RANK], x[MAX_RANK], y[MAX_RANK];  // Innermost axis first: sizes, and the strides of each side.
} Copy;

INLINE void move(global const uchar* x, int from, global uchar* y, int to, int width) {
    switch (width) {
        case 16: ((global uint4*)y)[to] = ((global const uint4*)x)[from]; break;
        case 8: ((global uint2*)y)[to] = ((global const uint2*)x)[from]; break;
        case 4: ((global uint*)y)[to] = ((global const uint*)x)[from]; break;
        case 2: ((global ushort*)y)[to] = ((global const ushort*)x)[from]; break;
        default: y[to] = x[from];
    }
}

// One strided view to another: transposes, slices, broadcasts, and the parts of a concatenation or a padded tensor.
KERNEL copy(global const uchar* x, global uchar* y, Copy walk, int width) {
    int rest = get_global_id(0), from = walk.x_start, to = walk.y_start;
    if (rest >= walk.items) return;
    for (int axis = 0; axis < walk.rank; rest /= walk.sizes[axis++]) {
        int position = rest % walk.sizes[axis];
        from += position * walk.x[axis];
        to += position * walk.y[axis];
    }
    move(x, from, y, to, width);
}

// x: [outer][length][inner] to y: [outer][count][inner]. A wide index is two words, of which the low one comes first.
KERNEL gather(global const uchar* x, global const int* indices, global uchar* y, int items, int length, int count,
              int inner, int wide, int width, FAULT_PARAMETERS) {
    int id = get_global_id(0);
    if (id >= items) return;
    int position = id / inner % count, index = indices[position << wide];
    if (index < -length || index >= length || (wide && indices[2 * position + 1] != index >> 31)) {
        REPORT_FAULT;
        index = 0;
    }
    move(x, (id / inner / count * length + (index < 0 ? index + length : index)) * inner + id % inner, y, id, width);
}
