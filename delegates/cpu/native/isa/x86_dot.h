/* Integer dot products on x86, for either vector width.
 *
 * Without VNNI, bytes are widened to int16 first: `vpmaddubsw` would be quicker, but it saturates.
 * The instructions are written as assembly, which ties each sum to its register; with the intrinsics, gcc copies and
 * spills the sums of a tile. */
#ifndef PG_X86_DOT_H
#define PG_X86_DOT_H

#if PG_LANES == 16
#define PG_VNNI_ENCODING ""
#define PG_REGISTER "v"
#else
#define PG_VNNI_ENCODING "%{vex%} "
#define PG_REGISTER "x"
#endif

#ifdef PG_VNNI

#define PG_DOT 4
#define PG_DOT_OFFSET 128

PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    __asm__(PG_VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+" PG_REGISTER(sum) : PG_REGISTER(a), PG_REGISTER(b));
    return sum;
}

/* sum + the four products of a lane's unsigned bytes in `a` and signed bytes in `b`. */
PG_INLINE vi vi_dot_bytes(vi sum, vi a, vi b) {
    __asm__(PG_VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+" PG_REGISTER(sum) : PG_REGISTER(a), PG_REGISTER(b));
    return sum;
}

#else

#define PG_DOT 0

PG_INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    vi products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+" PG_REGISTER(sum), "=&" PG_REGISTER(products)
            : PG_REGISTER(a), PG_REGISTER(b));
    return sum;
}

#endif

#endif
