#include "../sets.h"

#ifdef PG_I8MM
#include <arm_neon.h>
#include <float.h>
#include <math.h>

#define PG_DOT 8
PG_BEGIN_TARGET(PG_I8MM_FEATURES)
#define PG_FAMILY pg_neon
#include "../isa/neon.h"
#include "../kernels/all.h"
PG_END_TARGET

#ifndef PG_WITHOUT_TABLES
const pg_kernel_set pg_i8mm = {"i8mm", {PG_LANES, PG_PANEL, PG_DOT}, &pg_neon, {PG_DOT_KERNELS(PG_KERNEL_ENTRY)}};
#endif
#endif
