/* UTF-8, and normalization to NFC. */
#ifndef PG_UNICODE_H
#define PG_UNICODE_H

#include "vocabulary.h"

#define PG_MOST_UTF8_BYTES 4
#define PG_INVALID_UTF8 0x110000u
#define PG_UNFINISHED_UTF8 0x110001u

typedef struct {
    uint32_t *items;
    size_t count;
} pg_points;

/* Takes one character from `text`, which is not empty. Of one that is invalid, it takes the part that was valid. */
uint32_t pg_take_utf8(pg_bytes *text);

/* Gives the number of bytes. */
size_t pg_put_utf8(uint32_t point, uint8_t *out);

pg_points pg_normalize(pg_guard *, pg_region *, const pg_vocabulary *, pg_points);

#endif
