#include "extents.h"

#include "extents/decoding.h"
#include "extents/others.h"
#include "extents/products.h"

size_t pg_params_bytes(int kernel) {
#define SIZE(name, params, file) sizeof(params),
    static const size_t sizes[] = {PG_KERNELS(SIZE)};
    return sizes[kernel];
}

int pg_find_extents(int kernel, const void *p, pg_tiling tiling, pg_extents *e) {
    *e = (pg_extents){.written = 1};
    switch (kernel) {
#define DISPATCH(name, params, file) case PG_KERNEL_##name: REQUIRE(extents_of_##params(p, kernel, tiling, e)); break;
        PG_KERNELS(DISPATCH)
    }
    e->space = pg_aligned(e->space);
    return e->tasks <= INT32_MAX;
}
