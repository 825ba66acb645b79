/* Linear layers of int4 or int8 weights by int8 activations, where both have a scale for each block of 32 inputs.
 *
 * layout.h gives the packed weights: unsigned, in panels of columns. A step is one word for each column, and multiplies
 * four activations; a word of int4 holds two steps, in its low and its high nibbles. The zero points come off in float,
 * as their product with the block's sum of activations.
 *
 * One row is bound by memory, and multiplies the packed weights as they come. Several rows share a panel that has been
 * expanded to one byte a weight, in tiles of BLOCK_ROWS rows. */
#ifndef PG_BLOCKS_H
#define PG_BLOCKS_H

#include "functions.h"
#include "walk.h"

#define BLOCK_COLUMNS (PG_LANES * PG_PANEL)
#define BLOCK_STEPS (PG_BLOCK / 4)
#define BLOCK_PREFETCH_BYTES 3072

/* Without a dot-product instruction, sums have 16 bits. An int8 weight then counts as two planes of nibbles. */
#if PG_DOT
typedef vi vs;
PG_INLINE vs vs_zero(void) { return vi_set(0); }
PG_INLINE vi vs_total(vs sum) { return sum; }
#define BYTE_PLANES 1
#define SIGNED_WEIGHTS (!PG_DOT_OFFSET)
#else
#define BYTE_PLANES 2
#define SIGNED_WEIGHTS 0
#endif

/* Such sums take two registers each on Arm. */
#define BLOCK_ROWS (sizeof(vs) > sizeof(vi) ? 2 : 4)

PG_KERNEL(quantize_blocks) {
    (void)space;
    const pg_quantize_blocks *p = params;
    EACH_SHARED(index, p->count, p->share) {
        const float *in = (const float *)operands[1] + index * PG_BLOCK;
        pg_quantized_block *out = (pg_quantized_block *)operands[0] + index;
        vf most = vf_set(0), poison = most, sum = most;
        PG_UNROLL for (int i = 0; i < PG_BLOCK; i += PG_LANES) {
            most = vf_max(vf_abs(vf_load(in + i)), most);
            poison = vf_fma(vf_load(in + i), vf_set(0), poison); /* NaN, unless all are finite. */
        }
        const float largest = vf_largest(most), inverse = largest < PG_LEAST_BLOCK ? 0 : 127 / largest;
        uint64_t eights[PG_BLOCK / 8];
        PG_UNROLL for (int i = 0; i < PG_BLOCK; i += PG_LANES) {
            const vi steps = vi_round(vf_clamp(vf_load(in + i) * inverse, vf_set(-127), vf_set(127)));
            vi_store_i8((char *)eights + i, steps);
            sum += vf_from_int(steps);
        }
        PG_UNROLL for (int i = 0; i < PG_BLOCK / 8; i++) eights[i] = pg_evens_first(eights[i]);
        memcpy(out->steps, eights, PG_BLOCK);
        out->scale = largest / 127 + vf_sum(poison);
        out->sum = vf_sum(sum) * out->scale;
    }
    return PG_OK;
}

/* A block's activations. Arm multiplies by a lane of a register, and clang would load that again for each product. */
#if PG_DOT && defined(PG_BY_LANE)
typedef struct {
    vi halves[2];
} activations;

PG_INLINE activations activations_of(const pg_quantized_block *a) {
    return (activations){{vi_load(a->steps), vi_load(a->steps + 16)}};
}

PG_INLINE vs dot_step(vs sum, vi weights, activations a, const int step) {
    return dot_bytes_lane(sum, a.halves[step / 4], step % 4, weights);
}
#else
typedef const int8_t *activations;
PG_INLINE activations activations_of(const pg_quantized_block *a) { return a->steps; }

PG_INLINE vs dot_step(vs sum, vi weights, activations a, const int step) {
#if PG_DOT
    return vi_dot_bytes(sum, weights, vi_set(load_i32(a + 4 * step)));
#else
    return vs_dot_nibbles(sum, weights, vi_set(load_i32(a + 4 * step)));
#endif
}
#endif

/* Bytes that were offset by 128, as the dot product takes them. */
PG_INLINE vi whole_bytes(vi bytes) { return SIGNED_WEIGHTS ? (vi)((vu)bytes ^ 0x80808080u) : bytes; }

typedef struct {
    const char *headers, *words;
    ptrdiff_t blocks;
} packed_panel;

/* One block of one vector of that. */
typedef struct {
    const char *words;
    vf scale;
    vi zero_point;
} weight_block;

PG_INLINE weight_block block_at(packed_panel panel, ptrdiff_t block, int vector, const int bits) {
    const char *header = panel.headers + block * pg_block_header_bytes(bits, BLOCK_COLUMNS);
    return (weight_block){
        panel.words + block * 4 * bits * BLOCK_COLUMNS + vector * VECTOR_BYTES,
        vf_load_f16(header + 2 * vector * PG_LANES),
        bits == 4 ? vi_load_i8(header + 2 * BLOCK_COLUMNS + vector * PG_LANES) : vi_set(SIGNED_WEIGHTS ? 0 : 128),
    };
}

PG_INLINE vi word_at(const weight_block *b, int index) { return vi_load(b->words + index * 4 * BLOCK_COLUMNS); }

PG_INLINE void store_sums(float *out, const vf *sums, ptrdiff_t columns) {
    PG_UNROLL for (int v = 0; v < PG_PANEL; v++)
        if (v * PG_LANES < columns) vf_write(out + v * PG_LANES, sums[v], lanes_left(columns - v * PG_LANES));
}

/* ---- One row ---- */

PG_INLINE vi dot_packed_block(const weight_block *b, activations a, const int bits) {
    vs low = vs_zero(), high = low;
    PG_UNROLL for (int i = 0; i < bits; i++) {
        const vi word = word_at(b, i);
        if (bits == 4) {
            low = dot_step(low, vi_low_halves(word), a, 2 * i);
            low = dot_step(low, vi_high_halves(word), a, 2 * i + 1);
        } else if (BYTE_PLANES == 2) {
            low = dot_step(low, vi_low_halves(word), a, i);
            high = dot_step(high, vi_high_halves(word), a, i);
        } else {
            low = dot_step(low, whole_bytes(word), a, i);
        }
    }
    return bits == 8 && BYTE_PLANES == 2 ? vs_total(low) + vs_total(high) * 16 : vs_total(low);
}

PG_INLINE void multiply_packed(float *out, ptrdiff_t columns, const pg_quantized_block *a, packed_panel panel,
                               const int bits) {
    const ptrdiff_t block_bytes = pg_block_header_bytes(bits, BLOCK_COLUMNS) + 4 * bits * BLOCK_COLUMNS;
    const uintptr_t ahead = (uintptr_t)panel.words + BLOCK_PREFETCH_BYTES;
    vf sums[PG_PANEL];
    PG_UNROLL for (int v = 0; v < PG_PANEL; v++) sums[v] = vf_set(0);
    for (ptrdiff_t block = 0; block < panel.blocks; block++, a++) {
        const activations steps = activations_of(a);
        const float scale = a->scale, sum = a->sum;
        PG_UNROLL for (int line = 0; line < block_bytes; line += PG_CACHE_LINE)
            PG_PREFETCH(ahead + (uintptr_t)(block * block_bytes + line));
        PG_UNROLL for (int v = 0; v < PG_PANEL; v++) {
            const weight_block b = block_at(panel, block, v, bits);
            const vf product = vf_from_int(dot_packed_block(&b, steps, bits)) * scale;
            sums[v] = vf_fma(vf_fma(vf_from_int(b.zero_point), vf_set(-sum), product), b.scale, sums[v]);
        }
    }
    store_sums(out, sums, columns);
}

PG_SHARED void multiply_row(float *out, ptrdiff_t columns, const pg_quantized_block *a, packed_panel panel, int bits) {
    if (bits == 4) multiply_packed(out, columns, a, panel, 4);
    else multiply_packed(out, columns, a, panel, 8);
}

/* ---- Several rows ---- */

/* Where weights may be signed they are centred, and need no offset. */
typedef struct {
    vf scales[PG_PANEL], offsets[PG_PANEL];
    vi steps[BLOCK_STEPS][PG_PANEL];
} expanded_block;

PG_INLINE vi centred_nibbles(vi nibbles, vi zero_point) {
    return SIGNED_WEIGHTS ? whole_bytes((vi)((vu)nibbles + (vu)(128 - zero_point) * 0x01010101u)) : nibbles;
}

PG_INLINE void expand_block(expanded_block *to, int v, const weight_block *b, const int bits) {
    to->scales[v] = b->scale;
    to->offsets[v] = -b->scale * vf_from_int(b->zero_point);
    if (bits == 8 && BYTE_PLANES == 2) {
        to[1].scales[v] = b->scale * 16.0f;
        to[1].offsets[v] = vf_set(0);
    }
    PG_UNROLL for (int i = 0; i < bits; i++) {
        const vi word = word_at(b, i);
        if (bits == 4) {
            to->steps[2 * i][v] = centred_nibbles(vi_low_halves(word), b->zero_point);
            to->steps[2 * i + 1][v] = centred_nibbles(vi_high_halves(word), b->zero_point);
        } else if (BYTE_PLANES == 2) {
            to[0].steps[i][v] = vi_low_halves(word);
            to[1].steps[i][v] = vi_high_halves(word);
        } else {
            to->steps[i][v] = whole_bytes(word);
        }
    }
#if PG_DOT == 8 && defined(PG_BY_LANE)
    PG_UNROLL for (int step = 0; step < BLOCK_STEPS; step += 2) zip_words(&to->steps[step][v], &to->steps[step + 1][v]);
#endif
}

PG_SHARED void expand_panel(expanded_block *to, packed_panel panel, int bits) {
    for (ptrdiff_t block = 0; block < panel.blocks; block++) {
        for (int v = 0; v < PG_PANEL; v++) {
            const weight_block b = block_at(panel, block, v, bits);
            if (bits == 4) expand_block(to + block, v, &b, 4);
            else expand_block(to + block * BYTE_PLANES, v, &b, 8);
        }
    }
}

/* `smmla` takes two rows by two columns, eight deep. Its sums are put back in rows at the end. */
PG_INLINE void dot_expanded_block(vs sums[][PG_PANEL], const expanded_block *b, const pg_quantized_block *a,
                                  ptrdiff_t row) {
#if PG_DOT == 8 && defined(PG_BY_LANE)
    PG_UNROLL for (int half = 0; half < 2; half++) {
        vi pairs[BLOCK_ROWS];
        PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++) pairs[r] = vi_load(a[r * row].steps + 16 * half);
        PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r += 2) swap_halves(&pairs[r], &pairs[r + 1]);
        PG_UNROLL for (int i = 0; i < 4; i++) {
            vi weights[PG_PANEL];
            PG_UNROLL for (int v = 0; v < PG_PANEL; v++) weights[v] = b->steps[4 * half + i][v];
            PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r += 2)
                PG_UNROLL for (int v = 0; v < PG_PANEL; v++)
                    sums[r + i % 2][v] = multiply_blocks(sums[r + i % 2][v], pairs[r + i / 2], weights[v]);
        }
    }
    PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r += 2)
        PG_UNROLL for (int v = 0; v < PG_PANEL; v++) swap_halves(&sums[r][v], &sums[r + 1][v]);
#else
    activations rows[BLOCK_ROWS];
    PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++) rows[r] = activations_of(a + r * row);
    PG_UNROLL for (int step = 0; step < BLOCK_STEPS; step++) {
        vi weights[PG_PANEL];
        PG_UNROLL for (int v = 0; v < PG_PANEL; v++) weights[v] = b->steps[step][v];
        PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++)
            PG_UNROLL for (int v = 0; v < PG_PANEL; v++) sums[r][v] = dot_step(sums[r][v], weights[v], rows[r], step);
    }
#endif
}

/* `shift` is 1 if each block of activations meets two planes. */
PG_SHARED void multiply_expanded(float *out, ptrdiff_t columns, const pg_quantized_block *rows, const expanded_block *b,
                                 const pg_block_weights *w, int shift) {
    const ptrdiff_t row = w->blocks;
    vf totals[BLOCK_ROWS][PG_PANEL];
    PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++)
        PG_UNROLL for (int v = 0; v < PG_PANEL; v++) totals[r][v] = vf_set(0);
    for (ptrdiff_t index = 0; index < row << shift; index++, b++) {
        const pg_quantized_block *a = rows + (index >> shift);
        vs sums[BLOCK_ROWS][PG_PANEL];
        PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++)
            PG_UNROLL for (int v = 0; v < PG_PANEL; v++) sums[r][v] = vs_zero();
        dot_expanded_block(sums, b, a, row);
        PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++) {
            PG_UNROLL for (int v = 0; v < PG_PANEL; v++) {
                totals[r][v] = vf_fma(vf_from_int(vs_total(sums[r][v])), b->scales[v] * a[r * row].scale, totals[r][v]);
                if (!SIGNED_WEIGHTS) totals[r][v] = vf_fma(b->offsets[v], vf_set(a[r * row].sum), totals[r][v]);
            }
        }
    }
    PG_UNROLL for (int r = 0; r < BLOCK_ROWS; r++) store_sums(out + (ptrdiff_t)r * w->columns, totals[r], columns);
}

/* ---- The layer ---- */

PG_INLINE void apply_row_epilogue(float *out, const float *bias, const float *residual, ptrdiff_t count,
                                  const pg_epilogue *e) {
    if (bias || e->low > -INFINITY || e->high < INFINITY) {
        const vf low = vf_set(e->low), high = vf_set(e->high);
        EACH_VECTOR(count, {
            const vf sum = vf_read(out + i, n) + (bias ? vf_read(bias + i, n) : vf_set(0));
            vf_write(out + i, vf_clamp(sum, low, high), n);
        });
    }
    if (e->activation.op != PG_IDENTITY) apply_activation(&e->activation, (char *)out, (const char *)out, count);
    if (!residual) return;
    const vf low = vf_set(e->residual_low), high = vf_set(e->residual_high);
    EACH_VECTOR(count, vf_write(out + i, vf_clamp(vf_read(out + i, n) + vf_read(residual + i, n), low, high), n));
}

PG_KERNEL(linear_blocks) {
    const pg_linear_blocks *p = params;
    const pg_block_weights *w = &p->weights;
    const pg_share share = pg_share_of(&p->split, p->rows, task);
    const int32_t panels = (int32_t)pg_divide_up(w->columns, BLOCK_COLUMNS);
    const ptrdiff_t first = (ptrdiff_t)pg_part(panels, share.part, p->split.parts) * BLOCK_COLUMNS;
    const int64_t next = pg_part(panels, share.part + 1, p->split.parts);
    const ptrdiff_t end = (ptrdiff_t)pg_min(next * BLOCK_COLUMNS, w->columns);
    const ptrdiff_t panel_bytes = (ptrdiff_t)pg_block_panel_bytes(w, BLOCK_COLUMNS);
    const ptrdiff_t start = (ptrdiff_t)share.first * w->columns, tiled = share.count - share.count % BLOCK_ROWS;
    const pg_quantized_block *in = (const pg_quantized_block *)operands[1] + (ptrdiff_t)share.first * w->blocks;
    float *out = (float *)operands[0] + start;

    for (ptrdiff_t column = first; column < end; column += BLOCK_COLUMNS) {
        const char *headers = (const char *)operands[2] + column / BLOCK_COLUMNS * panel_bytes;
        const packed_panel panel = {headers, headers + pg_block_headers_bytes(w, BLOCK_COLUMNS), w->blocks};
        if (tiled) expand_panel((expanded_block *)space, panel, w->bits);
        for (ptrdiff_t row = 0; row < tiled; row += BLOCK_ROWS)
            multiply_expanded(out + row * w->columns + column, end - column, in + row * w->blocks,
                              (const expanded_block *)space, w, w->bits == 8 && BYTE_PLANES == 2);
        for (ptrdiff_t row = tiled; row < share.count; row++)
            multiply_row(out + row * w->columns + column, end - column, in + row * w->blocks, panel, w->bits);
    }
    const float *bias = p->has_bias ? (const float *)operands[3] + first : NULL;
    for (ptrdiff_t row = 0; row < share.count; row++) {
        const ptrdiff_t at = row * w->columns + first;
        const float *residual = p->epilogue.has_residual ? (const float *)operands[4] + start + at : NULL;
        apply_row_epilogue(out + at, bias, residual, end - first, &p->epilogue);
    }
    return PG_OK;
}

/* An embedding is read from the packed weights, so that one which is also a layer's weight is in memory once. */
PG_KERNEL(gather_blocks) {
    (void)space;
    const pg_gather_blocks *p = params;
    const pg_block_weights *w = &p->weights;
    const ptrdiff_t width = p->panel_columns;
    EACH_SHARED(i, p->count, p->share) {
        int64_t index = p->index_type == PG_I32 ? ((const int32_t *)operands[2])[i] : ((const int64_t *)operands[2])[i];
        if (index < -w->columns || index >= w->columns) return PG_BAD_INDEX;
        if (index < 0) index += w->columns;
        const ptrdiff_t column = (ptrdiff_t)(index % width), step = 4 * width;
        const uint8_t *header = (const uint8_t *)operands[1] + index / width * pg_block_panel_bytes(w, width);
        const uint8_t *words = header + pg_block_headers_bytes(w, width) + 4 * column;
        float *out = (float *)operands[0] + i * w->blocks * PG_BLOCK;
        for (int32_t block = 0; block < w->blocks; block++, header += pg_block_header_bytes(w->bits, width)) {
            const float scale = half_to_float((uint16_t)(header[2 * column] | header[2 * column + 1] << 8));
            const int zero_point = w->bits == 4 ? header[2 * width + column] : 128;
            for (int eight = 0; eight < PG_BLOCK / 8; eight++, words += step * w->bits / 4) {
                for (int pair = 0; pair < 4; pair++) {
                    *out++ = (float)((w->bits == 4 ? words[pair] & 15 : words[pair]) - zero_point) * scale;
                    *out++ = (float)((w->bits == 4 ? words[pair] >> 4 : words[step + pair]) - zero_point) * scale;
                }
            }
        }
    }
    return PG_OK;
}

#endif
