#include "extents.h"

#include "measures/others.h"
#include "measures/products.h"

int pg_find_kernel(const char *name) {
#define MATCH(kernel, params, file) if (!strcmp(name, #kernel)) return PG_KERNEL_##kernel;
    PG_KERNELS(MATCH)
    return -1;
}

size_t pg_params_bytes(int kernel) {
#define SIZE(name, params, file) sizeof(params),
    static const size_t sizes[] = {PG_KERNELS(SIZE)};
    return sizes[kernel];
}

int pg_measure(int kernel, const pg_params *p, pg_tiling tiling, pg_extents *e) {
    *e = (pg_extents){.written = 1};
    switch (kernel) {
#define DISPATCH(name, params, file) case PG_KERNEL_##name: REQUIRE(measure_##params(&p->name, kernel, tiling, e)); break;
        PG_KERNELS(DISPATCH)
    }
    e->space = pg_aligned(e->space);
    return e->tasks <= INT32_MAX;
}
