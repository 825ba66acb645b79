#ifndef PG_CHECKSUM_H
#define PG_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* The CRC-32 of zlib and PNG. */
uint32_t pg_checksum(const uint8_t *data, size_t bytes);

#endif
