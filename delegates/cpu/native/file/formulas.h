/* Sizes that are given as text: integers and symbols with + - * // min(,) and parentheses, as Python reads them. */
#ifndef PG_FORMULAS_H
#define PG_FORMULAS_H

#include "model.h"

typedef struct {
    int64_t low, high;
} pg_interval;

#define PG_LARGEST_SIZE ((1LL << 62) - 1)
static inline bool pg_is_saturated(int64_t size) { return size == PG_LARGEST_SIZE || size == -PG_LARGEST_SIZE; }

/* Holds every value of the formula while each symbol lies in its interval. So it is one number if each symbol is.
 * It saturates at PG_LARGEST_SIZE, and division by zero alone gives that too. If `uses` is not NULL, it marks each
 * symbol that occurs. */
pg_interval pg_evaluate(pg_guard *, const pg_entry *, const char *formula, const pg_interval *symbols, bool *uses);

/* The largest size that a node may bind, while each symbol lies in its interval. */
int64_t pg_most_of(pg_guard *, const pg_entry *, const pg_binder *, const pg_interval *symbols);

#endif
