/* Byte-level BPE, in the steps that Hugging Face's tokenizers takes: added tokens are cut out, what lies between them
 * is normalized and cut into words, and the bytes of each word are merged by rank. */
#ifndef PG_TOKENIZER_H
#define PG_TOKENIZER_H

#include "vocabulary.h"

typedef struct {
    pg_bytes text;
    bool is_literal; /* No special token is seen in it, so what a user types cannot pass for the end of a turn. */
} pg_text_part;

typedef struct {
    int32_t *items;
    size_t count, capacity;
} pg_tokens;

/* Both keep the tokens in the region. The parts are joined first, so a word may span two. */
void pg_append_token(pg_guard *, pg_region *, pg_tokens *, uint32_t token);
void pg_tokenize(pg_guard *, pg_region *, const pg_vocabulary *, const pg_text_part *, size_t part_count, pg_tokens *);

/* Puts `starts` before the text. A prompt that gives no token becomes an end token, which stands between documents. */
void pg_tokenize_prompt(pg_guard *, pg_region *, const pg_vocabulary *, pg_bytes prompt, pg_tokens *);

/* What a token adds to the model's text: nothing if it is special. It may be a part of a character. */
pg_bytes pg_token_text(const pg_vocabulary *, uint32_t token);

#endif
