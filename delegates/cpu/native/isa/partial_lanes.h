/* Partial loads and stores of narrow integers, for instruction sets that have no masks for them. */
#ifndef PG_PARTIAL_LANES_H
#define PG_PARTIAL_LANES_H

#include <string.h>

/* Copies at most 16 bytes in two overlapping pieces of a fixed size, which need no call. */
PG_INLINE void copy_few(void *to, const void *from, int bytes) {
    char *t = to;
    const char *f = from;
    if (bytes >= 8) memcpy(t, f, 8), memcpy(t + bytes - 8, f + bytes - 8, 8);
    else if (bytes >= 4) memcpy(t, f, 4), memcpy(t + bytes - 4, f + bytes - 4, 4);
    else if (bytes >= 2) memcpy(t, f, 2), memcpy(t + bytes - 2, f + bytes - 2, 2);
    else *t = *f;
}

PG_INLINE vi vi_load_i8_n(const void *p, int n) {
    if (n == PG_LANES) return vi_load_i8(p);
    char lanes[16] = {0};
    copy_few(lanes, p, n);
    return vi_load_i8(lanes);
}

PG_INLINE vi vi_load_i16_n(const void *p, int n) {
    if (n == PG_LANES) return vi_load_i16(p);
    char lanes[16] = {0};
    copy_few(lanes, p, 2 * n);
    return vi_load_i16(lanes);
}

PG_INLINE void vi_store_i8_n(void *p, vi v, int n) {
    char lanes[16] = {0};
    if (n == PG_LANES) vi_store_i8(p, v);
    else vi_store_i8(lanes, v), copy_few(p, lanes, n);
}

PG_INLINE void vi_store_i16_n(void *p, vi v, int n) {
    char lanes[16] = {0};
    if (n == PG_LANES) vi_store_i16(p, v);
    else vi_store_i16(lanes, v), copy_few(p, lanes, 2 * n);
}

#endif
