/* Text in and text out, over a session. docs/internals/language.md states what a language model's file holds. */
#include <stdlib.h>

#include "../options.h"
#include "sampler.h"
#include "tokenizer.h"
#include "unicode.h"

#define PROMPT_PIECE 256 /* Tokens in one run. More would grow the arena, and gain no speed. */
#define REPLACEMENT_CHARACTER 0xfffd

/* The attachment "chat" holds these texts, each ended by a zero byte. */
enum { TO_SYSTEM, SYSTEM_TO_USER, TO_USER, TO_ANSWER, TO_PAST_ANSWER, ANSWER_TO_USER, TRIMMED_BYTES, CHAT_TEXTS };

struct pg_generator {
    pg_session *session;
    size_t step, rewind; /* Entry points. */
    int32_t context, logit_count;
    pg_vocabulary vocabulary;
    pg_bytes chat[CHAT_TEXTS];
    bool has_chat;
    pg_generator_options options;
    uint64_t random;

    int32_t length;  /* Of the cache. */
    int32_t pending; /* The token that was given out last, which the cache lacks; or -1. */
    bool is_answering, is_chatting;
    uint8_t unfinished[PG_MOST_UTF8_BYTES]; /* The start of a character that the next token goes on with. */
    size_t unfinished_bytes;

    pg_region region; /* For what lives as long as the generator. */
    float *logits;
    pg_choice *choices;
    uint8_t *raw_piece;
    char *piece;
};

typedef struct {
    pg_guard guard;
    pg_generator *generator;
    pg_model *model;
    const char *text;
    bool is_turn;
    pg_region region;
    pg_tokens tokens;
} job;

static pg_bytes bytes_of(const char *text) { return (pg_bytes){(const uint8_t *)text, strlen(text)}; }

/* ---- Opening ---- */

static pg_bytes attachment(const pg_model *model, const char *name) {
    const pg_attachment *found;
    for (size_t i = 0; (found = pg_model_attachment(model, i)); i++)
        if (!strcmp(found->name, name)) return (pg_bytes){found->data, found->bytes};
    return (pg_bytes){0};
}

static void read_chat(job *j) {
    pg_bytes rest = attachment(j->model, "chat");
    j->generator->has_chat = rest.bytes > 0;
    for (int i = 0; i < CHAT_TEXTS && j->generator->has_chat; i++) {
        const uint8_t *end = memchr(rest.data, 0, rest.bytes);
        pg_expect(&j->guard, end, "the form of its chat is cut short");
        j->generator->chat[i] = (pg_bytes){rest.data, (size_t)(end - rest.data)};
        rest = (pg_bytes){end + 1, rest.bytes - j->generator->chat[i].bytes - 1};
    }
}

static void set_up(void *context) {
    job *j = context;
    pg_generator *g = j->generator;
    const pg_tensor_info *tokens = pg_model_input(j->model, g->step, 0),
                         *logits = pg_model_output(j->model, g->step, 0);
    const bool fits = tokens && tokens->rank == 1 && tokens->most[0] > 0 && tokens->most[0] <= INT32_MAX && logits &&
                      logits->rank == 1 && logits->type == PG_TYPE_FLOAT32 && logits->shape[0] > 0 &&
                      logits->shape[0] <= 1 << 24;
    pg_expect(&j->guard, fits, "its entry point does not go from tokens to logits");
    g->context = (int32_t)tokens->most[0];
    g->logit_count = (int32_t)logits->shape[0];
    read_chat(j);

    size_t longest = 0;
    for (int32_t token = 0; token < g->logit_count; token++) {
        const size_t bytes = pg_token_bytes(&g->vocabulary, (uint32_t)token).bytes;
        if (bytes > longest) longest = bytes;
    }
    const int64_t raw_bytes = (int64_t)longest + PG_MOST_UTF8_BYTES;
    g->raw_piece = PG_NEW(&j->guard, &g->region, raw_bytes, uint8_t);
    g->piece = PG_NEW(&j->guard, &g->region, 3 * raw_bytes + 1, char); /* A bad byte becomes three. */
    g->logits = PG_NEW(&j->guard, &g->region, g->logit_count, float);
    g->choices = PG_NEW(&j->guard, &g->region, g->logit_count, pg_choice);
    if (g->options.system) {
        const size_t bytes = strlen(g->options.system) + 1;
        g->options.system = memcpy(PG_NEW(&j->guard, &g->region, (int64_t)bytes, char), g->options.system, bytes);
    }
}

pg_status pg_generator_open(pg_model *model, const pg_session_options *session_options,
                            const pg_generator_options *options, pg_generator **result, pg_error *error) {
    if (result) *result = NULL;
    if (!model || !result) return pg_report_null(error);
    const pg_bytes tables = attachment(model, "tokenizer");
    size_t step, rewind;
    if (!tables.bytes || pg_model_find_entry(model, "main", &step, NULL) ||
        pg_model_find_entry(model, "rewind", &rewind, NULL))
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "it is no language model with a tokenizer; make one with `convert hf:ORG/NAME`");
    pg_generator *g = malloc(sizeof *g);
    if (!g) return pg_report(error, PG_STATUS_OUT_OF_MEMORY, "there is no memory for a generator");
    *g = (pg_generator){.step = step, .rewind = rewind, .pending = -1};

    job j = {.generator = g, .model = model};
    pg_status status = pg_read_options(options, &g->options, sizeof g->options, error);
    if (!status) status = pg_check_sampling(&g->options, error);
    if (!status) status = pg_read_vocabulary(tables, &g->vocabulary, error);
    if (!status) status = pg_attempt(&j.guard, error, set_up, &j);
    if (!status) status = pg_session_open(model, session_options, &g->session, error);
    g->random = g->options.seed;
    if (status) pg_generator_close(g);
    else *result = g;
    return status;
}

void pg_generator_close(pg_generator *g) {
    if (!g) return;
    pg_session_close(g->session);
    pg_free_region(&g->region);
    free(g);
}

/* ---- Text in ---- */

static pg_status run(pg_generator *g, int32_t *tokens, size_t count, pg_error *error) {
    const pg_tensor input = {PG_TYPE_INT32, 1, {(int64_t)count}, tokens, count * sizeof *tokens};
    pg_tensor output = {.data = g->logits, .bytes = (size_t)g->logit_count * sizeof *g->logits};
    return pg_session_run(g->session, g->step, &input, 1, &output, 1, error);
}

/* A call that fails may leave more in the cache than `length`, so each prompt starts with this. */
static pg_status drop_past_length(pg_generator *g, pg_error *error) {
    int32_t kept;
    const pg_tensor input = {PG_TYPE_INT32, 0, {0}, &g->length, sizeof g->length};
    pg_tensor output = {.data = &kept, .bytes = sizeof kept};
    return pg_session_run(g->session, g->rewind, &input, 1, &output, 1, error);
}

static pg_status report_full(const pg_generator *g, pg_error *error) {
    return pg_report(error, PG_STATUS_OVER_LIMIT,
                     "the model's context of %d tokens is full; start afresh, or convert with a larger --context",
                     (int)g->context);
}

/* What a user wrote, less the white space at its ends if the model's template drops that. */
static pg_text_part message(const pg_generator *g, const char *text) {
    const pg_bytes trimmed = g->chat[TRIMMED_BYTES];
    pg_bytes rest = bytes_of(text);
    while (rest.bytes && memchr(trimmed.data, rest.data[0], trimmed.bytes)) rest.data++, rest.bytes--;
    while (rest.bytes && memchr(trimmed.data, rest.data[rest.bytes - 1], trimmed.bytes)) rest.bytes--;
    return (pg_text_part){rest, true};
}

static void tokenize(void *context) {
    job *j = context;
    const pg_generator *g = j->generator;
    if (!j->is_turn) {
        pg_tokenize_prompt(&j->guard, &j->region, &g->vocabulary, bytes_of(j->text), &j->tokens);
        return;
    }
    pg_text_part parts[5] = {{g->chat[g->is_chatting ? ANSWER_TO_USER : TO_USER], false}};
    size_t count = 1;
    if (!g->is_chatting && g->options.system) {
        parts[0].text = g->chat[TO_SYSTEM];
        parts[count++] = message(g, g->options.system);
        parts[count++].text = g->chat[SYSTEM_TO_USER];
    }
    parts[count++] = message(g, j->text);
    parts[count++].text = g->chat[TO_ANSWER];
    if (g->pending >= 0) pg_append_token(&j->guard, &j->region, &j->tokens, (uint32_t)g->pending);
    pg_tokenize(&j->guard, &j->region, &g->vocabulary, parts, count, &j->tokens);
}

static pg_status prompt(pg_generator *g, const char *text, bool is_turn, pg_error *error) {
    if (!g || !text) return pg_report_null(error);
    if (is_turn && !g->has_chat)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the model has no chat template; let it complete a text");
    if (!is_turn || !g->is_chatting) pg_generator_reset(g);
    g->is_answering = false;

    job j = {.generator = g, .text = text, .is_turn = is_turn};
    pg_status status = pg_attempt(&j.guard, error, tokenize, &j);
    if (!status && !j.tokens.count) status = pg_report(error, PG_STATUS_BAD_ARGUMENT, "the prompt is empty");
    if (!status && j.tokens.count > (size_t)(g->context - g->length)) status = report_full(g, error);
    if (!status) status = drop_past_length(g, error);
    for (size_t done = 0; !status && done < j.tokens.count; done += PROMPT_PIECE) {
        const size_t left = j.tokens.count - done;
        status = run(g, j.tokens.items + done, left < PROMPT_PIECE ? left : PROMPT_PIECE, error);
    }
    pg_free_region(&j.region);
    if (status) return status;
    g->length += (int32_t)j.tokens.count;
    g->pending = -1;
    g->unfinished_bytes = 0;
    g->is_answering = true;
    g->is_chatting = is_turn;
    return PG_STATUS_OK;
}

pg_status pg_generator_chat(pg_generator *g, const char *text, pg_error *error) { return prompt(g, text, true, error); }

pg_status pg_generator_complete(pg_generator *g, const char *text, pg_error *error) {
    return prompt(g, text, false, error);
}

void pg_generator_reset(pg_generator *g) {
    if (!g) return;
    g->length = 0;
    g->pending = -1;
    g->is_answering = g->is_chatting = false;
}

/* ---- Text out ---- */

/* SplitMix64. */
static double next_uniform(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

/* Makes the piece of the characters that `text` finishes, and keeps the start of one that it does not. */
static void make_piece(pg_generator *g, pg_bytes text) {
    memcpy(g->raw_piece, g->unfinished, g->unfinished_bytes);
    memcpy(g->raw_piece + g->unfinished_bytes, text.data, text.bytes);
    pg_bytes rest = {g->raw_piece, g->unfinished_bytes + text.bytes};
    uint8_t *out = (uint8_t *)g->piece;
    g->unfinished_bytes = 0;
    while (rest.bytes) {
        const pg_bytes start = rest;
        const uint32_t point = pg_take_utf8(&rest);
        if (point == PG_UNFINISHED_UTF8) memcpy(g->unfinished, start.data, g->unfinished_bytes = start.bytes);
        else out += pg_put_utf8(point && point != PG_INVALID_UTF8 ? point : REPLACEMENT_CHARACTER, out);
    }
    *out = 0;
}

pg_status pg_generator_next(pg_generator *g, const char **piece, pg_error *error) {
    if (piece) *piece = NULL;
    if (!g || !piece) return pg_report_null(error);
    if (!g->is_answering) return PG_STATUS_OK;
    if (g->pending >= 0) {
        const pg_status status = g->length < g->context ? run(g, &g->pending, 1, error) : report_full(g, error);
        if (status) return status;
        g->length++;
        g->pending = -1;
    }
    int32_t token;
    const double uniform = next_uniform(&g->random);
    const pg_status status = pg_sample(g->logits, g->logit_count, &g->options, uniform, g->choices, &token, error);
    if (status) return status;
    g->is_answering = !pg_table_has(g->vocabulary.ends, (uint32_t)token);
    if (!g->is_answering) return PG_STATUS_OK;
    g->pending = token;
    make_piece(g, pg_token_text(&g->vocabulary, (uint32_t)token));
    *piece = g->piece;
    return PG_STATUS_OK;
}
