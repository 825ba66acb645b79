#include "calls.h"

#include <string.h>

/* For each type, a few ordinary elements and a few extreme ones, as bits. Small integers serve as indices too. */
static const struct {
    size_t bytes;
    uint64_t ordinary[4], extreme[4];
} ELEMENTS[] = {
    [PG_TYPE_FLOAT32] = {4, {0x3f800000, 0xbf000000, 0x3e99999a, 0x40200000}, {0x7fc00000, 0x7f800000, 0xff7fffff, 1}},
    [PG_TYPE_FLOAT16] = {2, {0x3c00, 0xb800, 0x34cd, 0x4100}, {0x7e00, 0x7c00, 0xfbff, 1}},
    [PG_TYPE_FLOAT64] = {8, {0x3ffull << 52, 0xbfeull << 52, 0, 1ull << 62}, {0xfffull << 51, 0x7ffull << 52, 1, 0}},
    [PG_TYPE_INT8] = {1, {1, 2, 0xf0, 0x55}, {0x80, 0x7f, 0xff, 0}},
    [PG_TYPE_UINT8] = {1, {1, 2, 0xf0, 0x55}, {0x80, 0x7f, 0xff, 0}},
    [PG_TYPE_INT16] = {2, {1, 2, 0xf000, 0x555}, {0x8000, 0x7fff, 0xffff, 0}},
    [PG_TYPE_UINT16] = {2, {1, 2, 0xf000, 0x555}, {0x8000, 0x7fff, 0xffff, 0}},
    [PG_TYPE_INT32] = {4, {1, 2, 3, 1}, {0x80000000, 0x7fffffff, 0xffffffff, 0}},
    [PG_TYPE_UINT32] = {4, {1, 2, 3, 1}, {0x80000000, 0x7fffffff, 0xffffffff, 0}},
    [PG_TYPE_INT64] = {8, {1, 2, 3, 1}, {1ull << 63, INT64_MAX, UINT64_MAX, 0}},
    [PG_TYPE_UINT64] = {8, {1, 2, 3, 1}, {1ull << 63, INT64_MAX, UINT64_MAX, 0}},
    [PG_TYPE_BOOL] = {1, {0, 1, 1, 1}, {0, 0, 0, 0}},
};

static bool make_input(pg_tensor *tensor, const pg_tensor_info *info, inputs *given) {
    const size_t element_bytes = ELEMENTS[info->type].bytes;
    EXPECT(element_bytes);
    *tensor = (pg_tensor){.type = info->type, .rank = info->rank, .bytes = element_bytes};
    for (int axis = 0; axis < info->rank; axis++) {
        const int64_t least = info->least[axis], most = info->most[axis], wish = given->free_size;
        tensor->shape[axis] = wish < least ? least : wish > most ? most : wish;
        if (__builtin_mul_overflow(tensor->bytes, tensor->shape[axis], &tensor->bytes)) return false;
    }
    if (tensor->bytes > MOST_TENSOR_BYTES) return false;
    tensor->data = malloc(tensor->bytes);
    for (size_t at = 0; at < tensor->bytes; at += element_bytes) {
        const uint32_t draw = next_random(&given->seed);
        const bool is_extreme = given->extreme && draw % 5 == 0;
        const uint64_t *choices = is_extreme ? ELEMENTS[info->type].extreme : ELEMENTS[info->type].ordinary;
        memcpy((char *)tensor->data + at, &choices[draw >> 30], element_bytes);
    }
    return true;
}

static bool allocate_data(pg_tensor *tensor) {
    if (tensor->bytes > MOST_TENSOR_BYTES) return false;
    tensor->data = malloc(tensor->bytes);
    return true;
}

static void mix(uint64_t *digest, const pg_tensor *tensor) {
    size_t bytes = ELEMENTS[tensor->type].bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->shape[axis];
    for (size_t i = 0; i < bytes; i++) *digest = (*digest ^ ((uint8_t *)tensor->data)[i]) * 0x100000001b3u;
}

static pg_status too_large(pg_error *error) {
    strcpy(error->message, "a tensor is too large for this test");
    return PG_STATUS_OVER_LIMIT;
}

pg_status call_entry(const pg_model *model, pg_session *session, size_t entry, inputs given, uint64_t *digest,
                     pg_error *error) {
    const size_t input_count = pg_model_entry(model, entry)->input_count;
    const size_t output_count = pg_model_entry(model, entry)->output_count;
    pg_tensor *tensors = calloc(input_count + output_count + 1, sizeof *tensors), *outputs = tensors + input_count;

    pg_status status = PG_STATUS_OK;
    for (size_t i = 0; !status && i < input_count; i++)
        if (!make_input(&tensors[i], pg_model_input(model, entry, i), &given)) status = too_large(error);
    if (!status) status = pg_session_prepare(session, entry, tensors, input_count, outputs, output_count, error);
    const bool borrows = pg_model_entry(model, entry)->has_sizes_from_data;
    for (size_t i = 0; !status && i < output_count; i++) {
        if (borrows) outputs[i].bytes = 0;
        else if (!allocate_data(&outputs[i])) status = too_large(error);
    }
    if (!status) status = pg_session_run(session, entry, tensors, input_count, outputs, output_count, error);
    for (size_t i = 0; !status && i < output_count; i++) mix(digest, &outputs[i]);

    for (size_t i = 0; i < input_count + (borrows ? 0 : output_count); i++) free(tensors[i].data);
    free(tensors);
    return status;
}

pg_status call_preprocess(const pg_model *model, int32_t width, int32_t height, uint64_t *digest, pg_error *error) {
    const size_t row_bytes = 3 * (size_t)width, bytes = row_bytes * (size_t)height;
    uint8_t *pixels = malloc(bytes);
    uint32_t seed = 0;
    for (size_t i = 0; i < bytes; i++) pixels[i] = (uint8_t)next_random(&seed);
    const pg_picture picture = {pixels, width, height, 3, row_bytes};

    pg_tensor tensor = {0};
    pg_status status = pg_model_preprocess(model, 0, 0, &picture, &tensor, error);
    if (!status && !allocate_data(&tensor)) status = too_large(error);
    if (!status) status = pg_model_preprocess(model, 0, 0, &picture, &tensor, error);
    if (!status) mix(digest, &tensor);
    free(tensor.data);
    free(pixels);
    return status;
}
