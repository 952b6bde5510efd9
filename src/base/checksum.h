/* XXH3, 64 bits: the checksum of journal records, cursors and frames. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t checksum_of(const void *data, size_t size, uint64_t seed);

/* For bytes that come in pieces. Gives what checksum_of gives with seed 0. */
struct checksum;
struct checksum *checksum_create(void);
void checksum_reset(struct checksum *checksum);
void checksum_add(struct checksum *checksum, const void *data, size_t size);
uint64_t checksum_value(const struct checksum *checksum);
void checksum_destroy(struct checksum *checksum);
