/* Every load reads every byte, so this uses the processor's own instructions where it has them.
 * Polynomials are reflected: the lowest bit of a number is the highest power. */
#include "checksum.h"

#include "../sets.h"

#define POLYNOMIAL 0xedb88320u

static uint32_t times_x(uint32_t remainder) { return remainder >> 1 ^ (remainder & 1 ? POLYNOMIAL : 0); }

static uint32_t by_bits(uint32_t remainder, const uint8_t *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        remainder ^= data[i];
        for (int bit = 0; bit < 8; bit++) remainder = times_x(remainder);
    }
    return remainder;
}

/* Table `k` has the remainder of each byte with `k` zero bytes after it. */
static uint32_t by_tables(uint32_t remainder, const uint8_t *data, size_t bytes) {
    uint32_t tables[8][256];
    for (int byte = 0; byte < 256; byte++) tables[0][byte] = by_bits(0, &(uint8_t){(uint8_t)byte}, 1);
    for (int k = 1; k < 8; k++)
        for (int byte = 0; byte < 256; byte++)
            tables[k][byte] = tables[k - 1][byte] >> 8 ^ tables[0][tables[k - 1][byte] & 255];
    for (; bytes >= 8; bytes -= 8, data += 8) {
        uint64_t word;
        memcpy(&word, data, 8);
        word ^= remainder;
        remainder = 0;
        PG_UNROLL for (int k = 0; k < 8; k++) remainder ^= tables[7 - k][word >> 8 * k & 255];
    }
    return by_bits(remainder, data, bytes);
}

#if defined(PG_X86)
#include <cpuid.h>
#include <immintrin.h>

#define STREAMS 4

/* x^power modulo the polynomial, placed so that a carry-less product with 64 bits of data lines up with later data. */
static long long power_of_x(int power) {
    uint32_t remainder = 1u << 31;
    while (power--) remainder = times_x(remainder);
    return (long long)remainder << 1;
}

/* Each stream holds 16 bytes that leave the same remainder as all that it has read. Multiplying moves them on. */
PG_BEGIN_TARGET("pclmul")
static uint32_t by_instructions(uint32_t remainder, const uint8_t *data, size_t bytes) {
    __m128i streams[STREAMS];
    const __m128i distance = _mm_set_epi64x(power_of_x(128 * STREAMS - 32), power_of_x(128 * STREAMS + 32));
    memcpy(streams, data, sizeof streams);
    streams[0] ^= _mm_cvtsi32_si128((int)remainder);
    size_t done = sizeof streams;
    for (; done + sizeof streams <= bytes; done += sizeof streams) {
        PG_UNROLL for (int i = 0; i < STREAMS; i++) {
            const __m128i early = _mm_clmulepi64_si128(streams[i], distance, 0x00);
            const __m128i late = _mm_clmulepi64_si128(streams[i], distance, 0x11);
            streams[i] = early ^ late ^ _mm_loadu_si128((const void *)(data + done + 16 * i));
        }
    }
    return by_bits(by_bits(0, (const uint8_t *)streams, sizeof streams), data + done, bytes - done);
}
PG_END_TARGET

static int has_instructions(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c & bit_PCLMUL;
}
#elif defined(PG_ARM64) && (defined(__linux__) || defined(__APPLE__))
static uint32_t by_instructions(uint32_t remainder, const uint8_t *data, size_t bytes) {
    for (; bytes >= 8; bytes -= 8, data += 8) {
        uint64_t word;
        memcpy(&word, data, 8);
        __asm__(".arch_extension crc\ncrc32x %w0, %w0, %x1" : "+r"(remainder) : "r"(word));
    }
    return by_bits(remainder, data, bytes);
}

#ifdef __linux__
#include <sys/auxv.h>
static int has_instructions(void) { return getauxval(AT_HWCAP) >> 7 & 1; }
#else
static int has_instructions(void) { return 1; }
#endif
#else
#define by_instructions by_tables
static int has_instructions(void) { return 0; }
#endif

/* A short file is read sooner than a virtual machine says what its processor has. */
#define FEWEST_BYTES_FOR_INSTRUCTIONS (16 << 10)

uint32_t pg_checksum(const uint8_t *data, size_t bytes) {
    if (bytes >= FEWEST_BYTES_FOR_INSTRUCTIONS && has_instructions()) return ~by_instructions(~0u, data, bytes);
    return ~by_tables(~0u, data, bytes);
}
