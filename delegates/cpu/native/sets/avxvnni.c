#include "../sets.h"

#ifdef PG_AVXVNNI
#include <float.h>
#include <immintrin.h>
#include <math.h>

#define PG_VNNI
PG_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#define PG_FAMILY pg_avx2
#include "../isa/avx2.h"
#include "../kernels/all.h"
PG_END_TARGET

#ifndef PG_WITHOUT_TABLES
const pg_kernel_set pg_avxvnni = {
    "avxvnni", {PG_LANES, PG_PANEL, PG_DOT}, &pg_avx2, {PG_DOT_KERNELS(PG_KERNEL_ENTRY)},
};
#endif
#endif
