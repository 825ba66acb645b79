/* Stands in for `isa/x86_dot.h`: `vpdpwssd`, and with PG_VNNI `vpdpbusd`, at either width. */

static __attribute__((unused)) vi vi_dot_pairs(vi sum, vi a, vi b) {
    int16_t x[2 * PG_LANES], y[2 * PG_LANES];
    vi_store(x, a), vi_store(y, b);
    for (int i = 0; i < 2 * PG_LANES; i++) sum[i / 2] = (int32_t)((uint32_t)sum[i / 2] + (uint32_t)(x[i] * y[i]));
    return sum;
}

#ifdef PG_VNNI
#define PG_DOT 4
#define PG_DOT_OFFSET 128

static vi vi_dot_bytes(vi sum, vi a, vi b) {
    uint8_t x[4 * PG_LANES];
    int8_t y[4 * PG_LANES];
    vi_store(x, a), vi_store(y, b);
    for (int i = 0; i < 4 * PG_LANES; i++) sum[i / 4] = (int32_t)((uint32_t)sum[i / 4] + (uint32_t)(x[i] * y[i]));
    return sum;
}
#else
#define PG_DOT 0
#endif
