/* The sizes of packed weights and working space. Kernels and the check of their extents both use these. */
#ifndef PG_LAYOUT_H
#define PG_LAYOUT_H

#include "params.h"

#define PG_CACHE_LINE 64
#define PG_CHANNEL_FIELDS 4
#define PG_FILTER_PIXELS 8
#define PG_TALLEST_BYTE_FILTER 7
#define PG_ATTENTION_ROWS 48
#define PG_SLACK (2 * PG_CACHE_LINE) /* After a buffer that whole vectors may overrun. */

/* What packing depends on: floats in a vector, vectors in a panel, and bytes that a dot product sums into a lane. */
typedef struct {
    int lanes, panel, dot;
} pg_tiling;

PG_INLINE int64_t pg_min(int64_t a, int64_t b) { return a < b ? a : b; }
PG_INLINE int64_t pg_max(int64_t a, int64_t b) { return a > b ? a : b; }
PG_INLINE int64_t pg_clamp(int64_t x, int64_t low, int64_t high) { return pg_min(pg_max(x, low), high); }
PG_INLINE int64_t pg_round_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit * unit; }
PG_INLINE int64_t pg_divide_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit; }
PG_INLINE int64_t pg_aligned(int64_t bytes) { return pg_round_up(bytes, PG_CACHE_LINE); }

/* Where part `i` of `count` things in `parts` starts. */
PG_INLINE int32_t pg_part(int32_t count, int32_t i, int32_t parts) {
    return i == 0 ? 0 : i == parts ? count : (int32_t)((int64_t)count * i / parts);
}

PG_INLINE ptrdiff_t pg_type_size(int type) {
    return type == PG_I64 ? 8 : type == PG_F32 || type == PG_I32 ? 4 : type == PG_I16 || type == PG_F16 ? 2 : 1;
}

/* One task's share of a `pg_split`. */
typedef struct {
    int32_t image, first, count, part;
} pg_share;

PG_INLINE pg_share pg_share_of(const pg_split *split, int32_t lines, int32_t task) {
    const int32_t strips = (lines - 1) / split->lines + 1, strip = task / split->parts;
    const int32_t first = strip % strips * split->lines;
    return (pg_share){strip / strips, first, (int32_t)pg_min(split->lines, lines - first), task % split->parts};
}

/* Input lines or pixels, padding included, under `count` outputs. */
PG_INLINE int64_t pg_span_y(const pg_window *w, int64_t count) {
    return (count - 1) * w->stride_y + (int64_t)(w->kernel_y - 1) * w->dilation_y + 1;
}

PG_INLINE int64_t pg_span_x(const pg_window *w, int64_t count) {
    return (count - 1) * w->stride_x + (int64_t)(w->kernel_x - 1) * w->dilation_x + 1;
}

PG_INLINE int64_t pg_image_bytes(const pg_layer *l) {
    return (int64_t)l->window.height * l->window.width * l->groups * l->in_channels * pg_type_size(l->in_type);
}

/* Bytes of one input value as a tile reads it. */
PG_INLINE ptrdiff_t pg_read_size(const pg_layer *l) {
    return l->arithmetic == PG_FLOAT ? 4 : l->arithmetic == PG_PAIRS ? 2 : 1;
}

/* A line of the window is one run, unless its pixels are apart. */
PG_INLINE int32_t pg_runs_across(const pg_layer *l) {
    return l->groups == 1 && l->window.dilation_x == 1 ? 1 : l->window.kernel_x;
}

PG_INLINE int64_t pg_run_bytes(const pg_layer *l) {
    return (int64_t)(pg_runs_across(l) == 1 ? l->window.kernel_x : 1) * l->in_channels * pg_read_size(l);
}

/* Steps of four bytes that hold `bytes`. The weights past the end are zero. */
PG_INLINE int64_t pg_steps(const pg_layer *l, pg_tiling t, int64_t bytes) {
    return l->arithmetic == PG_BYTES && t.dot > 4 ? pg_round_up(bytes, t.dot) / 4 : (bytes + 3) / 4;
}

PG_INLINE int64_t pg_run_steps(const pg_layer *l, pg_tiling t) { return pg_steps(l, t, pg_run_bytes(l)); }
PG_INLINE int64_t pg_channel_steps(const pg_layer *l, pg_tiling t) {
    return pg_steps(l, t, l->in_channels * pg_read_size(l));
}
PG_INLINE int64_t pg_depth(const pg_layer *l, pg_tiling t) {
    return pg_run_steps(l, t) * pg_runs_across(l) * l->window.kernel_y;
}

/* Bytes of `count` weights, a weight being one step of one column. Int4 comes in even counts. */
PG_INLINE int64_t pg_weight_bytes(int weights, int64_t count) {
    return weights == PG_AS_READ          ? 4 * count
           : weights == PG_SCALED_NIBBLES ? count / 2
           : weights == PG_SCALED_BYTES   ? count
                                          : 2 * count;
}

/* Of one vector of columns. */
PG_INLINE int64_t pg_scales_bytes(const pg_layer *l, pg_tiling t) {
    return pg_divide_up(pg_depth(l, t), l->block) * (1 + l->has_zero_points) * 4 * t.lanes;
}

/* Whether tiles cannot read the input where it lies. */
PG_INLINE int pg_is_staged(const pg_layer *l, pg_tiling t) {
    const pg_window *w = &l->window;
    return pg_read_size(l) != pg_type_size(l->in_type) || l->in_offset || w->pad_top || w->pad_left ||
           pg_run_bytes(l) != 4 * pg_run_steps(l, t) || pg_span_y(w, w->out_height) > w->height ||
           pg_span_x(w, w->out_width) > w->width;
}

PG_INLINE int64_t pg_staged_bytes(const pg_layer *l, int64_t lines, int64_t width) {
    return pg_aligned(lines * width * l->groups * l->in_channels * pg_read_size(l)) + PG_SLACK;
}

/* The working space of a matrix product: sums as [vector][row], then a chunk of expanded weights or, in half-precision
 * arithmetic, the task's input as halves. */
PG_INLINE int64_t pg_sums_bytes(const pg_layer *l, pg_tiling t) {
    return pg_aligned((l->block_rows + 1LL) * 4 * t.lanes * t.panel);
}

PG_INLINE int64_t pg_halved_bytes(const pg_layer *l, pg_tiling t) {
    const pg_window *w = &l->window;
    const int64_t pixels = pg_span_y(w, l->halves.lines) * pg_max(pg_span_x(w, w->out_width), w->width);
    return pg_aligned(2 * pixels * pg_round_up((int64_t)l->groups * l->in_channels, t.lanes)) + PG_SLACK;
}

PG_INLINE int64_t pg_product_space(const pg_layer *l, pg_tiling t) {
    if (l->halves.lines) return pg_sums_bytes(l, t) + pg_halved_bytes(l, t);
    return pg_sums_bytes(l, t) + (l->weights == PG_AS_READ ? 0 : pg_aligned(l->chunk * 4LL * t.lanes * t.panel));
}

/* A wide product keeps its totals, in two halves, after that. */
PG_INLINE int64_t pg_conv_space(const pg_conv *p, pg_tiling t) {
    return pg_product_space(&p->layer, t) + (p->wide ? 2 * pg_sums_bytes(&p->layer, t) : 0);
}

PG_INLINE int pg_is_depthwise(const pg_direct *p) { return p->in_channels == 1 && p->out_channels == 1; }

/* Offsets into working space, and strides, in bytes. */
typedef struct {
    ptrdiff_t staged, spread, sums, lines, tile, point;
    int64_t total;
} pg_winograd_layout;

PG_INLINE pg_winograd_layout pg_winograd_layout_of(const pg_conv *p, pg_tiling t) {
    const int64_t vector = 4 * t.lanes, side = p->tile + 2, across = pg_divide_up(p->layer.window.out_width, p->tile);
    const int64_t tiles = across * p->split.lines;
    const int64_t tile = pg_round_up(p->layer.in_channels * pg_read_size(&p->layer), vector);
    const int64_t point = pg_aligned(tiles * tile) | PG_CACHE_LINE; /* An odd count of lines spreads over the cache. */
    const int64_t spread = pg_staged_bytes(&p->layer, side, across * p->tile + 2), sums = spread + side * side * point;
    const int64_t lines = sums + pg_aligned(t.panel * (tiles * side * side + 1) * vector);
    return (pg_winograd_layout){0,
                                (ptrdiff_t)spread,
                                (ptrdiff_t)sums,
                                (ptrdiff_t)lines,
                                (ptrdiff_t)tile,
                                (ptrdiff_t)point,
                                lines + across * p->tile * p->tile * vector};
}

/* Floats in one output's weights, for `conv_thin`. */
PG_INLINE int64_t pg_thin_depth(const pg_layer *l, pg_tiling t) {
    return pg_round_up(pg_run_steps(l, t), t.lanes) * pg_runs_across(l) * l->window.kernel_y;
}

/* Output lines that a depthwise convolution sums before it finishes them. */
PG_INLINE int32_t pg_filter_lines(const pg_window *w) { return w->out_width < 64 ? 64 / w->out_width : 1; }

/* Four-byte words in one channel's depthwise weights. */
PG_INLINE int64_t pg_filter_words(const pg_layer *l) {
    return l->window.kernel_y * (l->arithmetic == PG_BYTES ? pg_divide_up(l->window.kernel_x, 4) : l->window.kernel_x);
}

PG_INLINE int pg_has_byte_filter(const pg_window *w) {
    const int across = w->kernel_x == 3 || w->kernel_x == 5 ? w->stride_x <= 2 : w->kernel_x == 7 && w->stride_x == 1;
    return across && w->dilation_x == 1 && w->kernel_y <= PG_TALLEST_BYTE_FILTER;
}

/* Offsets into working space, then strides: of a plane's lines, of the planes, and of the filtered strip's pixels. */
typedef struct {
    ptrdiff_t staged, planes, grouped, sums, filtered, line, plane, pixel;
    int64_t total;
} pg_block_layout;

PG_INLINE pg_block_layout pg_block_layout_of(const pg_block *p, pg_tiling t) {
    const pg_window *w = &p->depthwise.window, *before = &p->expand.window;
    const int bytes = p->depthwise.arithmetic == PG_BYTES;
    const int64_t vector = 4 * t.lanes, step = bytes ? t.lanes : vector, lines = pg_span_y(w, p->split.lines);
    const int64_t vectors = pg_divide_up(p->depthwise.groups, t.lanes);
    const int64_t line =
        pg_round_up(pg_max(pg_span_x(w, w->out_width), (int64_t)w->pad_left + w->width) * step, vector);
    const int64_t plane = pg_aligned(lines * line + (PG_FILTER_PIXELS * step * w->stride_x) + vector) | PG_CACHE_LINE;
    const int64_t pixel = p->has_project ? vectors * t.lanes * pg_read_size(&p->project) : 0;
    const int64_t staged = pg_max(p->has_expand ? pg_product_space(&p->expand, t) : 0,
                                  p->has_project ? pg_product_space(&p->project, t) : 0);
    int64_t planes = staged;
    if (p->has_expand && pg_is_staged(&p->expand, t))
        planes += pg_staged_bytes(&p->expand, pg_span_y(before, pg_min(lines, w->height)), pg_span_x(before, w->width));
    const int64_t grouped = planes + pg_min(t.panel, vectors) * plane, sums = grouped + (bytes ? plane : 0);
    const int64_t filtered = sums + pg_aligned((int64_t)pg_filter_lines(w) * w->out_width * vector);
    return (pg_block_layout){
        (ptrdiff_t)staged, (ptrdiff_t)planes,   (ptrdiff_t)grouped,
        (ptrdiff_t)sums,   (ptrdiff_t)filtered, (ptrdiff_t)line,
        (ptrdiff_t)plane,  (ptrdiff_t)pixel,    filtered + pixel * p->split.lines * w->out_width + PG_SLACK};
}

typedef struct {
    ptrdiff_t keys, values, scores, row;
    int64_t total;
} pg_attention_layout;

PG_INLINE pg_attention_layout pg_attention_layout_of(const pg_attention *p, pg_tiling t) {
    const int64_t keys = pg_aligned((PG_ATTENTION_ROWS + 1) * 4 * t.lanes * t.panel);
    const int64_t row = 4 * pg_round_up(p->keys, t.lanes);
    const int64_t values = keys + pg_aligned(row * p->depth);
    const int64_t scores = values + pg_aligned(4 * pg_round_up(p->value_depth, t.lanes) * p->keys);
    return (pg_attention_layout){(ptrdiff_t)keys, (ptrdiff_t)values, (ptrdiff_t)scores, (ptrdiff_t)row,
                                 scores + row * PG_ATTENTION_ROWS};
}

/* A panel of `width` columns of block weights has a header for each block, and then the words as [block][step][column].
 * A header is the columns' float16 scales, and for int4 their zero points, a byte each. */
PG_INLINE int64_t pg_block_header_bytes(int bits, int64_t width) { return (bits == 4 ? 3 : 2) * width; }

PG_INLINE int64_t pg_block_headers_bytes(const pg_block_weights *w, int64_t width) {
    return pg_aligned(w->blocks * pg_block_header_bytes(w->bits, width));
}

PG_INLINE int64_t pg_block_panel_bytes(const pg_block_weights *w, int64_t width) {
    return pg_block_headers_bytes(w, width) + w->blocks * width * PG_BLOCK * w->bits / 8;
}

/* Bytes 0 to 7 in the order 0 2 4 6 1 3 5 7, which is how the low and the high nibbles of a word of int4 lie. */
PG_INLINE uint64_t pg_evens_first(uint64_t bytes) {
    uint64_t moved = (bytes ^ bytes >> 8) & 0x0000ff000000ff00u;
    bytes ^= moved ^ moved << 8;
    moved = (bytes ^ bytes >> 16) & 0x00000000ffff0000u;
    return bytes ^ moved ^ moved << 16;
}

/* Cached attention holds the scores of so many queries. Their rows are an odd count of cache lines apart. */
#define PG_MOST_CACHED_ROWS 6
PG_INLINE int64_t pg_scores_row(const pg_cache_sizes *cache) { return (int64_t)cache->tiles * PG_CACHE_TILE + 16; }

#endif
