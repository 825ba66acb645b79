#include "../sets.h"

#ifdef PG_X86
#include <float.h>
#include <immintrin.h>
#include <math.h>

PG_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
#define PG_FAMILY pg_avx512
#include "../isa/avx512.h"
#include "../kernels/all.h"
PG_END_TARGET

#ifndef PG_WITHOUT_TABLES
const pg_kernel_set pg_avx512 = {
    "avx512", {PG_LANES, PG_PANEL, PG_DOT}, &pg_portable,
    {PG_DOT_KERNELS(PG_KERNEL_ENTRY) PG_VECTOR_KERNELS(PG_KERNEL_ENTRY)},
};
#endif
#endif
