/* Kernel sets. Each file of sets/ compiles the kernels for one instruction set, and exports their table.
 * The C export takes such a file with PG_WITHOUT_TABLES, so that the compiler drops the kernels that it does not call. */
#ifndef PG_SETS_H
#define PG_SETS_H

#include "layout.h"

#define PG_KERNEL_NUMBER(name, params, file) PG_KERNEL_##name,
enum { PG_KERNELS(PG_KERNEL_NUMBER) PG_KERNEL_COUNT };

typedef struct pg_kernel_set {
    const char *name;
    pg_tiling tiling;
    const struct pg_kernel_set *base; /* Has the kernels that are NULL here. */
    pg_kernel kernels[PG_KERNEL_COUNT];
} pg_kernel_set;

#define PG_KERNEL_ENTRY(name, params, file) [PG_KERNEL_##name] = name,

/* Code between these two may use the instructions that `features` names, with no flag on the command line. */
#define PG_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define PG_BEGIN_TARGET(features) PG_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PG_END_TARGET PG_PRAGMA(clang attribute pop)
#else
#define PG_BEGIN_TARGET(features) PG_PRAGMA(GCC push_options) PG_PRAGMA(GCC target(features))
#define PG_END_TARGET PG_PRAGMA(GCC pop_options)
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define PG_X86 1
#if defined(__apple_build_version__) ? __clang_major__ >= 14 : defined(__clang__) ? __clang_major__ >= 12 : __GNUC__ >= 11
#define PG_AVXVNNI 1
#endif
#endif

#if defined(__aarch64__) && defined(__GNUC__) && defined(__AARCH64EL__)
#define PG_ARM64 1
#if defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 10
#define PG_I8MM 1
#endif
#endif

/* These must hold all that the command line allows, or nothing is inlined. The GNU assembler wants Armv8.2 besides. */
#if defined(__clang__)
#define PG_DOTPROD_FEATURES "dotprod"
#define PG_I8MM_FEATURES "dotprod,i8mm"
#elif defined(__ARM_FEATURE_DOTPROD)
#define PG_DOTPROD_FEATURES "+dotprod"
#define PG_I8MM_FEATURES "+i8mm"
#else
#define PG_DOTPROD_FEATURES "arch=armv8.2-a+crypto+dotprod"
#define PG_I8MM_FEATURES "arch=armv8.2-a+crypto+dotprod+i8mm"
#endif

extern const pg_kernel_set pg_portable, pg_avx2, pg_avxvnni, pg_avx512, pg_avx512vnni, pg_neon, pg_dotprod, pg_i8mm;

/* Lists the sets that this processor can run, slowest first, and gives their count. */
#define PG_MOST_USABLE_SETS 5
int pg_usable_sets(const pg_kernel_set *found[PG_MOST_USABLE_SETS]);

pg_kernel pg_kernel_of(const pg_kernel_set *, int kernel);

#endif
