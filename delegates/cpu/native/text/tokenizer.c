#include "tokenizer.h"

#include "words.h"

#define MOST_TEXT_BYTES (16 << 20)

/* A word is a list of symbols, in which a merge keeps the left one. */
typedef struct {
    uint32_t token;
    int32_t previous, next; /* -1 at the ends. */
} symbol;

/* A merge that was possible when it was noted. The lowest rank goes first, and of those the leftmost. */
typedef struct {
    uint32_t rank;
    int32_t left;
} candidate;

typedef struct {
    pg_guard *guard;
    pg_region *region;
    const pg_vocabulary *vocabulary;
    pg_tokens *out;

    uint8_t *word;
    size_t capacity; /* Of `symbols`. */
    symbol *symbols;
    candidate *heap; /* Each merge adds two at most, so it has three places for each byte. */
    size_t heap_count;
} tokenizer;

#define NEW(t, count, type) PG_NEW((t)->guard, (t)->region, (int64_t)(count), type)

void pg_append_token(pg_guard *guard, pg_region *region, pg_tokens *tokens, uint32_t token) {
    pg_expect(guard, token <= INT32_MAX, "its tokenizer has a token out of range");
    if (tokens->count == tokens->capacity) {
        int32_t *larger = PG_NEW(guard, region, (int64_t)(2 * tokens->count + 64), int32_t);
        if (tokens->count) memcpy(larger, tokens->items, tokens->count * sizeof *larger);
        *tokens = (pg_tokens){larger, tokens->count, 2 * tokens->count + 64};
    }
    tokens->items[tokens->count++] = (int32_t)token;
}

static void emit(tokenizer *t, uint32_t token) { pg_append_token(t->guard, t->region, t->out, token); }

/* ---- Merging ---- */

enum { MERGE_LEFT, MERGE_RIGHT, MERGE_RANK, MERGE_RESULT, MERGE_WIDTH };

/* The row for a symbol and the one after it. Empty if they do not merge. */
static pg_bytes merge_at(const tokenizer *t, int32_t left) {
    if (left < 0 || t->symbols[left].next < 0) return (pg_bytes){0};
    const uint32_t first = t->symbols[left].token, second = t->symbols[t->symbols[left].next].token;
    const pg_bytes row = pg_row_at_most(t->vocabulary->merges, MERGE_WIDTH, first, second);
    return pg_word(row, MERGE_LEFT) == first && pg_word(row, MERGE_RIGHT) == second ? row : (pg_bytes){0};
}

static bool goes_before(candidate a, candidate b) { return a.rank != b.rank ? a.rank < b.rank : a.left < b.left; }

static void note_candidate(tokenizer *t, int32_t left) {
    const pg_bytes row = merge_at(t, left);
    if (!row.bytes) return;
    const candidate noted = {pg_word(row, MERGE_RANK), left};
    size_t at = t->heap_count++;
    for (; at && goes_before(noted, t->heap[(at - 1) / 2]); at = (at - 1) / 2) t->heap[at] = t->heap[(at - 1) / 2];
    t->heap[at] = noted;
}

static candidate take_candidate(tokenizer *t) {
    const candidate first = t->heap[0], last = t->heap[--t->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < t->heap_count; at = child, child = 2 * at + 1) {
        if (child + 1 < t->heap_count && goes_before(t->heap[child + 1], t->heap[child])) child++;
        if (!goes_before(t->heap[child], last)) break;
        t->heap[at] = t->heap[child];
    }
    t->heap[at] = last;
    return first;
}

static void merge_bytes(tokenizer *t, pg_bytes word) {
    if (word.bytes > t->capacity) {
        t->capacity = word.bytes + t->capacity;
        t->symbols = NEW(t, t->capacity, symbol);
        t->heap = NEW(t, 3 * (int64_t)t->capacity, candidate);
    }
    symbol *symbols = t->symbols;
    int32_t count = 0;
    for (size_t i = 0; i < word.bytes; i++) {
        symbols[count] = (symbol){pg_word(t->vocabulary->byte_tokens, word.data[i]), count - 1, count + 1};
        count += symbols[count].token != PG_NO_TOKEN;
    }
    if (!count) return;
    symbols[count - 1].next = -1;
    for (int32_t i = 0; i < count; i++) note_candidate(t, i);
    while (t->heap_count) {
        const candidate best = take_candidate(t);
        const pg_bytes row = merge_at(t, best.left);
        if (!row.bytes || pg_word(row, MERGE_RANK) != best.rank) continue;
        symbol *left = &symbols[best.left], *right = &symbols[left->next];
        left->token = pg_word(row, MERGE_RESULT);
        left->next = right->next;
        right->next = -1;
        if (left->next >= 0) symbols[left->next].previous = best.left;
        note_candidate(t, left->previous);
        note_candidate(t, best.left);
    }
    for (int32_t i = 0; i >= 0; i = symbols[i].next) emit(t, symbols[i].token);
}

static void encode_word(tokenizer *t, const uint32_t *points, size_t count) {
    pg_bytes word = {t->word, 0};
    for (size_t i = 0; i < count; i++) word.bytes += pg_put_utf8(points[i], t->word + word.bytes);
    const uint32_t whole = pg_longest_token(t->vocabulary, t->vocabulary->whole_words, word);
    if (pg_token_bytes(t->vocabulary, whole).bytes == word.bytes) emit(t, whole);
    else merge_bytes(t, word);
}

/* ---- Cutting ---- */

static pg_classed_text after(pg_classed_text text, size_t count) {
    return (pg_classed_text){text.points + count, text.classes + count, text.count - count};
}

/* How far the pattern of words may look: to the next border between a digit and something else. */
static size_t length_between_digits(pg_classed_text text, uint32_t setting) {
    if (!setting) return text.count;
    const int is_digit = text.classes[0] & PG_CLASS_DIGIT;
    if (is_digit && setting == 1) return 1;
    size_t length = 1;
    while (length < text.count && (text.classes[length] & PG_CLASS_DIGIT) == is_digit) length++;
    return length;
}

static void encode_between_added_tokens(tokenizer *t, pg_bytes text) {
    const pg_vocabulary *v = t->vocabulary;
    if (!text.bytes) return;
    pg_points points = {NEW(t, text.bytes + 1, uint32_t), 0};
    if (pg_word(v->settings, PG_SETTING_PREFIX_SPACE) && text.data[0] != ' ') points.items[points.count++] = ' ';
    while (text.bytes) points.items[points.count++] = pg_take_utf8(&text);
    if (v->combining.bytes) points = pg_normalize(t->guard, t->region, v, points);

    t->word = NEW(t, PG_MOST_UTF8_BYTES * (int64_t)points.count, uint8_t);
    uint8_t *classes = NEW(t, points.count, uint8_t);
    for (size_t i = 0; i < points.count; i++)
        classes[i] = (uint8_t)pg_word(pg_row_at_most(v->classes, 2, points.items[i], UINT32_MAX), 1);
    for (pg_classed_text rest = {points.items, classes, points.count}; rest.count;) {
        pg_classed_text stretch = rest;
        stretch.count = length_between_digits(rest, pg_word(v->settings, PG_SETTING_DIGITS));
        rest = after(rest, stretch.count);
        while (stretch.count) {
            const size_t length = pg_word_length(stretch, pg_word(v->settings, PG_SETTING_NUMBER_LENGTH));
            encode_word(t, stretch.points, length);
            stretch = after(stretch, length);
        }
    }
}

static void check_utf8(pg_guard *guard, pg_bytes text) {
    for (pg_bytes rest = text; rest.bytes;) {
        const size_t position = text.bytes - rest.bytes;
        if (pg_take_utf8(&rest) >= PG_INVALID_UTF8)
            pg_fail(guard, PG_STATUS_BAD_ARGUMENT, "the text is not UTF-8 (at byte %zu); give it as UTF-8", position);
    }
}

void pg_tokenize(pg_guard *guard, pg_region *region, const pg_vocabulary *v, const pg_text_part *parts,
                 size_t part_count, pg_tokens *out) {
    tokenizer t = {.guard = guard, .region = region, .vocabulary = v, .out = out};
    size_t total = 0;
    for (size_t i = 0; i < part_count; total += parts[i++].text.bytes) {
        if (parts[i].text.bytes > MOST_TEXT_BYTES - total)
            pg_fail(guard, PG_STATUS_OVER_LIMIT, "the text has over %d MiB; give it in pieces", MOST_TEXT_BYTES >> 20);
        check_utf8(guard, parts[i].text);
    }
    uint8_t *text = NEW(&t, total + 1, uint8_t), *is_literal = NEW(&t, total + 1, uint8_t);
    for (size_t i = 0, at = 0; i < part_count; at += parts[i++].text.bytes) {
        if (parts[i].text.bytes) memcpy(text + at, parts[i].text.data, parts[i].text.bytes);
        memset(is_literal + at, parts[i].is_literal, parts[i].text.bytes);
    }

    size_t start = 0;
    for (size_t at = 0; at < total; at++) {
        const uint32_t token = pg_longest_token(v, v->added, (pg_bytes){text + at, total - at});
        const size_t bytes = pg_token_bytes(v, token).bytes;
        if (!bytes || (pg_table_has(v->special, token) && memchr(is_literal + at, true, bytes))) continue;
        encode_between_added_tokens(&t, (pg_bytes){text + start, at - start});
        emit(&t, token);
        start = at + bytes;
        at = start - 1;
    }
    encode_between_added_tokens(&t, (pg_bytes){text + start, total - start});
}

void pg_tokenize_prompt(pg_guard *guard, pg_region *region, const pg_vocabulary *v, pg_bytes prompt, pg_tokens *out) {
    for (size_t i = 0; i < pg_word_count(v->starts); i++) pg_append_token(guard, region, out, pg_word(v->starts, i));
    pg_tokenize(guard, region, v, &(pg_text_part){prompt, false}, 1, out);
    if (!out->count && pg_word_count(v->ends)) pg_append_token(guard, region, out, pg_word(v->ends, 0));
}

pg_bytes pg_token_text(const pg_vocabulary *v, uint32_t token) {
    return pg_token_bytes(v, pg_table_has(v->special, token) ? PG_NO_TOKEN : token);
}
