/* From pixels to an input, with the numbers that runtime/data/images.py gets from Pillow.
 *
 * A picture is scaled twice at most, to the stated shorter side and then until it covers the input, and its centre is
 * cropped. Only the pixels that reach the crop are computed, so a long, thin picture costs no more than its centre. */
#include <math.h>
#include <stdlib.h>

#include "base.h"
#include "failure.h"
#include "file/model.h"
#include "options.h"

enum { X, Y };
enum { LAYOUT_UNSTATED, LAYOUT_NCHW, LAYOUT_NHWC };
enum { SCALINGS = 2, WEIGHT_BITS = 22 };
enum { MOST_SIDE = 1 << 20, MOST_PIXELS = 1 << 28, MOST_RESIZE = 1 << 14 };

/* ---- Geometry ---- */

typedef struct span {
    int64_t first, count;
} span;

/* One axis of the picture as it is given, and after each scaling: its extent, and the part of it that is needed. */
typedef struct axis_plan {
    int64_t extents[SCALINGS + 1];
    span needed[SCALINGS + 1];
} axis_plan;

static int64_t clamped(int64_t number, int64_t least, int64_t most) {
    return number < least ? least : number > most ? most : number;
}

/* The pixels under the filter of one that is scaled. Shrinking widens the filter, which is what removes aliasing. */
static span filtered_span(int64_t position, int64_t from_extent, int64_t to_extent) {
    const double step = (double)from_extent / (double)to_extent;
    const double centre = ((double)position + 0.5) * step, radius = 2 * fmax(step, 1);
    const int64_t first = clamped((int64_t)(centre - radius + 0.5), 0, from_extent);
    return (span){first, clamped((int64_t)(centre + radius + 0.5), 0, from_extent) - first};
}

static void plan_scaling(axis_plan plans[2], int scaling, double factor) {
    for (int axis = X; axis <= Y; axis++)
        plans[axis].extents[scaling + 1] = (int64_t)fmax(rint((double)plans[axis].extents[scaling] * factor), 1);
}

/* Works back from the crop to the pixels that it depends on. */
static void plan_crop(axis_plan *plan, int64_t extent) {
    plan->needed[SCALINGS] = (span){(plan->extents[SCALINGS] - extent) / 2, extent};
    for (int scaling = SCALINGS - 1; scaling >= 0; scaling--) {
        const int64_t from = plan->extents[scaling], to = plan->extents[scaling + 1];
        const span made = plan->needed[scaling + 1];
        const span low = filtered_span(made.first, from, to),
                   high = filtered_span(made.first + made.count - 1, from, to);
        plan->needed[scaling] = from == to ? made : (span){low.first, high.first + high.count - low.first};
    }
}

/* A free size takes the picture's, within its bounds. False if the input would then be empty or too large. */
static bool plan_picture(axis_plan plans[2], const pg_picture *picture, uint32_t shorter_side,
                         const pg_tensor_info *input, int height_axis) {
    plans[X].extents[0] = picture->width;
    plans[Y].extents[0] = picture->height;
    plan_scaling(plans, 0, shorter_side ? shorter_side / fmin(picture->width, picture->height) : 1);

    const int64_t height = clamped(plans[Y].extents[1], input->least[height_axis], input->most[height_axis]);
    const int64_t width = clamped(plans[X].extents[1], input->least[height_axis + 1], input->most[height_axis + 1]);
    if (height < 1 || height > MOST_SIDE || width < 1 || width > MOST_SIDE || height * width > MOST_PIXELS)
        return false;

    const double cover =
        fmax((double)height / (double)plans[Y].extents[1], (double)width / (double)plans[X].extents[1]);
    plan_scaling(plans, 1, cover > 1 || !shorter_side ? cover : 1);
    plan_crop(&plans[X], width);
    plan_crop(&plans[Y], height);
    return true;
}

/* ---- Scaling ---- */

/* A rectangle of a picture. It is in the caller's memory until a step has made `owned`. */
typedef struct region {
    const uint8_t *pixels;
    span spans[2];
    size_t strides[2]; /* In bytes. */
    size_t channels;
    uint8_t *owned;
} region;

static bool allocate_region(region *made, span columns, span rows, size_t channels) {
    const size_t row_bytes = (size_t)columns.count * channels;
    uint8_t *pixels = calloc((size_t)rows.count, row_bytes);
    *made = (region){pixels, {columns, rows}, {channels, row_bytes}, channels, pixels};
    return pixels != NULL;
}

static void replace_region(region *old, region made) {
    free(old->owned);
    *old = made;
}

/* Luma as in ITU-R BT.601, with weights of 16 bits. */
static bool to_grey(region *image) {
    region grey;
    if (!allocate_region(&grey, image->spans[X], image->spans[Y], 1)) return false;
    uint8_t *next = grey.owned;
    for (size_t y = 0; y < (size_t)image->spans[Y].count; y++) {
        for (size_t x = 0; x < (size_t)image->spans[X].count; x++) {
            const uint8_t *rgb = image->pixels + y * image->strides[Y] + x * image->strides[X];
            *next++ = (uint8_t)((19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + (1 << 15)) >> 16);
        }
    }
    replace_region(image, grey);
    return true;
}

/* Keys's cubic, with a = -1/2, at a tap of the pixel that is made at `position`. */
static double cubic_weight(int64_t tap, int64_t position, double step) {
    const double x = fabs(((double)tap - ((double)position + 0.5) * step + 0.5) * (1 / fmax(step, 1)));
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

/* They sum to 1, in fixed point, also where the picture's edge cuts the filter. */
static void fill_weights(int32_t *weights, span taps, int64_t position, double step) {
    double sum = 0;
    for (int64_t i = 0; i < taps.count; i++) sum += cubic_weight(taps.first + i, position, step);
    for (int64_t i = 0; i < taps.count; i++)
        weights[i] = (int32_t)round(cubic_weight(taps.first + i, position, step) / sum * (1 << WEIGHT_BITS));
}

static uint8_t weighted_sum(const uint8_t *pixels, size_t stride, const int32_t *weights, size_t count) {
    int32_t accumulator = 1 << (WEIGHT_BITS - 1);
    for (size_t i = 0; i < count; i++) accumulator += weights[i] * pixels[i * stride];
    return (uint8_t)(clamped(accumulator, 0, 255 << WEIGHT_BITS) >> WEIGHT_BITS);
}

/* Each axis is scaled by itself, and rounded to 8 bits. */
static bool scale_axis(region *image, int axis, const axis_plan *plan, int scaling) {
    const int64_t from = plan->extents[scaling], to = plan->extents[scaling + 1];
    if (from == to) return true;
    const int across = axis == X ? Y : X;
    const span positions = plan->needed[scaling + 1];
    int32_t *weights = calloc((size_t)image->spans[axis].count, sizeof *weights);
    region scaled;
    if (!weights || !allocate_region(&scaled, axis == X ? positions : image->spans[X],
                                     axis == Y ? positions : image->spans[Y], image->channels)) {
        free(weights);
        return false;
    }
    for (int64_t i = 0; i < positions.count; i++) {
        const span taps = filtered_span(positions.first + i, from, to);
        fill_weights(weights, taps, positions.first + i, (double)from / (double)to);
        const uint8_t *source = image->pixels + (size_t)(taps.first - image->spans[axis].first) * image->strides[axis];
        uint8_t *made = scaled.owned + (size_t)i * scaled.strides[axis];
        for (size_t line = 0; line < (size_t)image->spans[across].count; line++)
            for (size_t channel = 0; channel < image->channels; channel++)
                made[line * scaled.strides[across] + channel] =
                    weighted_sum(source + line * image->strides[across] + channel, image->strides[axis], weights,
                                 (size_t)taps.count);
    }
    free(weights);
    replace_region(image, scaled);
    return true;
}

/* The order shows in the rounding. Pillow 13 takes the height first if that loses over twice what the width does. */
static int first_axis(const axis_plan plans[2], int scaling) {
    const int64_t columns_lost = plans[X].extents[scaling] - plans[X].extents[scaling + 1];
    const int64_t rows_lost = plans[Y].extents[scaling] - plans[Y].extents[scaling + 1];
    return rows_lost > 0 && rows_lost > 2 * columns_lost ? Y : X;
}

/* False if memory runs out. Either way, the caller frees `image->owned`. */
static bool scale_and_crop(region *image, const pg_picture *picture, const axis_plan plans[2], size_t channels) {
    const span columns = plans[X].needed[0], rows = plans[Y].needed[0];
    const size_t pixel_bytes = (size_t)picture->pixel_bytes;
    const uint8_t *corner =
        picture->pixels + (size_t)rows.first * picture->row_bytes + (size_t)columns.first * pixel_bytes;
    *image = (region){corner, {columns, rows}, {pixel_bytes, picture->row_bytes}, 3, NULL};
    if (channels == 1 && !to_grey(image)) return false;
    for (int scaling = 0; scaling < SCALINGS; scaling++) {
        const int first = first_axis(plans, scaling), second = first == X ? Y : X;
        if (!scale_axis(image, first, &plans[first], scaling)) return false;
        if (!scale_axis(image, second, &plans[second], scaling)) return false;
    }
    return true;
}

/* ---- Elements ---- */

typedef union element {
    uint16_t float16;
    float float32;
    double float64;
    int64_t integer; /* A narrower one is its first bytes, as the processor is little-endian. */
} element;

/* What each level of each channel is stored as. */
typedef struct palette {
    element levels[3][256];
    size_t element_bytes;
} palette;

/* The types that a picture can be stored in, with the range of those that can be quantized. */
static const struct storage {
    size_t bytes;
    double least, most;
} STORAGES[PG_TYPE_BOOL + 1] = {
    [PG_TYPE_FLOAT16] = {2, 0, 0},
    [PG_TYPE_FLOAT32] = {4, 0, 0},
    [PG_TYPE_FLOAT64] = {8, 0, 0},
    [PG_TYPE_INT8] = {1, INT8_MIN, INT8_MAX},
    [PG_TYPE_INT16] = {2, INT16_MIN, INT16_MAX},
    [PG_TYPE_INT32] = {4, INT32_MIN, INT32_MAX},
    [PG_TYPE_UINT8] = {1, 0, UINT8_MAX},
    [PG_TYPE_UINT16] = {2, 0, UINT16_MAX},
    [PG_TYPE_UINT32] = {4, 0, UINT32_MAX},
};

static element stored(float number, const pg_tensor_info *input) {
    if (input->type == PG_TYPE_FLOAT16) return (element){.float16 = float_to_half(number)};
    if (input->type == PG_TYPE_FLOAT32) return (element){.float32 = number};
    if (input->type == PG_TYPE_FLOAT64) return (element){.float64 = number};
    const struct storage *storage = &STORAGES[input->type];
    const double steps = storage->bytes > 2 ? rint((double)number / input->scale) : rintf(number * (1 / input->scale));
    return (element){.integer = (int64_t)fmin(fmax(steps + input->zero_point, storage->least), storage->most)};
}

/* One figure may serve all channels. NaN if the file has none for this one. */
static float figure_for(size_t channel, size_t channels, const double *figures, int32_t count) {
    return count == 1 ? (float)figures[0] : (size_t)count == channels ? (float)figures[channel] : NAN;
}

/* Without stored pre-processing, a float input gets pixels from 0 to 1, and an 8-bit one their whole range. */
static pg_status fill_palette(palette *colours, const pg_tensor_info *input, const pg_preprocessing *steps,
                              size_t channels, pg_error *error) {
    const struct storage *storage = &STORAGES[input->type];
    const bool takes_levels = storage->bytes == 1 && (!steps || !input->scale);
    if (!storage->bytes || (storage->most && !input->scale && !takes_levels))
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "input \"%.160s\" has a type that holds no picture; fill it yourself", input->name);
    colours->element_bytes = storage->bytes;
    for (size_t channel = 0; channel < channels; channel++) {
        const bool normalizes = steps && !takes_levels;
        const float mean = normalizes ? figure_for(channel, channels, steps->mean, steps->mean_count) : 0;
        const float std = normalizes ? figure_for(channel, channels, steps->std, steps->std_count) : 1;
        if (!isfinite(mean) || !isfinite(std) || std <= 0)
            return pg_report(error, PG_STATUS_BAD_FILE,
                             "the file's mean and std do not suit the %zu channel(s) of input \"%.160s\"; "
                             "convert it again with --mean and --std",
                             channels, input->name);
        for (int level = 0; level < 256; level++)
            colours->levels[channel][level] = takes_levels ? (element){.integer = level + (int64_t)storage->least}
                                                           : stored(((float)level / 255 - mean) / std, input);
    }
    return PG_STATUS_OK;
}

static void write_elements(uint8_t *data, const region *image, const palette *colours, bool channels_first) {
    const size_t width = (size_t)image->spans[X].count, height = (size_t)image->spans[Y].count;
    const size_t bytes = colours->element_bytes;
    const size_t pixel_stride = channels_first ? bytes : bytes * image->channels;
    const size_t channel_stride = channels_first ? bytes * width * height : bytes;
    for (size_t y = 0; y < height; y++) {
        for (size_t x = 0; x < width; x++, data += pixel_stride) {
            const uint8_t *pixel = image->pixels + y * image->strides[Y] + x * image->strides[X];
            for (size_t channel = 0; channel < image->channels; channel++)
                memcpy(data + channel * channel_stride, &colours->levels[channel][pixel[channel]], bytes);
        }
    }
}

/* ---- The call ---- */

static pg_status check_picture(const pg_picture *picture, pg_error *error) {
    const int width = picture->width, height = picture->height, pixel_bytes = picture->pixel_bytes;
    if (!picture->pixels || width < 1 || height < 1)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the picture has no pixels; set pixels, width and height");
    if (width > MOST_SIDE || height > MOST_SIDE || (int64_t)width * height > MOST_PIXELS)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "the picture is %d by %d, and the limits are %d pixels a side and %d in all; scale it down",
                         width, height, MOST_SIDE, MOST_PIXELS);
    if (pixel_bytes != 3 && pixel_bytes != 4)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "pixel_bytes is %d; give 3 for RGB, or 4 for RGBA",
                         pixel_bytes);
    if (picture->row_bytes < (size_t)(width * pixel_bytes) || picture->row_bytes > PTRDIFF_MAX / (size_t)height)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "row_bytes is %zu, but a row takes %d; give the distance in bytes from one row to the next",
                         picture->row_bytes, width * pixel_bytes);
    return PG_STATUS_OK;
}

static bool holds_colours(int64_t extent) { return extent == 1 || extent == 3; }

/* Where the file states no layout, it is the one axis of 1 or 3. It is -1 if the input has no such axis. */
static int find_channel_axis(const pg_tensor_info *input, int layout) {
    if (input->rank != 3 && input->rank != 4) return -1;
    const int first = input->rank - 3, last = input->rank - 1;
    const bool is_first = layout != LAYOUT_NHWC && holds_colours(input->shape[first]);
    const bool is_last = layout != LAYOUT_NCHW && holds_colours(input->shape[last]);
    return is_first == is_last ? -1 : is_first ? first : last;
}

pg_status pg_model_preprocess(const pg_model *model, size_t entry, size_t input_index, const pg_picture *picture,
                              pg_tensor *tensor, pg_error *error) {
    if (!model || !picture || !tensor) return pg_report_null(error);
    const pg_tensor_info *input = pg_model_input(model, entry, input_index);
    if (!input)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the model has no input %zu in an entry %zu", input_index,
                         entry);
    pg_status status = check_picture(picture, error);
    if (status) return status;

    const pg_preprocessing *steps = pg_model_preprocessing(model);
    if (steps && (steps->resize > MOST_RESIZE || steps->layout > LAYOUT_NHWC))
        return pg_report(error, PG_STATUS_BAD_FILE, "the file's pre-processing is damaged; convert it again");
    const int channel_axis = find_channel_axis(input, steps ? steps->layout : LAYOUT_UNSTATED);
    if (channel_axis < 0)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "the shape of input \"%.160s\" shows no axis of 1 or 3 colours; fill it yourself",
                         input->name);
    const size_t channels = (size_t)input->shape[channel_axis];
    const bool channels_first = channel_axis == input->rank - 3;
    const int height_axis = channels_first ? input->rank - 2 : input->rank - 3;

    palette colours;
    status = fill_palette(&colours, input, steps, channels, error);
    if (status) return status;

    axis_plan plans[2];
    if (!plan_picture(plans, picture, steps ? steps->resize : 0, input, height_axis))
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "input \"%.160s\" would be empty, or pass %d pixels a side or %d in all; crop the picture",
                         input->name, MOST_SIDE, MOST_PIXELS);
    const int64_t height = plans[Y].needed[SCALINGS].count, width = plans[X].needed[SCALINGS].count;
    const uint64_t bytes = (uint64_t)(height * width) * channels * colours.element_bytes;
    if (bytes != (size_t)bytes) return pg_report(error, PG_STATUS_OUT_OF_MEMORY, "the input would not fit in memory");
    if (tensor->data && tensor->bytes < bytes)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "input \"%.160s\" needs %zu bytes, but its tensor holds %zu",
                         input->name, (size_t)bytes, tensor->bytes);

    tensor->type = input->type;
    tensor->rank = input->rank;
    tensor->shape[0] = 1;
    tensor->shape[channel_axis] = (int64_t)channels;
    tensor->shape[height_axis] = height;
    tensor->shape[height_axis + 1] = width;
    if (!tensor->data) {
        tensor->bytes = (size_t)bytes;
        return PG_STATUS_OK;
    }

    region image;
    const bool is_scaled = scale_and_crop(&image, picture, plans, channels);
    if (is_scaled) write_elements(tensor->data, &image, &colours, channels_first);
    free(image.owned);
    return is_scaled ? PG_STATUS_OK
                     : pg_report(error, PG_STATUS_OUT_OF_MEMORY, "there is no memory to scale the picture");
}
