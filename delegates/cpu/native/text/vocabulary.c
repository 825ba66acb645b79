#include "vocabulary.h"

#define IDENTIFIER "BPE1"

pg_status pg_read_vocabulary(pg_bytes stored, pg_vocabulary *v, pg_error *error) {
    if (stored.bytes < 4 || memcmp(stored.data, IDENTIFIER, 4))
        return pg_report(error, PG_STATUS_UNSUPPORTED, "its tokenizer is of an unknown kind; upgrade pocketgraph");
    pg_bytes *const tables[] = {&v->settings, &v->offsets,     &v->texts,          &v->byte_tokens, &v->merges,
                                &v->added,    &v->whole_words, &v->special,        &v->starts,      &v->ends,
                                &v->classes,  &v->combining,   &v->decompositions, &v->compositions};
    pg_bytes rest = {stored.data + 4, stored.bytes - 4};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
        const size_t bytes = pg_word(rest, 0);
        if (rest.bytes < 4 || bytes > rest.bytes - 4)
            return pg_report(error, PG_STATUS_BAD_FILE, "its tokenizer is cut short; copy or convert it again");
        *tables[i] = (pg_bytes){rest.data + 4, bytes};
        rest = (pg_bytes){rest.data + 4 + bytes, rest.bytes - 4 - bytes};
    }
    return PG_STATUS_OK;
}

pg_bytes pg_row_at_most(pg_bytes table, size_t width, uint32_t first, uint32_t second) {
    size_t low = 0, high = pg_word_count(table) / width;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        const uint32_t found = pg_word(table, middle * width);
        if (found < first || (found == first && pg_word(table, middle * width + 1) <= second)) low = middle + 1;
        else high = middle;
    }
    const size_t row_bytes = width * sizeof(uint32_t);
    return low ? (pg_bytes){table.data + (low - 1) * row_bytes, row_bytes} : (pg_bytes){0};
}

bool pg_table_has(pg_bytes table, uint32_t word) {
    const pg_bytes row = pg_row_at_most(table, 1, word, UINT32_MAX);
    return row.bytes && pg_word(row, 0) == word;
}

pg_bytes pg_token_bytes(const pg_vocabulary *v, uint32_t token) {
    const size_t start = pg_word(v->offsets, token), end = pg_word(v->offsets, (size_t)token + 1);
    const bool is_sound = token < pg_word_count(v->offsets) && start <= end && end <= v->texts.bytes;
    return is_sound ? (pg_bytes){v->texts.data + start, end - start} : (pg_bytes){v->texts.data, 0};
}

/* Among tokens that agree before `depth`, the first whose byte there is above `byte`. One that has ended sorts first.
 */
static size_t first_above(const pg_vocabulary *v, pg_bytes sorted, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        const pg_bytes text = pg_token_bytes(v, pg_word(sorted, middle));
        if (depth >= text.bytes || text.data[depth] <= byte) low = middle + 1;
        else high = middle;
    }
    return low;
}

uint32_t pg_longest_token(const pg_vocabulary *v, pg_bytes sorted, pg_bytes text) {
    uint32_t longest = PG_NO_TOKEN;
    size_t low = 0, high = pg_word_count(sorted);
    for (size_t depth = 0; depth < text.bytes && low < high; depth++) {
        low = first_above(v, sorted, low, high, depth, text.data[depth] - 1);
        high = first_above(v, sorted, low, high, depth, text.data[depth]);
        if (low < high && pg_token_bytes(v, pg_word(sorted, low)).bytes == depth + 1) longest = pg_word(sorted, low);
    }
    return longest;
}
