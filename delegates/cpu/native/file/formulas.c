#include "formulas.h"

#define LARGEST PG_LARGEST_SIZE
#define MOST_DEPTH 64
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

typedef struct {
    pg_guard *guard;
    const pg_entry *entry;
    const pg_interval *symbols;
    bool *uses;
    const char *next;
    int depth;
} parser;

static void expect(parser *p, bool condition) { pg_expect(p->guard, condition, "a size is no formula"); }

static bool accept(parser *p, const char *token) {
    while (*p->next == ' ') p->next++;
    size_t length = 0;
    while (token[length] && token[length] == p->next[length]) length++;
    if (token[length]) return false;
    p->next += length;
    return true;
}

static int64_t plus(int64_t a, int64_t b) { return pg_clamp(a + b, -LARGEST, LARGEST); }

static int64_t times(int64_t a, int64_t b) {
    const double estimate = (double)a * (double)b;
    return estimate >= 0x1p62 ? LARGEST : estimate <= -0x1p62 ? -LARGEST : pg_clamp(a * b, -LARGEST, LARGEST);
}

static int64_t floor_quotient(int64_t a, int64_t b) {
    if (!b) return LARGEST;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* For an operation whose extremes lie at the ends of its operands. */
static pg_interval over_corners(int64_t (*operation)(int64_t, int64_t), pg_interval a, pg_interval b) {
    const int64_t first = operation(a.low, b.low), second = operation(a.low, b.high);
    const int64_t third = operation(a.high, b.low), fourth = operation(a.high, b.high);
    return (pg_interval){pg_min(pg_min(first, second), pg_min(third, fourth)),
                         pg_max(pg_max(first, second), pg_max(third, fourth))};
}

static pg_interval quotient(pg_interval a, pg_interval b) {
    if (b.low == b.high || b.low > 0 || b.high < 0) return over_corners(floor_quotient, a, b);
    const int64_t size = pg_max(-a.low, a.high);
    return (pg_interval){a.low >= 0 && b.low >= 0 ? 0 : -size, size};
}

static pg_interval negated(pg_interval a) { return (pg_interval){-a.high, -a.low}; }

static pg_interval parse_sum(parser *);

static pg_interval parse_word(parser *p) {
    const char *word = p->next;
    const size_t length = strspn(word, NAME_CHARACTERS);
    p->next += length;
    if (*word >= '0' && *word <= '9') {
        int64_t number = 0;
        for (size_t i = 0; i < length; i++) {
            expect(p, word[i] <= '9');
            number = plus(times(number, 10), word[i] - '0');
        }
        return (pg_interval){number, number};
    }
    int32_t i = 0;
    for (; i < p->entry->symbol_count; i++) {
        const char *name = p->entry->symbols[i].name;
        if (!strncmp(name, word, length) && !name[length]) break;
    }
    expect(p, length && i < p->entry->symbol_count);
    if (p->uses) p->uses[i] = true;
    return (pg_interval){pg_min(p->symbols[i].low, LARGEST), pg_min(p->symbols[i].high, LARGEST)};
}

static pg_interval parse_factor(parser *p) {
    expect(p, ++p->depth <= MOST_DEPTH);
    pg_interval result;
    if (accept(p, "-")) {
        result = negated(parse_factor(p));
    } else if (accept(p, "(")) {
        result = parse_sum(p);
        expect(p, accept(p, ")"));
    } else if (accept(p, "min(")) {
        const pg_interval first = parse_sum(p);
        expect(p, accept(p, ","));
        result = over_corners(pg_min, first, parse_sum(p));
        expect(p, accept(p, ")"));
    } else {
        result = parse_word(p);
    }
    p->depth--;
    return result;
}

static pg_interval parse_product(parser *p) {
    pg_interval result = parse_factor(p);
    for (;;) {
        if (accept(p, "*")) result = over_corners(times, result, parse_factor(p));
        else if (accept(p, "//")) result = quotient(result, parse_factor(p));
        else return result;
    }
}

static pg_interval parse_sum(parser *p) {
    pg_interval result = parse_product(p);
    for (;;) {
        if (accept(p, "+")) result = over_corners(plus, result, parse_product(p));
        else if (accept(p, "-")) result = over_corners(plus, result, negated(parse_product(p)));
        else return result;
    }
}

pg_interval pg_evaluate(pg_guard *guard, const pg_entry *entry, const char *formula, const pg_interval *symbols,
                        bool *uses) {
    parser p = {guard, entry, symbols, uses, formula, 0};
    const pg_interval result = parse_sum(&p);
    expect(&p, !*p.next);
    return result;
}

int64_t pg_most_of(pg_guard *guard, const pg_entry *entry, const pg_binder *binder, const pg_interval *symbols) {
    const char *formula = binder->most->formulas ? binder->most->formulas[0] : "";
    const int64_t most = *formula ? pg_evaluate(guard, entry, formula, symbols, NULL).high : binder->most->numbers[0];
    return pg_clamp(most, 0, entry->symbols[binder->symbol].high);
}
