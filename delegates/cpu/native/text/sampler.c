#include "sampler.h"

#include <math.h>
#include <stdlib.h>

/* A million tokens this far below the best would together be drawn once in 10^7 times. */
#define LEAST_EXPONENT (-30.0f)

pg_status pg_check_sampling(const pg_generator_options *o, pg_error *error) {
    if (!(o->temperature >= 0 && isfinite(o->temperature)))
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the temperature is %g; give 0 or more", o->temperature);
    if (o->top_k < 0) return pg_report(error, PG_STATUS_BAD_ARGUMENT, "top-k is %d; give 0 or more", (int)o->top_k);
    if (!(o->top_p >= 0 && o->top_p <= 1))
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "top-p is %g; give a share from 0 to 1", o->top_p);
    return PG_STATUS_OK;
}

static int heaviest_first(const void *left, const void *right) {
    const pg_choice *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight ? 1 : -1) : a->token - b->token;
}

static double total_weight(const pg_choice *choices, int32_t count) {
    double total = 0;
    for (int32_t i = 0; i < count; i++) total += choices[i].weight;
    return total;
}

/* The fewest of the first choices that weigh more than `weight`, or else all. */
static int32_t count_above(const pg_choice *choices, int32_t count, double weight) {
    int32_t taken = 0;
    while (taken < count && weight >= 0) weight -= choices[taken++].weight;
    return taken;
}

/* Sorts at least the first `fewest` places, and enough to weigh more than `weight`. Sorting a whole vocabulary would
 * take as long as a small model's step, so it goes down in bands of weight. */
static int32_t sort_heaviest(pg_choice *choices, int32_t count, int32_t fewest, double weight) {
    int32_t sorted = 0;
    for (float least = 0.125f; sorted < count && (sorted < fewest || weight >= 0); least *= 0.125f) {
        const int32_t start = sorted;
        for (int32_t i = start; i < count; i++) {
            const pg_choice choice = choices[i];
            if (choice.weight < least) continue;
            choices[i] = choices[sorted];
            choices[sorted++] = choice;
            weight -= choice.weight;
        }
        qsort(choices + start, (size_t)(sorted - start), sizeof *choices, heaviest_first);
    }
    return sorted;
}

pg_status pg_sample(const float *logits, int32_t count, const pg_generator_options *o, double uniform,
                    pg_choice *choices, int32_t *token, pg_error *error) {
    float best = -INFINITY;
    bool has_nan = false;
    for (int32_t i = 0; i < count; i++) {
        has_nan |= isnan(logits[i]) != 0;
        if (logits[i] > best) best = logits[ *token = i];
    }
    if (has_nan || !isfinite(best))
        return pg_report(error, PG_STATUS_BAD_DATA, "the model's logits are not finite; convert it again in float");
    if (o->temperature == 0) return PG_STATUS_OK;

    int32_t kept = 0;
    for (int32_t i = 0; i < count; i++) {
        const float exponent = (logits[i] - best) / o->temperature;
        if (exponent >= LEAST_EXPONENT) choices[kept++] = (pg_choice){expf(exponent), i};
    }
    if (o->top_k && o->top_k < kept) {
        sort_heaviest(choices, kept, o->top_k, -1);
        kept = o->top_k;
    }
    if (o->top_p > 0 && o->top_p < 1) {
        const double share = o->top_p * total_weight(choices, kept);
        kept = count_above(choices, sort_heaviest(choices, kept, 1, share), share);
    }
    *token = choices[count_above(choices, kept, uniform * total_weight(choices, kept)) - 1].token;
    return PG_STATUS_OK;
}
