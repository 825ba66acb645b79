/* LSTM and GRU over one sequence, given the product of its inputs and their weights for every time at once. */
#ifndef PG_RECURRENT_H
#define PG_RECURRENT_H

#include "matmul.h"

enum { STATES, PROJECTED, FIRST_HIDDEN, FIRST_CELL, LAST_HIDDEN = PG_EXTRA + 1, LAST_CELL };

/* The recurrent product of `hidden`, as a row in working space. */
PG_SHARED const float *recur(const pg_layer *layer, void *const *operands, char *space, const float *hidden) {
    const engine e = float_engine();
    const int32_t vectors = (int32_t)pg_divide_up(layer->out_channels, PG_LANES);
    const left_matrix left = plain_rows((const char *)hidden, 0, 1, layer->in_channels);
    const right_matrix right = right_matrix_of(layer, operands[PG_WEIGHTS], operands[PG_EXTRA], space);
    sink out = tensor_sink(&layer->epilogue, space + pg_product_space(layer, TILING), 1, vectors * PG_LANES);
    out.channels = operands[PG_CHANNELS];
    const int is_done = multiply_one_row(&e, &left, &right, 0, vectors, &out);
    for (int32_t vector = 0; vector < vectors && !is_done; vector += PG_PANEL) {
        const sink to = sink_from(out, vector);
        multiply_panel(&e, &left, &right, vector, (int)pg_min(PG_PANEL, vectors - vector), &to);
    }
    return (const float *)(void *)out.data;
}

PG_INLINE void run_sequence(const pg_recurrent *p, void *const *operands, char *space, ptrdiff_t sequence,
                            const int gates) {
    const ptrdiff_t size = p->size;
    const float *hidden = (const float *)operands[FIRST_HIDDEN] + sequence * size;
    float *cell = gates == 4 ? (float *)operands[LAST_CELL] + sequence * size : NULL;
    if (gates == 4) memcpy(cell, (const float *)operands[FIRST_CELL] + sequence * size, 4 * (size_t)size);
    for (ptrdiff_t step = 0; step < p->length; step++) {
        const ptrdiff_t time = sequence * p->length + (p->reverse ? p->length - 1 - step : step);
        const float *present = (const float *)operands[PROJECTED] + time * gates * size;
        const float *past = recur(&p->layer, operands, space, hidden);
        float *next = (float *)operands[STATES] + time * size;
#define GATE(k) (vf_read(present + k * size + i, n) + vf_read(past + k * size + i, n))
        for (ptrdiff_t i = 0; i < size; i += PG_LANES) {
            const int n = lanes_left(size - i);
            if (gates == 4) {
                const vf kept = vf_sigmoid(GATE(1)) * vf_read(cell + i, n);
                const vf written = vf_sigmoid(GATE(0)) * vf_tanh(GATE(2));
                const vf now = vf_clamp(kept + written, vf_set(-p->clip), vf_set(p->clip));
                vf_write(cell + i, now, n);
                vf_write(next + i, vf_sigmoid(GATE(3)) * vf_tanh(now), n);
            } else {
                const vf fresh =
                    vf_tanh(vf_read(present + 2 * size + i, n) + vf_sigmoid(GATE(0)) * vf_read(past + 2 * size + i, n));
                vf_write(next + i, fresh + vf_sigmoid(GATE(1)) * (vf_read(hidden + i, n) - fresh), n);
            }
        }
#undef GATE
        hidden = next;
    }
    memcpy((float *)operands[LAST_HIDDEN] + sequence * size, hidden, 4 * (size_t)size);
}

PG_KERNEL(lstm) { return run_sequence(params, operands, space, task, 4), PG_OK; }
PG_KERNEL(gru) { return run_sequence(params, operands, space, task, 3), PG_OK; }

#endif
