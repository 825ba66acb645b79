/* Reading a flatbuffer that nobody has verified. Every offset is checked before it is followed.
 *
 * A field is given by its position in the table's declaration in schema/model.fbs. One that is absent reads as its
 * default, as an empty vector or string, or as a table that is not present. */
#ifndef PG_TABLES_H
#define PG_TABLES_H

#include "../memory.h"

typedef struct {
    pg_guard *guard;
    pg_region *region; /* For copies of vectors that are not aligned. */
    const uint8_t *data;
    int64_t bytes;
    int64_t work_left; /* Tables may share their children, so a small file could ask for endless decoding. */
} pg_flatbuffer;

typedef struct {
    pg_flatbuffer *file;
    int64_t start, vtable, vtable_bytes;
    bool is_present;
} pg_table;

typedef struct {
    pg_flatbuffer *file;
    int64_t start;
    int32_t count;
} pg_vector;

void pg_spend(pg_flatbuffer *, int64_t work);

pg_table pg_root_table(pg_flatbuffer *);
pg_table pg_table_field(pg_table, int field);

/* Copies a number or a struct to `value`, if the field is there, and says whether it is. */
bool pg_read_field(pg_table, int field, void *value, size_t bytes);
const char *pg_text_field(pg_table, int field);

/* Aligned to `size`, and valid while the file and the region are. */
const void *pg_numbers_field(pg_table, int field, size_t size, int32_t *count);

/* Of tables or strings. */
pg_vector pg_vector_field(pg_table, int field);
pg_table pg_table_at(pg_vector, int32_t index);
const char *pg_text_at(pg_vector, int32_t index);

/* `data` itself, or a copy if its address is no multiple of `alignment`. */
const void *pg_aligned_data(pg_flatbuffer *, const void *data, int64_t bytes, size_t alignment);

#endif
