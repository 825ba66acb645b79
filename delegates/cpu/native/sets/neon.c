#include "../sets.h"

#ifdef PG_ARM64
#define PG_FAMILY pg_neon
#include "../isa/neon.h"
#include "../kernels/all.h"

#ifndef PG_WITHOUT_TABLES
const pg_kernel_set pg_neon = {
    "neon", {PG_LANES, PG_PANEL, PG_DOT}, &pg_portable,
    {PG_DOT_KERNELS(PG_KERNEL_ENTRY) PG_VECTOR_KERNELS(PG_KERNEL_ENTRY)},
};
#endif
#endif
