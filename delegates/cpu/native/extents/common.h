/* Each function fills in the extents of a call from its parameters, and gives 0 if those make no sense.
 *
 * Parameters follow from an untrusted file. So a product of more than two goes through `TIMES`, which saturates, and a
 * layer's sizes are bounded before layout.h, which the kernels share, works with them. */
#ifndef PG_EXTENTS_COMMON_H
#define PG_EXTENTS_COMMON_H

#include "../extents.h"
#include "../sets.h"

#define REQUIRE(condition)                                                                                             \
    if (!(condition)) return 0
#define EXTENTS(type) static int extents_of_##type(const type *p, int kernel, pg_tiling t, pg_extents *e)
#define POSITIVE(...)                                                                                                  \
    all_positive((const int32_t[]){__VA_ARGS__}, sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t))

#define TIMES(...) product((const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* More than any buffer holds, and little enough that a few can be added. */
#define TOO_MANY (1LL << 59)

/* No tensor, padded image or filter has more elements. */
#define MOST_PADDED (1LL << 40)

static int64_t product(const int64_t *factors, size_t count) {
    int64_t result = 1;
    for (size_t i = 0; i < count; i++) {
        if (factors[i] < 0 || (double)result * (double)factors[i] >= (double)TOO_MANY) return TOO_MANY;
        result *= factors[i];
    }
    return result;
}

static int all_positive(const int32_t *numbers, size_t count) {
    while (count > 0) REQUIRE(numbers[--count] > 0);
    return 1;
}

static int is_window(const pg_window *w) {
    return POSITIVE(w->height, w->width, w->out_height, w->out_width, w->kernel_y, w->kernel_x, w->stride_y,
                    w->stride_x, w->dilation_y, w->dilation_x) &&
           pg_span_y(w, w->out_height) < TOO_MANY && pg_span_x(w, w->out_width) < TOO_MANY;
}

static int split_tasks(const pg_split *split, int64_t lines, pg_extents *e) {
    REQUIRE(POSITIVE(split->images, split->lines, split->parts) && split->lines <= lines);
    e->tasks = TIMES(split->images, pg_divide_up(lines, split->lines), split->parts);
    return 1;
}

static int shared_tasks(int64_t count, int32_t share, pg_extents *e) {
    REQUIRE(count > 0 && count <= INT32_MAX && share > 0);
    e->tasks = pg_divide_up(count, share);
    return 1;
}

#endif
