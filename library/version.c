#include "pocketgraph.h"

/* CMakeLists.txt takes PG_VERSION from the Python package, so that a release has one number. */
const char *pg_version(void) { return PG_VERSION; }
