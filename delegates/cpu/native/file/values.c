/* Facts about types and tensors. */
#include "model.h"

int64_t pg_greatest(int type) {
    switch (type) {
    case PG_BOOL: return 1;
    case PG_I4: return 7;
    case PG_I8: return INT8_MAX;
    case PG_U8: return UINT8_MAX;
    case PG_I16: return INT16_MAX;
    case PG_I32: return INT32_MAX;
    default: return INT64_MAX;
    }
}

/* A computed tensor has one scale at most, so constants with several are alike only to themselves. */
bool pg_stored_alike(const pg_value *a, const pg_value *b) {
    if (a == b) return true;
    if (a->type != b->type) return false;
    if (!pg_has_one_scale(a) || !pg_has_one_scale(b)) return !pg_is_quantized(a) && !pg_is_quantized(b);
    return pg_scale(a, 0) == pg_scale(b, 0) && pg_zero_point(a, 0) == pg_zero_point(b, 0);
}

int64_t pg_element_count(const pg_value *constant) {
    int64_t count = 1;
    for (int32_t axis = 0; axis < constant->shape.count; axis++) count *= constant->shape.numbers[axis];
    return count;
}

int64_t pg_constant_bytes(const pg_value *constant) {
    const int64_t count = pg_element_count(constant);
    return constant->type == PG_I4 ? pg_divide_up(count, 2) : count * pg_type_size(constant->type);
}

pg_type pg_public_type(int type) {
    static const pg_type types[] = {
        [PG_F32] = PG_TYPE_FLOAT32, [PG_F16] = PG_TYPE_FLOAT16, [PG_I8] = PG_TYPE_INT8,  [PG_I16] = PG_TYPE_INT16,
        [PG_I32] = PG_TYPE_INT32,   [PG_I64] = PG_TYPE_INT64,   [PG_U8] = PG_TYPE_UINT8, [PG_BOOL] = PG_TYPE_BOOL,
    };
    return types[type];
}

const char *pg_type_name(pg_type type) {
    static const char names[][8] = {"float32", "float16", "float64", "int4",   "int8",   "int16", "int32",
                                    "int64",   "uint8",   "uint16",  "uint32", "uint64", "bool"};
    return (unsigned)type <= PG_TYPE_BOOL ? names[type] : "of no known type";
}
