/* Sets that differ only in their dot products have one copy of the largest loops that use none.
 *
 * The set without dot products defines them as LENT, under names that start with its own, PG_FAMILY. A set that BORROWS
 * only declares them. The C export has one set, and keeps all static. */
#ifndef PG_LENDING_H
#define PG_LENDING_H

#include "common.h"

#if defined(PG_FAMILY) && !defined(PG_WITHOUT_TABLES)
#define LENT
#define JOINED(family, name) family##_##name
#define NAME_IN(family, name) JOINED(family, name)
#define float_sweeps NAME_IN(PG_FAMILY, floats)
#define pair_sweeps NAME_IN(PG_FAMILY, pairs)
#define float_filter_for NAME_IN(PG_FAMILY, filter_for)
#define activate_vectors NAME_IN(PG_FAMILY, activate)
#if PG_DOT
#define BORROWS 1
#endif
#else
#define LENT PG_MAYBE_UNUSED static
#endif

#endif
