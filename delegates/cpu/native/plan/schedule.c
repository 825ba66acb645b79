#include "schedule.h"

#include <math.h>

#define FINISHED_ROWS 48
#define MOST_ROWS 240

/* What one core draws from beyond its own caches. */
#define BYTES_PER_CYCLE 5.0

static int64_t lanes(const pg_target *target) { return target->set.tiling.lanes; }
static int64_t columns(const pg_target *target) { return lanes(target) * target->set.tiling.panel; }
static int64_t pixels(const pg_window *w) { return (int64_t)w->out_height * w->out_width; }
static int64_t read_size(const pg_product *p) {
    return p->arithmetic == PG_FLOAT ? 4 : p->arithmetic == PG_PAIRS ? 2 : 1;
}
static int64_t weight_bytes(const pg_product *p) { return (int64_t)p->groups * p->outputs * pg_product_depth(p) * 4; }

static bool is_plain(const pg_window *w) {
    return w->stride_y == 1 && w->stride_x == 1 && w->dilation_y == 1 && w->dilation_x == 1 && !w->pad_top &&
           !w->pad_left;
}

bool pg_is_pointwise(const pg_window *w) {
    return is_plain(w) && pg_window_taps(w) == 1 && w->out_height == w->height && w->out_width == w->width;
}

bool pg_covers_image(const pg_window *w) {
    return is_plain(w) && pixels(w) == 1 && w->kernel_y == w->height && w->kernel_x == w->width;
}

/* Of one step of one vector, at two instructions a cycle. With VNNI a step of int16 pairs is one instruction. */
static double step_cycles(int arithmetic, const pg_target *target) {
    if (arithmetic == PG_PAIRS) return target->set.dot_offset ? 0.5 : 1;
    return arithmetic == PG_BYTES ? 2.0 / target->set.tiling.dot : 0.5;
}

int64_t pg_product_depth(const pg_product *p) {
    return pg_window_taps(&p->window) * pg_round_up(p->inputs * read_size(p), p->arithmetic == PG_BYTES ? 8 : 4) / 4;
}

/* The steps, an epilogue, and the weights' way from memory. */
double pg_product_cycles(const pg_product *p, const pg_target *target) {
    const double vectors =
        (double)(p->images * pixels(&p->window) * p->groups * pg_divide_up(p->outputs, lanes(target)));
    const double each = (double)pg_product_depth(p) * step_cycles(p->arithmetic, target) + 3;
    return vectors * each + (double)weight_bytes(p) / BYTES_PER_CYCLE / 2;
}

/* A chunk shares the second-level cache with the next one and with the rows. Weights that are expanded for only a few
 * rows go through the first-level cache. */
void pg_choose_chunks(pg_layer *layer, int64_t depth, int64_t rows, const pg_target *target) {
    int64_t bytes = target->cache_bytes / 6;
    if (layer->weights != PG_AS_READ && rows <= PG_TILE_ROWS) bytes = pg_min(bytes, 16 << 10);
    const int64_t most = pg_max(bytes / (4 * columns(target)), 2);
    layer->chunk = (int32_t)pg_round_up(pg_divide_up(depth, pg_divide_up(depth, most)), 2);
    layer->block_rows = (int32_t)pg_min(rows, depth <= most ? FINISHED_ROWS : MOST_ROWS);
}

static int64_t threads_for(double cycles, const pg_target *target) {
    return (int64_t)fmax(fmin(target->shares, 2 * cycles / (double)target->shared_cycles), 1);
}

static bool shares_evenly(int64_t panels, int64_t threads) {
    return (double)pg_round_up(panels, threads) <= 1.15 * (double)panels;
}

typedef struct {
    int64_t images, height;
    int64_t most_lines, line_multiple;
    int64_t panels, threads;
    bool prefers_panels;
} cutting;

/* Even strips of at most about `most_lines`, in a count that threads can share; or else shared panels. */
static pg_split cut(cutting c) {
    int64_t strips = pg_divide_up(c.height, pg_clamp(c.most_lines, 1, c.height)), parts = 1;
    if (c.images * strips % c.threads && c.images * strips < 4 * c.threads) {
        if (c.prefers_panels || c.height < c.threads) parts = pg_min(c.panels, c.threads);
        else strips = pg_min(pg_round_up(strips, c.threads), c.height);
    }
    const int64_t lines = pg_min(pg_round_up(pg_divide_up(c.height, strips), c.line_multiple), c.height);
    return (pg_split){(int32_t)c.images, (int32_t)lines, (int32_t)parts};
}

/* Every strip reads all weights, so strips grow with the weights until they fill half the cache. */
pg_split pg_split_product(const pg_product *p, const pg_target *target) {
    const pg_window *w = &p->window;
    const int64_t threads = threads_for(pg_product_cycles(p, target), target), half_cache = target->cache_bytes / 2;
    const int64_t line_bytes = (int64_t)w->stride_y * w->width * p->groups * p->inputs * read_size(p);
    const int64_t by_weights = pg_min(pg_max(weight_bytes(p), 16 << 10), half_cache) / line_bytes;
    const int64_t by_pixels = pg_divide_up(pg_min(96, target->cache_bytes >> 12), w->out_width);
    const int64_t by_halo = pg_min(2 * pg_halo(w), half_cache / line_bytes);
    const int64_t panels = p->groups * pg_divide_up(p->outputs, columns(target));
    const bool has_more_weights = (double)weight_bytes(p) > (double)line_bytes * w->out_height;
    return cut((cutting){
        .images = p->images,
        .height = w->out_height,
        .most_lines = pg_max(by_weights, pg_max(by_pixels, by_halo)),
        .line_multiple = w->out_width == 1 ? 6 : 1,
        .panels = panels,
        .threads = threads,
        .prefers_panels = has_more_weights && (shares_evenly(panels, threads) || pixels(w) < PG_TILE_ROWS * threads),
    });
}

/* ---- Winograd's algorithm ---- */

/* Rows of tiles in a strip. Small weights stay in the cache beside it; large ones stream, so it should be long. */
static int64_t winograd_rows(const pg_product *p, int tile, const pg_target *target) {
    const int64_t points = (tile + 2) * (tile + 2), across = pg_divide_up(p->window.out_width, tile);
    const int64_t size = p->arithmetic == PG_FLOAT ? 4 : 2; /* Integers are transformed as int16. */
    const int64_t row_bytes = across * points * (p->inputs * size + 4 * pg_min(p->outputs, columns(target)));
    const int64_t weights = points * p->inputs * p->outputs * size, cache = target->cache_bytes;
    if (weights <= cache * 6 / 10) return pg_max((cache * 8 / 10 - weights) / 2 / row_bytes, pg_divide_up(12, across));
    return pg_max(cache / row_bytes, pg_divide_up(PG_TILE_ROWS, across));
}

pg_split pg_split_winograd(const pg_product *p, int tile, const pg_target *target) {
    const int64_t rows = pg_divide_up(p->window.out_height, tile), across = pg_divide_up(p->window.out_width, tile);
    const int64_t threads = threads_for(pg_product_cycles(p, target), target);
    const int64_t panels = pg_divide_up(p->outputs, columns(target));
    return cut((cutting){
        .images = p->images,
        .height = rows,
        .most_lines = winograd_rows(p, tile, target),
        .line_multiple = 1,
        .panels = panels,
        .threads = threads,
        .prefers_panels = p->outputs > 2 * rows * across && shares_evenly(panels, threads),
    });
}

static double overlapped(double compute_cycles, double fetched_bytes) {
    const double fetch_cycles = fetched_bytes / BYTES_PER_CYCLE;
    return fmax(compute_cycles, fetch_cycles) + 0.2 * fmin(compute_cycles, fetch_cycles);
}

bool pg_suits_winograd(const pg_product *p) {
    const pg_window *w = &p->window;
    return w->kernel_y == 3 && w->kernel_x == 3 && w->stride_y == 1 && w->stride_x == 1 && w->dilation_y == 1 &&
           w->dilation_x == 1 && p->groups == 1 && p->inputs >= 16;
}

double pg_winograd_cost(const pg_product *p, int tile, const pg_target *target) {
    const pg_window *w = &p->window;
    if (!pg_suits_winograd(p) || lanes(target) == 1) return INFINITY;

    const bool has_floats = p->arithmetic == PG_FLOAT;
    const int64_t steps = has_floats ? p->inputs : pg_divide_up(p->inputs, 2), rows = pg_divide_up(w->out_height, tile);
    const double vectors = (double)pg_divide_up(p->outputs, lanes(target)), points = (tile + 2) * (tile + 2);
    const double tiles = (double)(rows * pg_divide_up(w->out_width, tile));
    const double weights = 4 * points * (double)steps * p->outputs;
    const bool streams = weights > 0.6 * (double)target->cache_bytes;
    const double passes = streams ? (double)pg_divide_up(rows, winograd_rows(p, tile, target)) : 1;
    const double point_cycles = lanes(target) == 16 ? 3 : 6; /* AVX-512 holds most of a tile in its registers. */
    const double transforms = tiles * points * point_cycles * ((double)pg_divide_up(steps, lanes(target)) + vectors);
    const double each = (double)steps * step_cycles(has_floats ? PG_FLOAT : PG_PAIRS, target) + 2;
    const double winograd = transforms + overlapped(1.1 * tiles * points * vectors * each, passes * weights);

    const double direct =
        (double)pixels(w) * vectors * (double)pg_product_depth(p) * step_cycles(p->arithmetic, target);
    return winograd / overlapped(direct, 9.0 * p->inputs * p->outputs * (has_floats ? 4 : 1));
}

/* A partial vector costs about as much as three. */
bool pg_is_thin(const pg_product *p, const pg_target *target) {
    if (p->groups != 1 || 2LL * p->outputs > lanes(target)) return false;
    const int64_t run = (int64_t)p->inputs * (p->window.dilation_x == 1 ? p->window.kernel_x : 1);
    const int64_t depth = pg_product_depth(p);
    const int64_t vectors = depth / run * (run / lanes(target) + 3 * (run % lanes(target) > 0));
    return (double)(p->outputs * (vectors + 6)) < 0.7 * (double)depth;
}

/* ---- Blocks around a depthwise layer ---- */

double pg_block_cycles(const pg_product *expand, const pg_product *middle, const pg_product *project,
                       const pg_target *target) {
    const int64_t vectors = middle->images * pixels(&middle->window) * pg_divide_up(middle->groups, lanes(target));
    const double filtering = (double)vectors * ((double)pg_window_taps(&middle->window) / 2 + 4);
    return filtering + (expand ? pg_product_cycles(expand, target) : 0) +
           (project ? pg_product_cycles(project, target) : 0);
}

/* Strips compute their halo again, so they fill half the cache, or more if that is too few lines. */
bool pg_split_block(const pg_product *expand, const pg_product *middle, const pg_product *project,
                    const pg_target *target, pg_split *split) {
    const pg_window *w = &middle->window;
    const int64_t threads = threads_for(pg_block_cycles(expand, middle, project, target), target), halo = pg_halo(w);
    const int64_t plane_channels = pg_min(pg_round_up(middle->groups, lanes(target)), columns(target));
    const double plane_line = (double)(((int64_t)w->width + w->kernel_x) * read_size(middle) * plane_channels);
    const double filtered_line = project ? (double)w->out_width * middle->groups * (double)read_size(project) : 0;
    const double budget = (double)(target->cache_bytes / (expand ? 2 : 8)) - (double)halo * plane_line;
    const int64_t most = (int64_t)fmax(budget / (w->stride_y * plane_line + filtered_line), 1);
    cutting c = {middle->images, w->out_height, .line_multiple = 1, .panels = 1, .threads = threads};
    if (!project) {
        c.most_lines = pg_max(most, 2 * halo);
        c.panels = pg_divide_up(middle->groups, columns(target));
        c.prefers_panels = shares_evenly(c.panels, threads) && w->out_height < 16 * threads;
        *split = cut(c);
        return true;
    }
    const int64_t least = pg_max(pg_divide_up(96, w->out_width), expand ? pg_divide_up(3 * halo, w->stride_y) : 1);
    c.most_lines = pg_max(most, pg_divide_up(w->out_height, pg_max(w->out_height / least, 1)));
    *split = cut(c);
    const bool has_enough_strips = middle->images * pg_divide_up(w->out_height, split->lines) >= threads;
    return has_enough_strips && split->lines >= pg_min(least, w->out_height);
}
