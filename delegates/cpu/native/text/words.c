#include "words.h"

enum { OTHER = 0, PAST_THE_END = -1 };

static uint32_t point_at(pg_classed_text text, size_t i) { return i < text.count ? text.points[i] : 0; }
static int class_at(pg_classed_text text, size_t i) {
    return i < text.count ? text.classes[i] & (PG_CLASS_LETTER | PG_CLASS_NUMBER | PG_CLASS_SPACE) : PAST_THE_END;
}
static bool is_newline(uint32_t point) { return point == '\r' || point == '\n'; }

static size_t end_of_run(pg_classed_text text, size_t start) {
    size_t end = start + 1;
    while (class_at(text, end) == class_at(text, start)) end++;
    return end;
}

/* Of letters outside ASCII, only the long s folds to one that a contraction has. */
static uint32_t folded(uint32_t point) { return point - 'A' < 26 ? point + 'a' - 'A' : point == 0x17f ? 's' : point; }

/* 's|'t|'re|'ve|'m|'ll|'d, or 0. */
static size_t contraction(pg_classed_text text, bool any_case) {
    if (point_at(text, 0) != '\'') return 0;
    const uint32_t a = any_case ? folded(point_at(text, 1)) : point_at(text, 1);
    const uint32_t b = any_case ? folded(point_at(text, 2)) : point_at(text, 2);
    if (a == 's' || a == 't' || a == 'm' || a == 'd') return 2;
    return ((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l') ? 3 : 0;
}

/* \s+(?!\S)|\s+, which leaves the last space to the word after it. */
static size_t spaces(pg_classed_text text) {
    const size_t end = end_of_run(text, 0);
    return end > 1 && end < text.count ? end - 1 : end;
}

/* ` ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+`, then spaces. */
static size_t gpt2_word(pg_classed_text text) {
    const size_t start = point_at(text, 0) == ' ' && text.count > 1;
    return class_at(text, start) == PG_CLASS_SPACE ? spaces(text) : end_of_run(text, start);
}

/* `[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,n}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+`, then spaces. */
static size_t llama3_word(pg_classed_text text, uint32_t number_length) {
    if (class_at(text, 0) == PG_CLASS_NUMBER) {
        if (text.count > number_length) text.count = number_length;
        return end_of_run(text, 0);
    }
    if (class_at(text, 0) == PG_CLASS_LETTER) return end_of_run(text, 0);
    if (class_at(text, 1) == PG_CLASS_LETTER && !is_newline(point_at(text, 0))) return end_of_run(text, 1);
    const size_t start = point_at(text, 0) == ' ';
    if (class_at(text, start) == OTHER) {
        size_t end = end_of_run(text, start);
        while (is_newline(point_at(text, end))) end++;
        return end;
    }
    for (size_t end = end_of_run(text, 0); end; end--)
        if (is_newline(point_at(text, end - 1))) return end;
    return spaces(text);
}

size_t pg_word_length(pg_classed_text text, uint32_t number_length) {
    const size_t length = contraction(text, number_length > 0);
    return length ? length : number_length ? llama3_word(text, number_length) : gpt2_word(text);
}
