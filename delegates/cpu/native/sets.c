#include "sets.h"

#ifdef PG_X86
#include <cpuid.h>

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* An instruction set counts only if the system also saves its registers. */
static void find_sets(const pg_kernel_set **found) {
    unsigned a, b, c, d, saved, features, more_features, newest = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &features, &more_features, &d) || !(features & bit_AVX2)) return;
    if (a >= 1) __get_cpuid_count(7, 1, &newest, &b, &c, &d);
#ifdef PG_EMULATE_VNNI
    newest = more_features = ~0u;
#endif
    *found++ = &pg_avx2;
#ifdef PG_AVXVNNI
    if (newest >> 4 & 1) *found++ = &pg_avxvnni;
#endif
    if (!has_all(saved, 0xe0) || !has_all(features, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) return;
    *found++ = &pg_avx512;
    if (more_features >> 11 & 1) *found++ = &pg_avx512vnni;
}
#else
static void find_sets(const pg_kernel_set **found) { (void)found; }
#endif

/* Only the extension module calls this, and it holds the GIL. */
const pg_kernel_set *pg_usable_set(int index) {
    static const pg_kernel_set *usable[8];
    if (!usable[0]) usable[0] = &pg_portable, find_sets(usable + 1);
    return usable[index];
}

pg_kernel pg_kernel_of(const pg_kernel_set *set, int kernel) {
    while (!set->kernels[kernel]) set = set->base;
    return set->kernels[kernel];
}
