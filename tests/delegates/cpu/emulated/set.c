/* One emulated kernel set: NAME, on the primitives of the header ISA, with every kernel in its own table. */
#include "instructions.h"

#include ISA

/* Left as calls, the kernels compile in a second. */
#undef PG_INLINE
#undef PG_UNROLL
#define PG_INLINE static inline __attribute__((unused))
#define PG_UNROLL

#include "kernels/all.h"

int pg_usable_sets(const pg_kernel_set *found[PG_MOST_USABLE_SETS]) {
    static const pg_kernel_set set = {NAME, {PG_LANES, PG_PANEL, PG_DOT}, NULL, {PG_KERNELS(PG_KERNEL_ENTRY)}};
    found[0] = &set;
    return 1;
}

pg_kernel pg_kernel_of(const pg_kernel_set *set, int kernel) { return set->kernels[kernel]; }
