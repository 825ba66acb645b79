#include "tables.h"

#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "A .pocket file is little-endian."
#endif

#define WORK_OF_A_TABLE 256

void pg_spend(pg_flatbuffer *file, int64_t work) {
    file->work_left -= work;
    pg_expect(file->guard, file->work_left >= 0, "it lists more than it can hold");
}

static const uint8_t *bytes_at(const pg_flatbuffer *file, int64_t start, int64_t bytes) {
    pg_expect(file->guard, start >= 0 && bytes <= file->bytes - start, "its graph cannot be decoded");
    return file->data + start;
}

static uint32_t number_at(const pg_flatbuffer *file, int64_t start, size_t bytes) {
    uint32_t number = 0;
    memcpy(&number, bytes_at(file, start, (int64_t)bytes), bytes);
    return number;
}

static int64_t follow(const pg_flatbuffer *file, int64_t offset_at) {
    return offset_at + number_at(file, offset_at, 4);
}

static pg_table table_from(pg_flatbuffer *file, int64_t offset_at) {
    const int64_t start = follow(file, offset_at);
    const int64_t vtable = start - (int32_t)number_at(file, start, 4);
    return (pg_table){file, start, vtable, number_at(file, vtable, 2), true};
}

static pg_vector vector_from(pg_flatbuffer *file, int64_t offset_at, size_t item_bytes) {
    const int64_t head = follow(file, offset_at), count = number_at(file, head, 4);
    bytes_at(file, head + 4, count * (int64_t)item_bytes);
    pg_spend(file, count * (int64_t)item_bytes);
    pg_expect(file->guard, count <= INT32_MAX, "a list is too long");
    return (pg_vector){file, head + 4, (int32_t)count};
}

static const char *text_from(pg_flatbuffer *file, int64_t offset_at) {
    const pg_vector text = vector_from(file, offset_at, 1);
    pg_expect(file->guard, !number_at(file, text.start + text.count, 1), "a name has no end");
    return (const char *)file->data + text.start;
}

/* 0 if the field is absent. */
static int64_t field_start(pg_table table, int field) {
    const int64_t slot = 4 + 2 * field;
    const int64_t offset = slot + 2 <= table.vtable_bytes ? number_at(table.file, table.vtable + slot, 2) : 0;
    return offset ? table.start + offset : 0;
}

pg_table pg_root_table(pg_flatbuffer *file) { return table_from(file, 0); }

pg_table pg_table_field(pg_table table, int field) {
    const int64_t start = field_start(table, field);
    return start ? table_from(table.file, start) : (pg_table){.file = table.file};
}

bool pg_read_field(pg_table table, int field, void *value, size_t bytes) {
    const int64_t start = field_start(table, field);
    if (start) memcpy(value, bytes_at(table.file, start, (int64_t)bytes), bytes);
    return start != 0;
}

const char *pg_text_field(pg_table table, int field) {
    const int64_t start = field_start(table, field);
    return start ? text_from(table.file, start) : "";
}

const void *pg_numbers_field(pg_table table, int field, size_t size, int32_t *count) {
    const int64_t start = field_start(table, field);
    const pg_vector numbers = start ? vector_from(table.file, start, size) : (pg_vector){0};
    *count = numbers.count;
    if (!numbers.count) return NULL;
    return pg_aligned_data(table.file, table.file->data + numbers.start, numbers.count * (int64_t)size, size);
}

pg_vector pg_vector_field(pg_table table, int field) {
    const int64_t start = field_start(table, field);
    const pg_vector items = start ? vector_from(table.file, start, 4) : (pg_vector){.file = table.file};
    pg_spend(table.file, (int64_t)WORK_OF_A_TABLE * items.count);
    return items;
}

pg_table pg_table_at(pg_vector items, int32_t index) { return table_from(items.file, items.start + 4LL * index); }
const char *pg_text_at(pg_vector items, int32_t index) { return text_from(items.file, items.start + 4LL * index); }

const void *pg_aligned_data(pg_flatbuffer *file, const void *data, int64_t bytes, size_t alignment) {
    if ((uintptr_t)data % alignment == 0) return data;
    pg_spend(file, bytes);
    return memcpy(pg_allocate(file->guard, file->region, bytes, 1), data, (size_t)bytes);
}
