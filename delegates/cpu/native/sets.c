#include "sets.h"

#ifdef PG_X86
#include <cpuid.h>

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* An instruction set counts only if the system also saves its registers. */
static void find_sets(const pg_kernel_set **found) {
    unsigned a, b, c, d, saved, features, more_features, newest = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &features, &more_features, &d) || !(features & bit_AVX2))
        return;
    if (a >= 1) __get_cpuid_count(7, 1, &newest, &b, &c, &d);
    *found++ = &pg_avx2;
#ifdef PG_AVXVNNI
    if (newest >> 4 & 1) *found++ = &pg_avxvnni;
#endif
    if (!has_all(saved, 0xe0) || !has_all(features, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) return;
    *found++ = &pg_avx512;
    if (more_features >> 11 & 1) *found++ = &pg_avx512vnni;
}
#elif defined(PG_ARM64)
#if defined(__APPLE__)
#include <sys/sysctl.h>

static int has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

static int has_dotprod(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static int has_halves(void) { return has_feature("hw.optional.arm.FEAT_FP16"); }
static int has_i8mm(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__linux__)
#include <sys/auxv.h>

/* The bits are written out, as older C libraries have no names for them. Linux sets one only if every core has it. */
static int has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static int has_halves(void) { return getauxval(AT_HWCAP) >> 10 & 1; }
static int has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#else
static int has_dotprod(void) { return 0; }
static int has_halves(void) { return 0; }
static int has_i8mm(void) { return 0; }
#endif

static void find_sets(const pg_kernel_set **found) {
    *found++ = &pg_neon;
    if (!has_dotprod() || !has_halves()) return;
    *found++ = &pg_dotprod;
    if (!has_i8mm()) return;
#ifdef PG_I8MM
    *found++ = &pg_i8mm;
#endif
}
#else
static void find_sets(const pg_kernel_set **found) { (void)found; }
#endif

int pg_usable_sets(const pg_kernel_set *found[PG_MOST_USABLE_SETS]) {
    memset(found, 0, PG_MOST_USABLE_SETS * sizeof *found);
    found[0] = &pg_portable;
    find_sets(found + 1);
    int count = 1;
    while (count < PG_MOST_USABLE_SETS && found[count]) count++;
    return count;
}

pg_kernel pg_kernel_of(const pg_kernel_set *set, int kernel) {
    while (!set->kernels[kernel]) set = set->base;
    return set->kernels[kernel];
}
