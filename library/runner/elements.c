#include "elements.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"

static const element_type TYPES[] = {
    {PG_TYPE_FLOAT16, "float16", 'f', 2}, {PG_TYPE_FLOAT32, "float32", 'f', 4}, {PG_TYPE_FLOAT64, "float64", 'f', 8},
    {PG_TYPE_INT8, "int8", 'i', 1},       {PG_TYPE_INT16, "int16", 'i', 2},     {PG_TYPE_INT32, "int32", 'i', 4},
    {PG_TYPE_INT64, "int64", 'i', 8},     {PG_TYPE_UINT8, "uint8", 'u', 1},     {PG_TYPE_UINT16, "uint16", 'u', 2},
    {PG_TYPE_UINT32, "uint32", 'u', 4},   {PG_TYPE_UINT64, "uint64", 'u', 8},   {PG_TYPE_BOOL, "bool", 'b', 1},
};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

const element_type *describe_type(pg_type type) {
    for (size_t i = 0; i < TYPE_COUNT; i++)
        if (TYPES[i].type == type) return &TYPES[i];
    fail("the model has a tensor of type %d, which a .npy file cannot hold", (int)type);
}

const element_type *find_type(char kind, size_t bytes) {
    for (size_t i = 0; i < TYPE_COUNT; i++)
        if (TYPES[i].kind == kind && TYPES[i].bytes == bytes) return &TYPES[i];
    return NULL;
}

static double from_half(uint16_t half) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    double magnitude = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
    return half >> 15 ? -magnitude : magnitude;
}

static uint16_t to_half(double number) {
    const int sign = signbit(number) ? 0x8000 : 0;
    if (isnan(number)) return 0x7e00;
    if (fabs(number) >= 65520) return (uint16_t)(sign | 0x7c00);
    const int exponent = fabs(number) < 0x1p-14 ? -14 : ilogb(number);
    const int significand = (int)rint(ldexp(fabs(number), 10 - exponent)); /* Its leading 1 adds to the exponent. */
    return (uint16_t)(sign | (((exponent + 14) << 10) + significand));
}

static double load_float(const pg_tensor *tensor, size_t i) {
    if (tensor->type == PG_TYPE_FLOAT16) return from_half(((const uint16_t *)tensor->data)[i]);
    if (tensor->type == PG_TYPE_FLOAT32) return ((const float *)tensor->data)[i];
    return ((const double *)tensor->data)[i];
}

/* Gives whether the number fits. */
static bool cast_float(const pg_tensor *from, pg_tensor *to, size_t i) {
    const double number = load_float(from, i);
    if (to->type == PG_TYPE_FLOAT16) ((uint16_t *)to->data)[i] = to_half(number);
    if (to->type == PG_TYPE_FLOAT32) ((float *)to->data)[i] = (float)number;
    if (to->type == PG_TYPE_FLOAT64) ((double *)to->data)[i] = number;
    return isinf(number) || !isinf(load_float(to, i));
}

/* Any integer of up to 64 bits, with or without a sign. The processor is little-endian, as the library's are. */
typedef struct integer {
    uint64_t bits;
    bool is_negative;
} integer;

static integer load_integer(const void *data, const element_type *type, size_t i) {
    const uint8_t *element = (const uint8_t *)data + i * type->bytes;
    const bool is_negative = type->kind == 'i' && element[type->bytes - 1] >> 7;
    integer number = {is_negative ? UINT64_MAX : 0, is_negative};
    memcpy(&number.bits, element, type->bytes);
    return number;
}

/* Gives whether the number fits. */
static bool cast_integer(const pg_tensor *from, pg_tensor *to, size_t i) {
    const element_type *type = describe_type(to->type);
    const integer number = load_integer(from->data, describe_type(from->type), i);
    memcpy((uint8_t *)to->data + i * type->bytes, &number.bits, type->bytes);
    const integer stored = load_integer(to->data, type, i);
    return stored.bits == number.bits && stored.is_negative == number.is_negative;
}

void cast_to_input(pg_tensor *tensor, const pg_tensor_info *input, const char *path) {
    const element_type *given = describe_type(tensor->type), *wanted = describe_type(input->type);
    if (given == wanted) return;
    /* Stored integers of another width or sign would belong to another quantization. */
    if (input->scale)
        fail("%s holds %s, but input \"%s\" takes %s; quantize it as round(x / %.8g) + %d", path, given->name,
             input->name, wanted->name, input->scale, (int)input->zero_point);
    if ((given->kind == 'f') != (wanted->kind == 'f') || wanted->kind == 'b')
        fail("%s holds %s, but input \"%s\" takes %s; cast it with .astype('%s') if the numbers are right as they are",
             path, given->name, input->name, wanted->name, wanted->name);

    const size_t count = tensor->bytes / given->bytes;
    pg_tensor cast = *tensor;
    cast.type = input->type;
    cast.data = allocate(count, wanted->bytes);
    cast.bytes = count * wanted->bytes;
    for (size_t i = 0; i < count; i++) {
        const bool fits = wanted->kind == 'f' ? cast_float(tensor, &cast, i) : cast_integer(tensor, &cast, i);
        if (!fits)
            fail("element %zu of %s does not fit in %s, which input \"%s\" takes; check the data", i, path,
                 wanted->name, input->name);
    }
    free(tensor->data);
    *tensor = cast;
}
