#include "../sets.h"

#include "../isa/portable.h"
#include "../kernels/all.h"

#ifndef PG_WITHOUT_TABLES
const pg_kernel_set pg_portable = {"portable", {PG_LANES, PG_PANEL, PG_DOT}, NULL, {PG_KERNELS(PG_KERNEL_ENTRY)}};
#endif
