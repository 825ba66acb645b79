#include "weights.h"

#include <stdlib.h>

/* Loops of a fixed length, which compilers turn into vector instructions. */
#define BATCH 64
#define MOST_COLUMNS 64

enum { PACKED_KEY = PG_BLOCKS_KEY + 1, SUMS_KEY, CONVERTED_KEY, EXPONENT_KEY };

/* ---- Elements ---- */

int64_t pg_stored_integer(const pg_value *constant, int64_t i) {
    const void *data = constant->data;
    switch (constant->type) {
    case PG_I4: return ((((const uint8_t *)data)[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8;
    case PG_I8: return ((const int8_t *)data)[i];
    case PG_I16: return ((const int16_t *)data)[i];
    case PG_I32: return ((const int32_t *)data)[i];
    case PG_I64: return ((const int64_t *)data)[i];
    default: return ((const uint8_t *)data)[i];
    }
}

/* Which scale an element has, and through `run` how many elements from it on have the same. */
static int64_t scale_index(const pg_value *constant, int64_t i, int64_t *run) {
    const pg_quantization *q = &constant->quantization;
    *run = PG_MOST_ELEMENTS;
    if (q->axis < 0) return 0;
    int64_t inner = 1;
    for (int32_t axis = q->axis + 1; axis < constant->shape.count; axis++) inner *= constant->shape.numbers[axis];
    const int64_t size = constant->shape.numbers[q->axis], along = i / inner % size;
    *run = inner - i % inner;
    if (!q->block_size) return along;
    *run = inner > 1 ? 1 : pg_min(q->block_size - along % q->block_size, size - along);
    return (i / inner / size * pg_divide_up(size, q->block_size) + along / q->block_size) * inner + i % inner;
}

static void convert_run(const pg_value *constant, pg_form form, int64_t scale_at, int64_t first, int64_t count,
                        void *to) {
    const float scale = pg_scale(constant, scale_at);
    const int32_t zero_point = pg_zero_point(constant, scale_at);
    const int32_t removed = form != PG_AS_SIGNED_BYTES ? zero_point : constant->type == PG_U8 ? 128 : 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t stored = pg_stored_integer(constant, first + i);
        if (form == PG_AS_REAL) ((float *)to)[i] = ((float)stored - (float)zero_point) * scale;
        else if (form == PG_AS_CENTRED_FLOATS) ((float *)to)[i] = (float)(stored - removed);
        else if (form == PG_AS_CENTRED_SHORTS) ((int16_t *)to)[i] = (int16_t)(stored - removed);
        else ((int8_t *)to)[i] = (int8_t)(stored - removed);
    }
}

static int64_t element_bytes(const pg_value *constant, pg_form form) {
    switch (form) {
    case PG_AS_STORED: return pg_type_size(constant->type);
    case PG_AS_SIGNED_BYTES:
    case PG_AS_CENTRED_BYTES: return 1;
    case PG_AS_CENTRED_SHORTS: return 2;
    case PG_AS_SCALES_AND_ZERO_POINTS: return 8;
    default: return 4;
    }
}

static bool is_symmetric(const pg_value *constant) {
    for (int32_t i = 0; i < constant->quantization.zero_point_count; i++)
        if (pg_zero_point(constant, i)) return false;
    return true;
}

static bool is_stored_so(const pg_value *constant, pg_form form) {
    if (form == PG_AS_REAL) return constant->type == PG_F32;
    if (form == PG_AS_CENTRED_BYTES) return constant->type == PG_I8 && is_symmetric(constant);
    return form == PG_AS_STORED || (form == PG_AS_SIGNED_BYTES && constant->type == PG_I8);
}

static void convert(const pg_value *constant, pg_form form, int64_t first, int64_t count, char *to) {
    const int64_t size = element_bytes(constant, form);
    if (form >= PG_AS_SCALES) {
        for (int64_t i = 0; i < count; i++) {
            const int32_t zero_point = pg_zero_point(constant, first + i) - (constant->type == PG_U8 ? 128 : 0);
            memcpy(to + i * size, (float[]){pg_scale(constant, first + i), (float)zero_point}, (size_t)size);
        }
    } else if (constant->type == PG_F16) {
        for (int64_t i = 0; i < count; i++)
            ((float *)to)[i] = half_to_float(((const uint16_t *)constant->data)[first + i]);
    } else {
        for (int64_t done = 0, run; done < count; done += run) {
            const int64_t scale_at = scale_index(constant, first + done, &run);
            run = pg_min(run, count - done);
            convert_run(constant, form, scale_at, first + done, run, to + done * size);
        }
    }
}

const void *pg_converted_constant(pg_planner *p, const pg_value *constant, pg_form form) {
    if (is_stored_so(constant, form)) return constant->data;
    const pg_key key = {{CONVERTED_KEY, form}};
    const pg_cached *cached = pg_find_cached(constant->cache, &key);
    if (cached) return cached->data;
    const int64_t count = pg_element_count(constant);
    cached = pg_add_cached(&p->guard, constant->cache, &key, count * element_bytes(constant, form));
    convert(constant, form, 0, count, cached->data);
    return cached->data;
}

/* ---- One output's filter, as a row of steps ---- */

typedef struct {
    const pg_value *weight;
    const pg_packing *how;
    bool needs_converting, needs_arranging;
    int64_t outputs;                /* Of one merged group. */
    int64_t element, pixel_bytes;   /* As converted: one element, and one tap of one output. */
    int64_t source_bytes;           /* Of one output, as converted. */
    int64_t run_bytes, row_bytes;   /* Padded to whole steps. */
    char *source, *rows, *leftover; /* Working memory: one converted filter, a panel of rows, and what was asked for. */
} packer;

pg_packing pg_plain_packing(const pg_planner *p, const pg_value *weight, pg_form form) {
    const pg_shape shape = pg_shape_of(p, weight);
    const int32_t height = shape.rank == 4 ? shape.at[1] : 1, width = shape.rank == 4 ? shape.at[2] : 1;
    return (pg_packing){form,        height,      width,     {0, 1, height}, {0, 1, width},
                        .groups = 1, .merged = 1, .unit = 1, .lanes = 1,     .columns = 1};
}

static char *workspace(pg_planner *p, int64_t bytes) {
    if (bytes > p->workspace_bytes) {
        free(p->workspace);
        p->workspace_bytes = 0;
        p->workspace = pg_allocate_lines(bytes);
        if (!p->workspace) pg_fail(&p->guard, PG_STATUS_OUT_OF_MEMORY, "there is no memory to pack its weights in");
        p->workspace_bytes = bytes;
    }
    return p->workspace;
}

/* With `spare_panels` more panels of working memory in `leftover`. */
static packer start_packer(pg_planner *p, const pg_value *weight, const pg_packing *how, int spare_panels) {
    const pg_shape shape = pg_shape_of(p, weight);
    packer k = {.weight = weight, .how = how, .element = element_bytes(weight, how->form)};
    int64_t inputs = pg_last_size(&shape);
    if (how->form == PG_AS_STORED && weight->type == PG_I4) inputs /= 2;
    if (how->form >= PG_AS_SCALES)
        inputs = weight->quantization.block_size ? pg_divide_up(inputs, weight->quantization.block_size) : 1;
    k.outputs = shape.at[0] / (how->groups / how->merged);
    k.pixel_bytes = inputs * k.element;
    k.source_bytes = k.pixel_bytes * how->height * how->width;

    const bool has_taps = how->down.count && how->across.count;
    const int64_t lines = has_taps ? how->down.count : 1, pixels = has_taps ? how->across.count : 1;
    k.run_bytes = pg_round_up(k.pixel_bytes * how->merged * (how->runs_by_pixel ? 1 : pixels), k.element * how->unit);
    k.row_bytes = k.run_bytes * lines * (how->runs_by_pixel ? pixels : 1);
    k.needs_converting = !is_stored_so(weight, how->form);
    k.needs_arranging = k.row_bytes != k.source_bytes || how->merged > 1 || how->down.first || how->across.first ||
                        how->down.count != how->height || how->across.count != how->width;

    const int64_t panel_bytes = pg_aligned(k.row_bytes * how->columns) + 4 * BATCH;
    k.source = workspace(p, pg_aligned(k.source_bytes) + (1 + spare_panels) * panel_bytes);
    k.rows = k.source + pg_aligned(k.source_bytes);
    k.leftover = k.rows + panel_bytes;
    return k;
}

/* The row lies in the weight itself if it can, or else in `room`. */
static const char *row_of(const packer *k, int64_t output, char *room) {
    const pg_packing *how = k->how;
    const char *source = k->needs_arranging ? k->source : room;
    if (k->needs_converting) {
        const int64_t count = k->source_bytes / k->element;
        convert(k->weight, how->form, output * count, count, (char *)source);
    } else {
        source = (const char *)k->weight->data + output * k->source_bytes;
    }
    if (!k->needs_arranging) return source;

    memset(room, 0, (size_t)k->row_bytes);
    const int64_t place = output % k->outputs / (k->outputs / how->merged) * k->pixel_bytes;
    const int64_t pixel_step = how->runs_by_pixel ? k->run_bytes : k->pixel_bytes * how->merged;
    const int64_t line_step = how->runs_by_pixel ? k->run_bytes * how->across.count : k->run_bytes;
    for (int64_t y = 0; y < how->down.count; y++) {
        const int64_t line = how->down.first + y * how->down.step;
        for (int64_t x = 0; x < how->across.count; x++) {
            const int64_t tap = line * how->width + how->across.first + x * how->across.step;
            memcpy(room + y * line_step + x * pixel_step + place, source + tap * k->pixel_bytes,
                   (size_t)k->pixel_bytes);
        }
    }
    return room;
}

/* ---- Panels ---- */

/* A batch of steps at a time, so that what is written stays in the first-level cache. */
PG_INLINE void transpose(char *to, const char *const *rows, int64_t width, int64_t steps, const size_t size) {
    for (int64_t first = 0; first < steps; first += BATCH) {
        const int64_t count = pg_min(BATCH, steps - first);
        for (int64_t column = 0; column < width; column++) {
            const char *from = rows[column] + (size_t)first * size;
            char *at = to + (size_t)(first * width + column) * size;
            _Pragma("GCC unroll 8") for (int64_t i = 0; i < count; i++)
                memcpy(at + (size_t)(i * width) * size, from + (size_t)i * size, size);
        }
    }
}

/* The outputs from `first` on of a merged group, with zeros after the last. */
static void fill_panel(const packer *k, int64_t group, int64_t first, int64_t width, int64_t step_bytes, char *to) {
    const char *rows[MOST_COLUMNS];
    for (int64_t column = 0; column < width; column++) {
        char *room = k->rows + column * k->row_bytes;
        const bool exists = first + column < k->outputs;
        rows[column] =
            exists ? row_of(k, group * k->outputs + first + column, room) : memset(room, 0, (size_t)k->row_bytes);
    }
    const int64_t steps = k->row_bytes / step_bytes;
    if (width == 1) memcpy(to, rows[0], (size_t)k->row_bytes);
    else if (step_bytes == 1) transpose(to, rows, width, steps, 1);
    else if (step_bytes == 2) transpose(to, rows, width, steps, 2);
    else if (step_bytes == 4) transpose(to, rows, width, steps, 4);
    else transpose(to, rows, width, steps, 8);
}

/* Winograd's G for each size of tile, times what makes it whole: 2 and 24. */
static const float winograd_two[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
static const float winograd_four[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}};

PG_INLINE void blend(float *restrict to, const float *restrict a, const float *restrict b, const float *restrict c,
                     const float *factors, float scale) {
    const float first = factors[0], second = factors[1], third = factors[2];
    for (int i = 0; i < BATCH; i++) to[i] = (a[i] * first + b[i] * second + c[i] * third) * scale;
}

/* A batch of halves to floats, and back. Every Arm core has instructions for that. */
PG_INLINE void widen_halves(float *restrict to, const void *restrict halves) {
#ifdef PG_ARM64
    for (int i = 0; i < BATCH; i++) to[i] = ((const __fp16 *)halves)[i];
#else
    for (int i = 0; i < BATCH; i++) to[i] = half_to_float(((const uint16_t *)halves)[i]);
#endif
}

PG_INLINE void narrow_to_halves(void *restrict halves, const float *restrict from) {
#ifdef PG_ARM64
    for (int i = 0; i < BATCH; i++) ((__fp16 *)halves)[i] = (__fp16)from[i];
#else
    for (int i = 0; i < BATCH; i++) ((uint16_t *)halves)[i] = float_to_half(from[i]);
#endif
}

/* From [tap][`count`] of floats, halves or int8, by the `element`'s bytes, to [point][`count`] of floats, halves or
 * int16, which stay multiples of the true ones. Points run down the columns of the transformed window. It reads up to
 * a batch too far. */
static void transform_panel(const char *taps, int64_t count, int64_t element, int tile, char *to) {
    const float(*g)[3] = tile == 2 ? winograd_two : winograd_four;
    const float scale = element == 1 ? 1 : tile == 2 ? 1.0f / 4 : 1.0f / 576;
    const int side = tile + 2;
    for (int64_t first = 0; first < count; first += BATCH) {
        const size_t length = (size_t)pg_min(BATCH, count - first);
        float window[9][BATCH], lines[3][BATCH], point[BATCH];
        int16_t shorts[BATCH];
        for (int tap = 0; tap < 9; tap++) {
            const int8_t *bytes = (const int8_t *)taps + tap * count + first;
            if (element == 4) memcpy(window[tap], taps + 4 * (tap * count + first), sizeof window[tap]);
            else if (element == 2) widen_halves(window[tap], taps + 2 * (tap * count + first));
            else
                for (int i = 0; i < BATCH; i++) window[tap][i] = bytes[i];
        }
        for (int x = 0; x < side; x++) {
            for (int i = 0; i < 3; i++) blend(lines[i], window[3 * i], window[3 * i + 1], window[3 * i + 2], g[x], 1);
            for (int y = 0; y < side; y++) {
                const int64_t at = (x * side + y) * count + first;
                blend(point, lines[0], lines[1], lines[2], g[y], scale);
                if (element == 4) {
                    memcpy(to + 4 * at, point, 4 * length);
                    continue;
                }
                if (element == 2) narrow_to_halves(shorts, point);
                else
                    for (int i = 0; i < BATCH; i++) shorts[i] = (int16_t)point[i];
                memcpy(to + 2 * at, shorts, 2 * length);
            }
        }
    }
}

static pg_key key_of(int kind, const pg_packing *how) {
    pg_key key = {{kind}};
    _Static_assert(sizeof *how < sizeof key, "a packing must fit in a key");
    memcpy(key.numbers + 1, how, sizeof *how);
    return key;
}

pg_array pg_pack(pg_planner *p, const pg_value *weight, const pg_packing *how) {
    const pg_key key = key_of(PACKED_KEY, how);
    const pg_cached *cached = pg_find_cached(weight->cache, &key);
    if (cached) return pg_cached_bytes(p, cached);

    const int tile = how->winograd_tile;
    const packer k = start_packer(p, weight, how, tile != 0);
    const int64_t step_bytes = how->form >= PG_AS_SCALES ? 4 : k.element * how->unit;
    const int64_t point_bytes = k.row_bytes / step_bytes / 9 * (k.element == 2 ? 2 : 4);
    const int64_t column_bytes = tile ? point_bytes * (tile + 2) * (tile + 2) : k.row_bytes;
    const int64_t groups = how->groups / how->merged, outputs = pg_round_up(k.outputs, how->lanes);
    cached = pg_add_cached(&p->guard, weight->cache, &key, groups * outputs * column_bytes);

    char *to = cached->data;
    for (int64_t group = 0; group < groups; group++) {
        for (int64_t first = 0; first < outputs; first += how->columns) {
            const int64_t width = pg_min(how->columns, outputs - first);
            fill_panel(&k, group, first, width, step_bytes, tile ? k.leftover : to);
            if (tile) transform_panel(k.leftover, width * k.row_bytes / 9 / k.element, k.element, tile, to);
            to += width * column_bytes;
        }
    }
    pg_release_pages(p->model, weight->data, pg_constant_bytes(weight));
    return pg_cached_bytes(p, cached);
}

/* ---- Sums ---- */

static void add_bytes(const int8_t *row, int64_t count, pg_filter_sums *sums) {
    int64_t done = 0;
    for (; done + 2 * BATCH <= count; done += 2 * BATCH) {
        int16_t sum = 0, absolute_sum = 0;
        for (int i = 0; i < 2 * BATCH; i++) {
            const int16_t x = row[done + i];
            sum = (int16_t)(sum + x);
            absolute_sum = (int16_t)(absolute_sum + (x < 0 ? -x : x));
        }
        sums->sum += sum;
        sums->absolute_sum += absolute_sum;
    }
    for (; done < count; done++) {
        sums->sum += row[done];
        sums->absolute_sum += abs(row[done]);
    }
}

/* Says whether all fit in int8. */
static bool add_shorts(const int16_t *row, int64_t count, pg_filter_sums *sums) {
    bool is_narrow = true;
    for (int64_t i = 0; i < count; i++) {
        sums->sum += row[i];
        sums->absolute_sum += abs(row[i]);
        is_narrow &= row[i] >= INT8_MIN && row[i] <= INT8_MAX;
    }
    return is_narrow;
}

const pg_weight_sums *pg_sum_weights(pg_planner *p, const pg_value *weight, const pg_packing *packing) {
    const bool has_bytes = weight->type != PG_U8 && is_symmetric(weight);
    pg_packing how = pg_plain_packing(p, weight, has_bytes ? PG_AS_CENTRED_BYTES : PG_AS_CENTRED_SHORTS);
    how.height = packing->height;
    how.width = packing->width;
    how.down = packing->down;
    how.across = packing->across;
    const pg_key key = key_of(SUMS_KEY, &how);
    const pg_cached *cached = pg_find_cached(weight->cache, &key);
    if (cached) return cached->data;

    const packer k = start_packer(p, weight, &how, 0);
    const int64_t bytes = (int64_t)sizeof(pg_weight_sums) + k.outputs * (int64_t)sizeof(pg_filter_sums);
    pg_weight_sums *sums = memset(pg_add_cached(&p->guard, weight->cache, &key, bytes)->data, 0, (size_t)bytes);
    sums->is_narrow = true;
    for (int64_t output = 0; output < k.outputs; output++) {
        const void *row = row_of(&k, output, k.rows);
        if (has_bytes) add_bytes(row, k.row_bytes, &sums->outputs[output]);
        else sums->is_narrow &= add_shorts(row, k.row_bytes / 2, &sums->outputs[output]);
    }
    return sums;
}

int32_t pg_half_exponent(pg_planner *p, const pg_value *weight) {
    const pg_key key = {{EXPONENT_KEY}};
    const pg_cached *cached = pg_find_cached(weight->cache, &key);
    if (cached) return *(const int32_t *)cached->data;

    const int16_t *halves = weight->data, *const end = halves + pg_element_count(weight);
    int16_t largest[BATCH] = {0}; /* Magnitudes are ordered as their bits are. */
    for (; end - halves >= BATCH; halves += BATCH)
        for (int i = 0; i < BATCH; i++) {
            const int16_t magnitude = halves[i] & INT16_MAX;
            largest[i] = magnitude > largest[i] ? magnitude : largest[i];
        }
    int64_t bits = 0;
    for (; halves < end; halves++) bits = pg_max(bits, *halves & INT16_MAX);
    for (int i = 0; i < BATCH; i++) bits = pg_max(bits, largest[i]);
    int32_t *exponent = pg_add_cached(&p->guard, weight->cache, &key, sizeof *exponent)->data;
    return *exponent = (int32_t)(bits >> 10) - 14;
}
