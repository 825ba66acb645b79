/* Kernels that only move bytes. */
#ifndef PG_MOVEMENT_H
#define PG_MOVEMENT_H

#include "transpose.h"
#include "walk.h"

/* As `memcpy`, but without a call for the few bytes that a pixel often has. */
PG_INLINE void copy_bytes(char *to, const char *from, ptrdiff_t bytes) {
#define BOTH_ENDS(size) memcpy(to, from, size), memcpy(to + bytes - size, from + bytes - size, size)
    if (bytes > 32) memcpy(to, from, (size_t)bytes);
    else if (bytes >= 16) BOTH_ENDS(16);
    else if (bytes >= 8) BOTH_ENDS(8);
    else if (bytes >= 4) BOTH_ENDS(4);
    else if (bytes >= 2) BOTH_ENDS(2);
    else *to = *from;
#undef BOTH_ENDS
}

PG_INLINE void copy_rows(const pg_copy *p, void *const *operands, int32_t task, const ptrdiff_t size) {
    const ptrdiff_t out_step = LAST_STRIDE(p->walk.out) * size, in_step = LAST_STRIDE(p->walk.a) * size;
    const int transposes = size == 4 && out_step == size && in_step > size && ROW_STRIDE(p->walk.a) == 1;
    EACH_ROW(w, p) {
        char *out = (char *)operands[0] + w.out * size;
        const char *in = (const char *)operands[1] + w.a * size;
        if (transposes && w.count >= 4 && walker_.rows >= 3) {
            transpose_words(out, ROW_STRIDE(p->walk.out) * size, in, in_step, walker_.rows + 1, w.count);
            break; /* That was the whole sheet. */
        } else if (out_step == size && in_step == size) {
            copy_bytes(out, in, w.count * size);
        } else if (out_step == size && in_step == 0) {
            char pattern[16];
            ptrdiff_t at = 0;
            for (int i = 0; i < 16; i += (int)size) memcpy(pattern + i, in, (size_t)size);
            for (; at + 16 <= w.count * size; at += 16) memcpy(out + at, pattern, 16);
            for (; at < w.count * size; at += size) memcpy(out + at, pattern, (size_t)size);
        } else {
            for (ptrdiff_t i = 0; i < w.count; i++) memcpy(out + i * out_step, in + i * in_step, (size_t)size);
        }
    }
}

/* Any strides on both sides: transposes, slices, broadcasts, and the parts of a concatenation or a padding. */
PG_KERNEL(copy) {
    (void)space;
    const pg_copy *p = params;
    const int32_t *sizes = p->walk.sizes, count = sizes[PG_RANK - 1];
    const int one_row = (sizes[0] | sizes[1] | sizes[2] | sizes[3]) == 1 && count <= p->walk.share;
    if (one_row && LAST_STRIDE(p->walk.out) == 1 && LAST_STRIDE(p->walk.a) == 1 && !p->walk.out.start &&
        !p->walk.a.start)
        memcpy(operands[0], operands[1], (size_t)count * (size_t)p->size);
    else if (p->size == 1) copy_rows(p, operands, task, 1);
    else if (p->size == 2) copy_rows(p, operands, task, 2);
    else if (p->size == 4) copy_rows(p, operands, task, 4);
    else copy_rows(p, operands, task, 8);
    return PG_OK;
}

/* Runs of a fixed length over three planes, which compilers turn into shuffles. */
#define DEFINE_INTERLEAVE(T)                                                                                           \
    static void interleave_##T(T *restrict out, const T *restrict in, ptrdiff_t plane, int32_t planes,                 \
                               ptrdiff_t count) {                                                                      \
        ptrdiff_t done = 0;                                                                                            \
        for (; planes == 3 && done + 64 <= count; done += 64) {                                                        \
            T *restrict to = out + 3 * done;                                                                           \
            const T *a = in + done, *b = a + plane, *c = b + plane;                                                    \
            for (int i = 0; i < 64; i++) to[3 * i] = a[i], to[3 * i + 1] = b[i], to[3 * i + 2] = c[i];                 \
        }                                                                                                              \
        for (; done < count; done += 16) {                                                                             \
            const ptrdiff_t end = (ptrdiff_t)pg_min(count, done + 16);                                                 \
            for (ptrdiff_t k = 0; k < planes; k++)                                                                     \
                for (ptrdiff_t i = done; i < end; i++) out[i * planes + k] = in[k * plane + i];                        \
        }                                                                                                              \
    }
DEFINE_INTERLEAVE(uint8_t)
DEFINE_INTERLEAVE(uint32_t)

/* A plain transpose of bytes or words, such as that from channels first to channels last. */
PG_KERNEL(interleave) {
    (void)space;
    const pg_interleave *p = params;
    const pg_share share = pg_share_of(&(pg_split){p->images, p->share, 1}, p->pixels, task);
    const ptrdiff_t image = (ptrdiff_t)share.image * p->planes * p->pixels;
    const ptrdiff_t out = image + (ptrdiff_t)share.first * p->planes, in = image + share.first;
    if (p->size == 1)
        interleave_uint8_t((uint8_t *)operands[0] + out, (uint8_t *)operands[1] + in, p->pixels, p->planes,
                           share.count);
    else if (p->planes >= 4 && share.count >= 4)
        transpose_words((char *)operands[0] + 4 * out, 4 * (ptrdiff_t)p->planes, (const char *)operands[1] + 4 * in,
                        4 * (ptrdiff_t)p->pixels, share.count, p->planes);
    else
        interleave_uint32_t((uint32_t *)operands[0] + out, (uint32_t *)operands[1] + in, p->pixels, p->planes,
                            share.count);
    return PG_OK;
}

PG_INLINE int64_t index_at(const void *indices, int type, ptrdiff_t i) {
    return type == PG_I32 ? ((const int32_t *)indices)[i] : ((const int64_t *)indices)[i];
}

/* A negative index counts from the end. */
PG_KERNEL(gather) {
    (void)space;
    const pg_gather p = *(const pg_gather *)params;
    ptrdiff_t outer = (ptrdiff_t)task * p.share / p.count, row = (ptrdiff_t)task * p.share % p.count;
    EACH_SHARED(i, (int64_t)p.outer * p.count, p.share) {
        ptrdiff_t at = outer;
        for (int axis = 0; axis < p.depth; axis++) {
            const int64_t index = index_at(operands[2], p.index_type, row * p.depth + axis), size = p.sizes[axis];
            if (index < -size || index >= size) return PG_BAD_INDEX;
            at = (ptrdiff_t)(at * size + (index < 0 ? index + size : index));
        }
        copy_bytes((char *)operands[0] + i * p.bytes, (const char *)operands[1] + at * p.bytes, p.bytes);
        if (++row == p.count) row = 0, outer++;
    }
    return PG_OK;
}

/* The window is moved as little as is needed to lie inside. */
PG_KERNEL(copy_window) {
    (void)space, (void)task;
    const pg_copy_window *p = params;
    pg_walk walk = {.share = 1};
    pg_view *whole = p->into ? &walk.out : &walk.a, *window = p->into ? &walk.a : &walk.out;
    for (int32_t axis = PG_RANK - 1, stride = 1; axis >= 0; axis--) {
        const int32_t given = axis - (PG_RANK - p->rank), size = given < 0 ? 1 : p->window[given];
        walk.sizes[axis] = size, whole->strides[axis] = stride, window->strides[axis] = walk.share, walk.share *= size;
        if (given < 0) continue;
        whole->start +=
            stride * (int32_t)pg_clamp(index_at(operands[2], p->index_type, given), 0, p->whole[given] - size);
        stride *= p->whole[given];
    }
    return copy(&(pg_copy){.walk = walk, .size = p->size}, operands, NULL, 0);
}

#endif
