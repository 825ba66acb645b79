#include "../sets.h"

#ifdef PG_ARM64
#include <arm_neon.h>
#include <float.h>
#include <math.h>

#define PG_DOT 4
PG_BEGIN_TARGET(PG_DOTPROD_FEATURES)
#define PG_FAMILY pg_neon
#include "../isa/neon.h"
#include "../kernels/all.h"
PG_END_TARGET

#ifndef PG_WITHOUT_TABLES
const pg_kernel_set pg_dotprod = {"dotprod", {PG_LANES, PG_PANEL, PG_DOT}, &pg_neon, {PG_DOT_KERNELS(PG_KERNEL_ENTRY)}};
#endif
#endif
