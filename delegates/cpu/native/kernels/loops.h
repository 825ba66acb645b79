/* Loops over the vectors of a row whose length need not be a multiple of PG_LANES. */
#ifndef PG_LOOPS_H
#define PG_LOOPS_H

/* Runs the statement for each vector of the elements from `first` to `end`, with its first index in `i` and its length
 * in `n`. The statement is written out twice, so that `n` is a constant in the loop. */
#define EACH_VECTOR_FROM(first, end, ...)                                                                              \
    do {                                                                                                               \
        const ptrdiff_t total_ = (end);                                                                                \
        ptrdiff_t i = (first);                                                                                         \
        for (const ptrdiff_t last_ = total_ - PG_LANES; i <= last_; i += PG_LANES) {                                   \
            const int n = PG_LANES;                                                                                    \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
        if (PG_LANES > 1 && i < total_) {                                                                              \
            const int n = (int)(total_ - i);                                                                           \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
    } while (0)
#define EACH_VECTOR(count, ...) EACH_VECTOR_FROM(0, count, __VA_ARGS__)

/* The same, four vectors to a turn, for a statement so short that the loop would cost as much. `j` counts the four, so
 * that each can have a total of its own and need not wait for the last. */
#define EACH_VECTOR_BY_FOURS(count, ...)                                                                               \
    do {                                                                                                               \
        const ptrdiff_t count_ = (count), fours_ = PG_LANES > 1 ? count_ & -(4 * PG_LANES) : 0;                        \
        for (ptrdiff_t first_ = 0; first_ < fours_; first_ += 4 * PG_LANES) {                                          \
            PG_UNROLL for (int j = 0; j < 4; j++) {                                                                    \
                const ptrdiff_t i = first_ + j * PG_LANES;                                                             \
                const int n = PG_LANES;                                                                                \
                __VA_ARGS__;                                                                                           \
            }                                                                                                          \
        }                                                                                                              \
        PG_MAYBE_UNUSED const int j = 0;                                                                               \
        EACH_VECTOR_FROM(fours_, count_, __VA_ARGS__);                                                                 \
    } while (0)

#endif
