/* The tables of a byte-level BPE tokenizer, as converter/formats/hub/vocabulary.py writes them: an identifier, then
 * each table as its length in bytes and its 32-bit words.
 *
 * They come from the file, and are read where they lie. Every read is checked against its table's end, and no loop
 * relies on their order, so wrong tables can give wrong tokens but nothing worse. */
#ifndef PG_VOCABULARY_H
#define PG_VOCABULARY_H

#include <string.h>

#include "../memory.h"

typedef struct {
    const uint8_t *data;
    size_t bytes;
} pg_bytes;

/* A table with rows is sorted by their first words. */
typedef struct {
    pg_bytes settings;       /* By the enum below. */
    pg_bytes offsets, texts; /* Token i stands for the bytes of `texts` from offsets[i] to offsets[i + 1]. */
    pg_bytes byte_tokens;    /* For each of the 256 bytes, or PG_NO_TOKEN where the byte is dropped. */
    pg_bytes merges;         /* Rows of left, right, rank and result. */
    pg_bytes added;          /* Tokens that are cut out of the text first, in the order of their bytes. */
    pg_bytes whole_words;    /* In that order too: tokens that a word becomes at once if it equals them. */
    pg_bytes special;        /* Those of `added` that steer the model, and are no part of what it says. */
    pg_bytes starts, ends;   /* The tokens that come before a plain prompt, and those that end an answer. */
    pg_bytes classes;        /* Rows of the first code point of a range, and its bits of the enum below. */
    pg_bytes combining;      /* Rows of a code point and its combining class. Without NFC, it is empty. */
    pg_bytes decompositions; /* Rows of a code point and its parts, filled up with 0. */
    pg_bytes compositions;   /* Rows of two code points and what they make. */
} pg_vocabulary;

enum {
    PG_SETTING_NUMBER_LENGTH, /* 0 for GPT-2's pattern of words. Else Llama 3's, with numbers this long at most. */
    PG_SETTING_DIGITS,        /* Digits are cut out before the pattern: 0 never, 1 singly, 2 in runs. */
    PG_SETTING_PREFIX_SPACE
};
enum { PG_CLASS_LETTER = 1, PG_CLASS_NUMBER = 2, PG_CLASS_SPACE = 4, PG_CLASS_DIGIT = 8 };

#define PG_NO_TOKEN UINT32_MAX
#define PG_MOST_PARTS 4 /* Of a canonical decomposition. */

static inline size_t pg_word_count(pg_bytes table) { return table.bytes / sizeof(uint32_t); }

/* 0 past the end. */
static inline uint32_t pg_word(pg_bytes table, size_t index) {
    uint32_t word = 0;
    if (index < pg_word_count(table)) memcpy(&word, table.data + index * sizeof word, sizeof word);
    return word;
}

pg_status pg_read_vocabulary(pg_bytes stored, pg_vocabulary *, pg_error *);

/* The last row that starts with no more than `first`, and `second` after it. Empty if there is none. */
pg_bytes pg_row_at_most(pg_bytes table, size_t width, uint32_t first, uint32_t second);
bool pg_table_has(pg_bytes table, uint32_t word);

/* Empty for a token that the tables lack, as a model's last rows often are. */
pg_bytes pg_token_bytes(const pg_vocabulary *, uint32_t token);

/* The longest of the `sorted` tokens that `text` starts with, or PG_NO_TOKEN. */
uint32_t pg_longest_token(const pg_vocabulary *, pg_bytes sorted, pg_bytes text);

#endif
