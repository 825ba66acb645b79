/* A layer's biases and scales, and the numbers that its integer sums stand for. */
#ifndef PG_CHANNELS_H
#define PG_CHANNELS_H

#include "common.h"

/* A layer's numbers for each output channel are stored as [vector][field][lane]. */
enum { BIAS, SCALE, WEIGHT_SUM, REAL_BIAS, HIGH_BIAS = WEIGHT_SUM };

/* A layer that rounds floats has a second such array after the first, with these fields. */
enum { FACTOR, OFFSET };

PG_INLINE const char *channel_field(const char *channels, ptrdiff_t vector, int field) {
    return channels + (vector * PG_CHANNEL_FIELDS + field) * VECTOR_BYTES;
}

#define PANEL_CHANNEL_BYTES (PG_PANEL * PG_CHANNEL_FIELDS * VECTOR_BYTES)

/* Integer sums of one vector of channels, in steps of the output, or real if the output is. */
PG_INLINE vf scaled(vi sums, const char *channels) {
    return vf_from_int(sums) * vf_load(channel_field(channels, 0, SCALE));
}

/* The same for a row that was quantized dynamically. */
PG_INLINE vf dequantized(vi sums, pg_range range, const char *channels) {
    const vu offsets = (vu)vi_load(channel_field(channels, 0, WEIGHT_SUM)) * (uint32_t)range.zero_point;
    const vf products = vf_from_int((vi)((vu)sums - offsets)) * range.scale;
    return products * vf_load(channel_field(channels, 0, SCALE)) + vf_load(channel_field(channels, 0, REAL_BIAS));
}

#endif
