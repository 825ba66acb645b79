/* Choosing the next token: temperature first, then the `top_k` best, then the fewest of those that hold `top_p`. */
#ifndef PG_SAMPLER_H
#define PG_SAMPLER_H

#include "../failure.h"

typedef struct {
    float weight;
    int32_t token;
} pg_choice;

pg_status pg_check_sampling(const pg_generator_options *, pg_error *);

/* `uniform` is from 0 to below 1, and `scratch` has a place for each logit. */
pg_status pg_sample(const float *logits, int32_t count, const pg_generator_options *, double uniform,
                    pg_choice *scratch, int32_t *token, pg_error *);

#endif
