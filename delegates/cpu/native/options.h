/* Checks of what a caller passes, which the functions of the header share. */
#ifndef PG_OPTIONS_H
#define PG_OPTIONS_H

#include <string.h>

#include "failure.h"

static inline pg_status pg_report_null(pg_error *error) {
    return pg_report(error, PG_STATUS_BAD_ARGUMENT, "an argument is NULL");
}

/* `given` is NULL, or a struct that starts with its size. An older caller's is shorter, and the rest stays zero. */
static inline pg_status pg_read_options(const void *given, void *options, size_t size, pg_error *error) {
    if (!given) return PG_STATUS_OK;
    const size_t given_size = *(const size_t *)given;
    if (given_size <= sizeof given_size || given_size > size)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT,
                         "the options' `size` is %zu, not %zu; set it to their sizeof, and use this library's header",
                         given_size, size);
    memcpy(options, given, given_size);
    return PG_STATUS_OK;
}

#endif
