/* Cutting text into the words within which tokens merge. It stands in for two regular expressions. */
#ifndef PG_WORDS_H
#define PG_WORDS_H

#include "unicode.h"

typedef struct {
    const uint32_t *points;
    const uint8_t *classes;
    size_t count;
} pg_classed_text;

/* The length of the first word, which is 1 at least. `number_length` is as in the vocabulary's settings. */
size_t pg_word_length(pg_classed_text, uint32_t number_length);

#endif
