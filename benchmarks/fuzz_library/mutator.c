/* Changes to a .pocket file that mostly keep it decodable, so that the fuzzer's time goes to planning and running.
 *
 * Moving bytes would break every offset of the flatbuffer, so numbers and words are changed in place. They are found by
 * their look, which needs no schema. The footer is then repaired, so a finding is a file that any tool takes. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "calls.h"
#include "file/checksum.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t most);

enum { FOOTER_BYTES = 24, TRIES = 200, LONGEST_WORD = 32 };

/* The flatbuffer, or the segment of constants. */
typedef struct part {
    uint8_t *data;
    size_t bytes;
    uint32_t *random;
} part;

static const int64_t INTEGERS[] = {
    0,  1,   -1,  2,     3,       4,         5,         7,         8,         16,        17,        31,
    32, 63,  64,  127,   -128,    255,       256,       32767,     -32768,    65535,     65536,     1 << 20,
    -2, -31, -64, 46341, 1 << 30, INT32_MAX, INT32_MIN, 1LL << 31, 1LL << 32, 1LL << 62, INT64_MAX, INT64_MIN,
};
static const double FLOATS[] = {0,    -1,  0.5,  1,       256,      1e-45,     1e-38, 1e-20,
                                1e-9, 1e9, 1e20, FLT_MAX, INFINITY, -INFINITY, NAN};

static uint32_t below(part p, size_t limit) { return (uint32_t)(next_random(p.random) % limit); }

static uint8_t *any_place(part p, size_t width) { return p.data + below(p, p.bytes / width) * width; }

static int64_t load(const uint8_t *place, size_t width) {
    int64_t number = place[width - 1] >> 7 ? -1 : 0;
    memcpy(&number, place, width);
    return number;
}

static int64_t other_integer(part p, int64_t old) {
    switch (below(p, 5)) {
    case 0: return (int64_t)((uint64_t)old + below(p, 5) - 2);
    case 1: return (int64_t)((uint64_t)old * (2 + below(p, 3)));
    case 2: return below(p, 40);
    default: return INTEGERS[below(p, COUNT(INTEGERS))];
    }
}

/* A size or an attribute, which is a small number of 64 bits, is changed in one place, in some, or wherever it stands.
 * The last keeps the shapes of a graph in agreement. */
static void change_size(part p) {
    for (int attempt = 0; attempt < TRIES; attempt++) {
        uint8_t *chosen = any_place(p, 8);
        const int64_t old = load(chosen, 8), new = other_integer(p, old);
        if (old < -4096 || old > 65536) continue;
        const uint32_t quarters = old ? (uint32_t[]){0, 0, 1, 2, 4, 4, 4}[below(p, 7)] : 0;
        for (uint8_t *place = p.data; place + 8 <= p.data + p.bytes; place += 8)
            if (place == chosen || (load(place, 8) == old && below(p, 4) < quarters)) memcpy(place, &new, 8);
        return;
    }
}

/* A type, an index, a zero point, a count, an offset, or an element of a constant. */
static void change_integer(part p) {
    const size_t width = (size_t[]){1, 2, 4, 4, 4, 8}[below(p, 6)];
    uint8_t *place = any_place(p, width);
    const int64_t new = other_integer(p, load(place, width));
    memcpy(place, &new, width);
}

/* An element type is a byte by itself at the end of a word. One is changed, or all that are equal. */
static void change_type(part p) {
    for (int attempt = 0; attempt < TRIES; attempt++) {
        uint8_t *chosen = any_place(p, 4);
        const uint8_t old = chosen[3], new = (uint8_t)below(p, 14);
        if (!old || old > 12) continue;
        const bool everywhere = below(p, 2);
        for (uint8_t *place = p.data; place + 4 <= p.data + p.bytes; place += 4)
            if (place == chosen || (everywhere && place[3] == old && !place[2])) place[3] = new;
        return;
    }
}

static void change_float(part p) {
    const double new = FLOATS[below(p, COUNT(FLOATS))];
    for (int attempt = 0; attempt < TRIES; attempt++) {
        uint8_t *place = any_place(p, 4);
        const int exponent = place[3] & 0x7f; /* Of either width, for a number that is not far from 1. */
        if (exponent < 0x34 || exponent > 0x44) continue;
        if ((place - p.data) % 8 && below(p, 2)) memcpy(place - 4, &new, 8);
        else memcpy(place, &(float){(float)new}, 4);
        return;
    }
}

/* A string is its length, its letters and a zero. NULL if none is found. */
static uint8_t *any_word(part p) {
    for (int attempt = 0; attempt < TRIES; attempt++) {
        uint8_t *place = any_place(p, 4);
        const size_t length = (size_t)load(place, 4), room = (size_t)(p.data + p.bytes - place);
        if (length && length <= LONGEST_WORD && length + 5 <= room && place[4] > ' ' && !place[4 + length])
            return place;
    }
    return NULL;
}

/* The name of an op or a member of an enumeration, or a formula, becomes another of the file's or one of libFuzzer's.
 * Its dictionary holds the names of the ops. */
static void change_word(part p) {
    uint8_t *word = any_word(p), *other = any_word(p);
    if (!word) return;
    const size_t room = word[0] | 3u; /* The padding serves too. */
    if (word + 5 + room > p.data + p.bytes) return;
    if (other && other[0] <= room && below(p, 4) == 0) {
        memmove(word, other, 5u + other[0]);
        return;
    }
    word[0] = (uint8_t)LLVMFuzzerMutate(word + 4, below(p, 2) ? word[0] : 0, room);
    word[4 + word[0]] = 0;
}

static void change_bytes(part p) { LLVMFuzzerMutate(p.data, p.bytes, p.bytes); }

static void (*const OF_THE_FLATBUFFER[])(part) = {
    change_size, change_size,  change_size, change_size, change_integer, change_integer,
    change_type, change_float, change_word, change_word, change_bytes,
};
static void (*const OF_THE_SEGMENT[])(part) = {change_integer, change_integer, change_float};

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most, unsigned seed) {
    uint32_t random = seed;
    const size_t end = bytes > FOOTER_BYTES ? bytes - FOOTER_BYTES : 0;
    const size_t start = end ? (size_t)load(data + end, 8) : 0;
    if (start < 8 || start > end || next_random(&random) % 64 == 0) {
        bytes = LLVMFuzzerMutate(data, bytes, most);
    } else {
        const part flatbuffer = {data, start, &random}, segment = {data + start, end - start, &random};
        if (segment.bytes >= 8 && next_random(&random) % 8 == 0)
            OF_THE_SEGMENT[below(segment, COUNT(OF_THE_SEGMENT))](segment);
        else OF_THE_FLATBUFFER[below(flatbuffer, COUNT(OF_THE_FLATBUFFER))](flatbuffer);
    }
    if (bytes < FOOTER_BYTES) return bytes;
    memcpy(data + bytes - 16, &(uint64_t){bytes}, 8);
    memcpy(data + bytes - 4, &(uint32_t){pg_checksum(data, bytes - 4)}, 4);
    return bytes;
}
