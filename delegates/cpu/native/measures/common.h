/* A measure fills in the extents of a call from its parameters, and gives 0 if those make no sense. */
#ifndef PG_MEASURES_COMMON_H
#define PG_MEASURES_COMMON_H

#include "../extents.h"
#include "../sets.h"

#define REQUIRE(condition) if (!(condition)) return 0
#define MEASURE(type) static int measure_##type(const type *p, int kernel, pg_tiling t, pg_extents *e)
#define POSITIVE(...)                                                                                                  \
    all_positive((const int32_t[]){__VA_ARGS__}, sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t))

static int all_positive(const int32_t *numbers, size_t count) {
    while (count > 0) REQUIRE(numbers[--count] > 0);
    return 1;
}

static int is_window(const pg_window *w) {
    return POSITIVE(w->height, w->width, w->out_height, w->out_width, w->kernel_y, w->kernel_x, w->stride_y,
                    w->stride_x, w->dilation_y, w->dilation_x);
}

static int split_tasks(const pg_split *split, int64_t lines, pg_extents *e) {
    REQUIRE(POSITIVE(split->images, split->lines, split->parts));
    e->tasks = split->images * pg_divide_up(lines, split->lines) * split->parts;
    return 1;
}

static int shared_tasks(int64_t count, int32_t share, pg_extents *e) {
    REQUIRE(count > 0 && count <= INT32_MAX && share > 0);
    e->tasks = pg_divide_up(count, share);
    return 1;
}

#endif
