#define _POSIX_C_SOURCE 200809L

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "plan.h"

#define USUAL_CACHE_BYTES (512 << 10)
#define SHARED_CYCLES 12000

const pg_set_facts *pg_known_set(int index) {
    static const pg_set_facts sets[] = {
        {"portable", {1, 4, 0}, 0, false}, {"avx2", {8, 2, 0}, 0, false},          {"avxvnni", {8, 2, 4}, 128, false},
        {"avx512", {16, 4, 0}, 0, false},  {"avx512vnni", {16, 4, 4}, 128, false}, {"neon", {4, 4, 0}, 0, false},
        {"dotprod", {4, 4, 4}, 0, true},   {"i8mm", {4, 4, 8}, 0, true},
    };
    return (size_t)index < sizeof sets / sizeof *sets ? &sets[index] : NULL;
}

/* A cache of more than 2 MiB is shared between cores, so no more is counted on. */
static int64_t host_cache_bytes(void) {
    char kibibytes[16] = "";
    const int descriptor = open("/sys/devices/system/cpu/cpu0/cache/index2/size", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return USUAL_CACHE_BYTES;
    const ssize_t length = read(descriptor, kibibytes, sizeof kibibytes - 1);
    close(descriptor);
    return length > 0 ? pg_clamp(strtol(kibibytes, NULL, 10), 256, 2048) << 10 : USUAL_CACHE_BYTES;
}

bool pg_foreign_target(const char *kernel_set, pg_target *target) {
    for (int i = 0; pg_known_set(i); i++) {
        if (strcmp(pg_known_set(i)->name, kernel_set)) continue;
        *target = (pg_target){.set = *pg_known_set(i), .threads = 1, .shares = 1};
        target->cache_bytes = USUAL_CACHE_BYTES;
        target->shared_cycles = SHARED_CYCLES;
        return true;
    }
    return false;
}

pg_status pg_host_target(const char *kernel_set, pg_target *target, pg_error *error) {
    const pg_kernel_set *usable[PG_MOST_USABLE_SETS], *chosen = NULL;
    const int count = pg_usable_sets(usable);
    for (int i = 0; i < count; i++)
        if (!kernel_set || !*kernel_set || !strcmp(usable[i]->name, kernel_set)) chosen = usable[i];
    if (chosen && pg_foreign_target(chosen->name, target)) {
        if (memcmp(&target->set.tiling, &chosen->tiling, sizeof chosen->tiling))
            return pg_report(error, PG_STATUS_UNSUPPORTED, "the kernel set %s was built with other tiles",
                             chosen->name);
        target->kernels = chosen;
        target->cache_bytes = host_cache_bytes();
        return PG_STATUS_OK;
    }
    pg_error names = {""};
    for (int i = 0; i < count; i++)
        pg_report(&names, PG_STATUS_OK, "%s%s%s", names.message, i ? ", " : "", usable[i]->name);
    return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the kernel set is \"%.40s\", but this machine runs only %s",
                     kernel_set, names.message);
}
