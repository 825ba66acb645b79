#include "unicode.h"

#include <stdlib.h>

uint32_t pg_take_utf8(pg_bytes *text) {
    const uint8_t lead = *text->data++;
    text->bytes--;
    if (lead < 0x80) return lead;
    if (lead < 0xc2 || lead > 0xf4) return PG_INVALID_UTF8;
    int following = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    uint32_t point = lead & (0x3fu >> following);
    /* The second byte's range rules out overlong forms, surrogates, and what lies past the last code point. */
    uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (; following; following--, least = 0x80, most = 0xbf) {
        if (!text->bytes) return PG_UNFINISHED_UTF8;
        if (*text->data < least || *text->data > most) return PG_INVALID_UTF8;
        point = point << 6 | (*text->data++ & 0x3fu);
        text->bytes--;
    }
    return point;
}

size_t pg_put_utf8(uint32_t point, uint8_t *out) {
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    const size_t following = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    for (size_t i = following; i; i--, point >>= 6) out[i] = (uint8_t)(0x80 | (point & 0x3f));
    out[0] = (uint8_t)(leads[following] | point);
    return following + 1;
}

/* ---- NFC: decompose, put each run of combining marks in order, and compose ---- */

typedef struct {
    uint32_t point, combining;
    size_t position;
} character;

/* Hangul's syllables are made by arithmetic. One that is whole already needs no taking apart. */
enum { SYLLABLE = 0xac00, LEAD = 0x1100, VOWEL = 0x1161, TAIL = 0x11a7, LEADS = 19, VOWELS = 21, TAILS = 28 };

/* 0 if they make none. */
static uint32_t composite(const pg_vocabulary *v, uint32_t first, uint32_t second) {
    if (first - LEAD < LEADS && second - VOWEL < VOWELS)
        return SYLLABLE + ((first - LEAD) * VOWELS + second - VOWEL) * TAILS;
    const bool lacks_tail = first - SYLLABLE < LEADS * VOWELS * TAILS && (first - SYLLABLE) % TAILS == 0;
    if (lacks_tail && second - (TAIL + 1) < TAILS - 1) return first + second - TAIL;
    const pg_bytes row = pg_row_at_most(v->compositions, 3, first, second);
    return pg_word(row, 0) == first && pg_word(row, 1) == second ? pg_word(row, 2) : 0;
}

static character with_class(const pg_vocabulary *v, uint32_t point, size_t position) {
    const pg_bytes row = pg_row_at_most(v->combining, 2, point, UINT32_MAX);
    return (character){point, pg_word(row, 0) == point ? pg_word(row, 1) : 0, position};
}

/* Gives the number of characters, and writes them unless `out` is NULL. */
static size_t decompose(const pg_vocabulary *v, pg_points text, character *out) {
    size_t count = 0;
    for (size_t i = 0; i < text.count; i++) {
        const pg_bytes row = pg_row_at_most(v->decompositions, 1 + PG_MOST_PARTS, text.items[i], UINT32_MAX);
        const bool has_parts = pg_word(row, 0) == text.items[i] && pg_word(row, 1);
        for (size_t part = 1; part == 1 || (has_parts && pg_word(row, part)); part++, count++)
            if (out) out[count] = with_class(v, has_parts ? pg_word(row, part) : text.items[i], count);
    }
    return count;
}

static int by_class(const void *left, const void *right) {
    const character *a = left, *b = right;
    if (a->combining != b->combining) return a->combining < b->combining ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

pg_points pg_normalize(pg_guard *guard, pg_region *region, const pg_vocabulary *v, pg_points text) {
    const size_t count = decompose(v, text, NULL);
    character *parts = PG_NEW(guard, region, (int64_t)count, character);
    decompose(v, text, parts);
    for (size_t start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && parts[end].combining;) end++;
        if (end - start > 1) qsort(parts + start, end - start, sizeof *parts, by_class);
    }

    pg_points out = {PG_NEW(guard, region, (int64_t)count, uint32_t), 0};
    uint32_t *starter = NULL, last_class = 0;
    for (size_t i = 0; i < count; i++) {
        const bool reaches = starter && (starter == out.items + out.count - 1 || last_class < parts[i].combining);
        const uint32_t made = reaches ? composite(v, *starter, parts[i].point) : 0;
        if (made) {
            *starter = made;
            continue;
        }
        last_class = parts[i].combining;
        if (!last_class) starter = out.items + out.count;
        out.items[out.count++] = parts[i].point;
    }
    return out;
}
