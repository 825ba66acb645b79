/* From sums to results: the epilogue that convolutions, depthwise convolutions and matrix products share.
 *
 * It takes a column of sums: one vector of channels for each of `count` pixels, packed together, which it may
 * overwrite. */
#ifndef PG_EPILOGUE_H
#define PG_EPILOGUE_H

#include "functions.h"
#include "steps.h"
#include "tile.h"

/* Beside the tensor types: quantized values as floats, less their zero point, which is how depthwise kernels read. */
enum { CENTERED = -1 };

/* Where results go, and what is done to them on the way. Every pointer stands at the same channel. */
typedef struct {
    const pg_epilogue *how;
    int form;
    int32_t offset; /* Added to a quantized value as it is stored, for a next layer that reads it so. */
    char *data;
    const char *residual; /* Laid out as `data`. */
    pixel_pitch pitch;
    ptrdiff_t vector; /* Bytes from one vector of channels to the next. */
    int32_t columns;  /* Channels that may be written. */
    const char *channels;
    const int8_t *table;
    const pg_range *ranges; /* Of a dynamically quantized input: one for each pixel, or one for all. */
    char *seen;             /* If floats that may be NaN are rounded, a vector to which their steps are added. */
} sink;

typedef void (*finish_function)(const sink *, char *sums, int32_t count, ptrdiff_t at, int32_t pixel);

/* The same sink, from its `vectors`-th vector of channels on. */
PG_INLINE sink sink_from(sink s, ptrdiff_t vectors) {
    s.data += vectors * s.vector;
    if (s.residual) s.residual += vectors * s.vector;
    s.channels = channel_field(s.channels, vectors, BIAS);
    s.columns -= (int32_t)vectors * PG_LANES;
    return s;
}

/* A sink for a dense tensor that has `channels` channels. */
PG_INLINE sink tensor_sink(const pg_epilogue *how, void *data, int32_t width, int32_t channels) {
    const ptrdiff_t size = pg_type_size(how->type), step = channels * size;
    return (sink){.how = how, .form = how->type, .data = data, .pitch = {width * step, step},
                  .vector = PG_LANES * size, .columns = channels};
}

PG_INLINE int clamps_of(float low, float high) {
    return (low > -INFINITY ? CLAMPS_LOW : 0) | (high < INFINITY ? CLAMPS_HIGH : 0);
}

/* The sink's epilogue for whole vectors, if it can be done in registers. Otherwise its kind is KEEP_SUMS. */
static inline register_epilogue register_epilogue_for(const sink *s) {
    const register_epilogue none = {.kind = KEEP_SUMS};
    const pg_epilogue *how = s->how;
    const int swishes_sooner = PG_LANES == 8 && how->has_swish; /* AVX2 takes sixteen shuffles to look in a table. */
    const int looks_up = PG_NARROWS && s->table && s->form == PG_I8 && !how->has_rounding && !swishes_sooner;
    const int swishes = PG_LANES > 1 && how->has_swish && !looks_up;
    const int plain = !s->table && how->activation.op == PG_IDENTITY;
    if (!(plain || swishes || looks_up) || (PG_LANES == 1 && how->has_rounding)) return none;

    register_epilogue e = {STORE_FLOATS, 0, how->low, how->high, .how = how, .table = s->table};
    e.stages = clamps_of(e.low, e.high);
    if (s->residual) {
        if (PG_LANES == 1 || s->form != PG_F32 || !plain || e.stages) return none;
        e.low = how->residual_low;
        e.high = how->residual_high;
        e.stages = ADDS | clamps_of(e.low, e.high);
        e.to_residual = (uintptr_t)s->residual - (uintptr_t)s->data;
    }
    if (s->form != PG_F32) {
        e.kind = s->form == PG_I8 ? STORE_BYTES : s->form == PG_I16 ? STORE_SHORTS : STORE_CENTERED;
        e.zero_point = swishes && !how->has_rounding ? how->swish.zero_point : how->zero_point;
        const int narrows = PG_NARROWS && e.kind == STORE_BYTES;
        if (narrows) e.flipped = (int32_t)((uint32_t)s->offset * 0x01010101u);
        else e.zero_point += s->offset;
        if (how->has_rounding) {
            e.stages |= narrows && PG_ROUNDS_ANY && !s->seen ? ROUNDS : ROUNDS | CLAMPS_STEPS;
        } else if (narrows && !swishes && (PG_ROUNDS_ANY || how->steps_fit)) {
            e.low_byte = (int32_t)e.low + e.zero_point;
            e.high_byte = (int32_t)e.high + e.zero_point;
            e.stages = e.low_byte > INT8_MIN || e.high_byte < INT8_MAX ? CLAMPS_BYTES : 0;
        }
    }
    e.stages |= (swishes ? SWISHES : 0) | (looks_up ? LOOKS_UP : 0);
    return e;
}

/* Whether the layer's own results are floats, which the epilogue may yet round. */
PG_INLINE int has_real_results(const pg_epilogue *how) { return how->type == PG_F32 || how->has_rounding; }

PG_INLINE void round_floats_as(const sink *s, const char *sums, int32_t count, char *out, vf low, vf high,
                               const int form, int n) {
    const pg_rounding how = s->how->rounding;
    const vf factor = vf_load(channel_field(s->channels + how.scaling_at, 0, FACTOR));
    const vf offset = vf_load(channel_field(s->channels + how.scaling_at, 0, OFFSET));
    const vi zero_point = vi_set(how.zero_point + s->offset);
    const ptrdiff_t step = s->pitch.step;
    vf seen = vf_set(0);
    for (; count > 0; count--, sums += VECTOR_BYTES, out += step) {
        const vf steps = in_steps(&how, vf_clamp(vf_load(sums), low, high) * factor + offset);
        seen += steps;
        if (form == CENTERED) vf_store(out, vf_round(steps));
        else vi_write(out, (vi)((vu)vi_round(steps) + (vu)zero_point), form, n);
    }
    if (s->seen) vf_store(s->seen, vf_load(s->seen) + seen);
}

static inline void round_floats(const sink *s, const char *sums, int32_t count, char *out, vf low, vf high) {
    const int n = lanes_left(s->columns);
    if (PG_LANES > 1 && s->form == PG_I8 && n == PG_LANES)
        round_floats_as(s, sums, count, out, low, high, PG_I8, PG_LANES);
    else round_floats_as(s, sums, count, out, low, high, s->form, n);
}

/* Float sums. The first pixel goes `at` bytes into the sink, and the others follow at its step. */
PG_SHARED void finish_floats(const sink *s, char *sums, int32_t count, ptrdiff_t at, int32_t pixel) {
    (void)pixel;
    const pg_epilogue *how = s->how;
    const int n = lanes_left(s->columns);
    const ptrdiff_t step = s->pitch.step;
    char *out = s->data + at;
    char *const end = sums + count * VECTOR_BYTES;
    vf low = vf_set(how->low), high = vf_set(how->high);
    if (how->activation.op != PG_IDENTITY) {
        if (how->low > -INFINITY || how->high < INFINITY)
            for (char *p = sums; p != end; p += VECTOR_BYTES) vf_store(p, vf_clamp(vf_load(p), low, high));
        const int is_last = n == PG_LANES && !how->has_rounding && !s->residual;
        activate_vectors(&how->activation, is_last ? out : sums, is_last ? step : VECTOR_BYTES, sums, count);
        if (is_last) return;
        low = vf_set(-INFINITY);
        high = vf_set(INFINITY);
    }
    if (how->has_rounding) {
        round_floats(s, sums, count, out, low, high);
    } else if (s->residual) {
        const vf last_low = vf_set(how->residual_low), last_high = vf_set(how->residual_high);
        for (ptrdiff_t i = 0; i < count; i++) {
            vf x = vf_clamp(vf_load(sums + i * VECTOR_BYTES), low, high) + vf_read(s->residual + at + i * step, n);
            vf_write(out + i * step, vf_clamp(x, last_low, last_high), n);
        }
    } else if (n == PG_LANES) {
        for (ptrdiff_t i = 0; i < count; i++)
            vf_store(out + i * step, vf_clamp(vf_load(sums + i * VECTOR_BYTES), low, high));
    } else {
        for (ptrdiff_t i = 0; i < count; i++)
            vf_store_n(out + i * step, vf_clamp(vf_load(sums + i * VECTOR_BYTES), low, high), n);
    }
}

/* `plain` promises whole vectors, no table and no residual. */
PG_INLINE void requantize_as(const sink *s, const char *sums, int32_t count, ptrdiff_t at, const int integer_sums,
                             const int form, const int plain) {
    const pg_epilogue how = *s->how;
    const int n = plain ? PG_LANES : lanes_left(s->columns);
    const int8_t *const table = plain ? NULL : s->table;
    const char *const residual = plain ? NULL : s->residual;
    const vf scale = vf_load(channel_field(s->channels, 0, SCALE)), low = vf_set(how.low), high = vf_set(how.high);
    const vi zero_point = vi_set(how.zero_point + (plain ? s->offset : 0)), offset = vi_set(plain ? 0 : s->offset);
    const ptrdiff_t step = s->pitch.step;
    char *const out = s->data;
    for (; count > 0; count--, sums += VECTOR_BYTES, at += step) {
        vf sum = integer_sums ? vf_from_int(vi_load(sums)) : vf_load(sums);
        vi q = vi_round(vf_clamp(sum * scale, low, high)) + zero_point;
        if (table) q = vi_lookup_i8(table, q);
        if (residual) q = quantized_sum(&how.sum, q, vi_read(residual + at, form, n));
        if (form == CENTERED) vf_store(out + at, vf_from_int(q + offset));
        else vi_write(out + at, q + offset, form, n);
    }
}

PG_INLINE void requantize(const sink *s, const char *sums, int32_t count, ptrdiff_t at, const int integer_sums) {
    const int plain = PG_LANES > 1 && s->columns >= PG_LANES && !s->table && !s->residual;
    if (s->form == CENTERED) requantize_as(s, sums, count, at, integer_sums, CENTERED, 0);
    else if (s->form == PG_I8 && plain) requantize_as(s, sums, count, at, integer_sums, PG_I8, 1);
    else if (s->form == PG_I8) requantize_as(s, sums, count, at, integer_sums, PG_I8, 0);
    else if (plain) requantize_as(s, sums, count, at, integer_sums, PG_I16, 1);
    else requantize_as(s, sums, count, at, integer_sums, PG_I16, 0);
}

#if PG_NARROWS
/* Whole vectors of integer sums to int8, four pixels at a time. */
PG_INLINE void requantize_fours(const sink *s, const char *sums, int32_t count, ptrdiff_t at) {
    const pg_epilogue how = *s->how;
    const int8_t *const table = s->table;
    const vf scale = vf_load(channel_field(s->channels, 0, SCALE));
    const ptrdiff_t step = s->pitch.step;
    const int adds = s->residual != NULL;
    const char *residual = adds ? s->residual + at : NULL;
    char *out = s->data + at;
    vi others = vi_set(0);
    for (; count > 0; count -= 4) {
        vi a[4], b[4];
        vf steps[4];
        sums = load_vectors(a, sums, 4, 0);
        PG_UNROLL for (int i = 0; i < 4; i++) steps[i] = vf_from_int(a[i]) * scale;
        vi bytes = narrow_steps(steps, how.low, how.high, how.zero_point);
        if (table) vi_lookup_bytes(table, &bytes, 1);
        if (adds) {
            residual = vi_load_words(&others, residual, step);
            vi_widen(a, bytes, 0);
            vi_widen(b, others, 0);
            bytes = narrow_sum(&how.sum, a, b);
        }
        PG_UNROLL for (int i = 0; i < 4; i++) out = vi_store_word_and_step(out, step, bytes, i);
    }
}
#endif

/* Integer sums, to a quantized result. */
PG_SHARED void finish_quantized(const sink *s, char *sums, int32_t count, ptrdiff_t at, int32_t pixel) {
    (void)pixel;
    int32_t done = 0;
#if PG_NARROWS
    if (s->form == PG_I8 && s->columns >= PG_LANES && !s->offset) done = count & -4;
    if (done) requantize_fours(s, sums, done, at);
#endif
    if (done < count) requantize(s, sums + done * VECTOR_BYTES, count - done, at + done * s->pitch.step, 1);
}

/* Integer sums that floats hold exactly, to a quantized result. */
PG_SHARED void finish_exact(const sink *s, char *sums, int32_t count, ptrdiff_t at, int32_t pixel) {
    (void)pixel;
    requantize(s, sums, count, at, 0);
}

/* Integer sums that floats hold exactly, to a float result. */
PG_SHARED void finish_exact_floats(const sink *s, char *sums, int32_t count, ptrdiff_t at, int32_t pixel) {
    const vf scale = vf_load(channel_field(s->channels, 0, SCALE));
    for (char *p = sums; p != sums + count * VECTOR_BYTES; p += VECTOR_BYTES) vf_store(p, vf_load(p) * scale);
    finish_floats(s, sums, count, at, pixel);
}

/* Integer sums, to a float result. */
PG_SHARED void finish_dequantized(const sink *s, char *sums, int32_t count, ptrdiff_t at, int32_t pixel) {
    char *const end = sums + count * VECTOR_BYTES;
    if (s->ranges) {
        const ptrdiff_t stride = s->how->range_for_each_pixel;
        const pg_range *range = s->ranges + pixel * stride;
        for (char *p = sums; p != end; p += VECTOR_BYTES, range += stride)
            vf_store(p, dequantized(vi_load(p), *range, s->channels));
    } else {
        for (char *p = sums; p != end; p += VECTOR_BYTES) vf_store(p, scaled(vi_load(p), s->channels));
    }
    finish_floats(s, sums, count, at, pixel);
}

#endif
