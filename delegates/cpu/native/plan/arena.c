/* Gives the arena's buffers their positions, so that two that are alive together never overlap.
 *
 * It must be quick, as it runs for each new size: buffers go into the lowest gap that holds them, once largest first
 * and once in order of birth, and the smaller arena wins. The C export has time for runtime/planner.py's search
 * instead. */
#include <stdlib.h>

#include "planner.h"

/* Largest first looks at every pair, so it is left out for more buffers than this. */
#define MOST_BUFFERS_BY_SIZE 4096

typedef struct {
    pg_buffer *buffer;
    int32_t first, last;
    int64_t bytes, position;
} block;

static pg_buffer *arena_buffer(const pg_step *step, int operand) {
    pg_buffer *buffer = operand < step->operand_count ? step->operands[operand].buffer : step->space.buffer;
    return buffer && buffer->home == PG_ARENA ? buffer : NULL;
}

/* Gives how many buffers there are, and lists them in order of birth. */
static int32_t find_lifetimes(const pg_plan *plan, pg_buffer **buffers) {
    int32_t count = 0;
    for (const pg_step *step = plan->steps; step; step = step->next) {
        for (int i = 0; i <= step->operand_count; i++) {
            pg_buffer *buffer = arena_buffer(step, i);
            if (!buffer) continue;
            if (!buffer->first) {
                buffer->first = step->number;
                buffers[count++] = buffer;
            }
            buffer->last = step->number;
        }
        /* What was there before a loop and is used in it must last for every trip. */
        if (!step->target || step->target->number > step->number) continue;
        for (const pg_step *inside = step->target; inside != step; inside = inside->next) {
            for (int i = 0; i < inside->operand_count; i++) {
                pg_buffer *buffer = arena_buffer(inside, i);
                if (buffer && buffer->first < step->target->number) buffer->last = step->number;
            }
        }
    }
    return count;
}

/* An output takes the place of an input that dies where it is born. The owner's life then covers both. */
static void share_places(const pg_plan *plan) {
    for (const pg_step *step = plan->steps; step; step = step->next) {
        pg_buffer *result = step->kind == PG_CALL ? arena_buffer(step, 0) : NULL;
        for (int i = 0; result && result->first == step->number && !result->owner && i < PG_MOST_REUSABLE; i++) {
            pg_buffer *input = step->reusable[i];
            if (!input || input->home != PG_ARENA || input->last != step->number) continue;
            result->owner = input->owner ? input->owner : input;
            result->owner->last = result->last;
        }
    }
}

static int larger_first(const void *a, const void *b) {
    const block *x = a, *y = b;
    if (x->bytes != y->bytes) return x->bytes > y->bytes ? -1 : 1;
    return x->first != y->first ? x->first - y->first : x->position < y->position ? -1 : 1;
}

/* `placed` has room for all, and holds those that may still be in the way, by position. Gives the arena's size. */
static int64_t pack(block *blocks, int32_t count, const block **placed, bool is_in_order_of_birth) {
    int64_t height = 0;
    int32_t placed_count = 0;
    for (block *next = blocks; next < blocks + count; next++) {
        if (is_in_order_of_birth) {
            int32_t alive = 0;
            for (int32_t i = 0; i < placed_count; i++)
                if (placed[i]->last >= next->first) placed[alive++] = placed[i];
            placed_count = alive;
        }
        next->position = 0;
        for (int32_t i = 0; i < placed_count && placed[i]->position < next->position + next->bytes; i++)
            if (placed[i]->first <= next->last && next->first <= placed[i]->last)
                next->position = pg_max(next->position, placed[i]->position + placed[i]->bytes);

        int32_t at = placed_count++;
        for (; at > 0 && placed[at - 1]->position > next->position; at--) placed[at] = placed[at - 1];
        placed[at] = next;
        height = pg_max(height, next->position + next->buffer->bytes);
    }
    return height;
}

static void keep_positions(pg_plan *plan, const block *blocks, int32_t count, int64_t height) {
    plan->arena_bytes = height;
    for (int32_t i = 0; i < count; i++) blocks[i].buffer->position = blocks[i].position;
}

void pg_place_buffers(pg_planner *p) {
    pg_plan *plan = p->plan;
    int64_t uses = 0;
    for (const pg_step *step = plan->steps; step; step = step->next) uses += step->operand_count + 1;
    pg_buffer **buffers = PG_TEMPORARY(p, uses, pg_buffer *);
    const int32_t buffer_count = find_lifetimes(plan, buffers);
    share_places(plan);

    block *blocks = PG_TEMPORARY(p, buffer_count, block);
    const block **placed = PG_TEMPORARY(p, buffer_count, const block *);
    int32_t count = 0;
    double total = 0;
    for (int32_t i = 0; i < buffer_count; i++) {
        pg_buffer *buffer = buffers[i];
        if (!buffer->owner)
            blocks[count++] = (block){buffer, buffer->first, buffer->last, pg_aligned(buffer->bytes), 0};
        total += (double)buffer->bytes;
    }
    pg_need(p, total < 0x1p60, "its tensors are too large");

    keep_positions(plan, blocks, count, pack(blocks, count, placed, true));
    if (count <= MOST_BUFFERS_BY_SIZE) {
        qsort(blocks, (size_t)count, sizeof *blocks, larger_first);
        const int64_t height = pack(blocks, count, placed, false);
        if (height < plan->arena_bytes) keep_positions(plan, blocks, count, height);
    }
    for (int32_t i = 0; i < buffer_count; i++)
        if (buffers[i]->owner) buffers[i]->position = buffers[i]->owner->position;
}
