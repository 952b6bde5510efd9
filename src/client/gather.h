/* The one copy of a push: the caller's arrays, however they lie, into a payload. No I/O. */
#pragma once

#include <stddef.h>

#include "update/update.h"

/* Where the arrays of one entry are. NULL strides mean C order. */
struct source {
    const void *keys;
    const ptrdiff_t *key_strides;
    int64_t key_offset;
    const void *values;
    const ptrdiff_t *value_strides;
};

/* Fills update_payload_bytes(update) bytes, from one source for each entry. It fails if a key
 * overflows. */
bool gather_payload(const struct update *update, const struct source *sources, uint8_t *payload,
                    struct error *error);
/* Zeroes the padding after an array of `size` bytes, and returns where the next one starts. */
uint8_t *gather_pad(uint8_t *array, uint64_t size);
