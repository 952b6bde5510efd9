/* The one copy of a push: the caller's arrays, however they lie, into a payload. No I/O. */
#pragma once

#include <stddef.h>

#include "update/update.h"

/* A caller's keys, which are converted if their type is not the entry's. */
struct key_array {
    const void *data;
    const ptrdiff_t *strides;
    enum element_type type;
};

/* Where the arrays of one entry are. NULL strides mean C order. */
struct arrays {
    struct key_array keys;
    struct key_array deleted;
    int64_t key_offset;
    const void *values;
    const ptrdiff_t *value_strides;
};

/* Fills update_payload_bytes(update) bytes, from one `arrays` for each entry. It fails if a key
 * overflows. */
bool gather_payload(const struct update *update, const struct arrays *sources, uint8_t *payload,
                    struct error *error);
/* Zeroes the padding after an array of `size` bytes, and returns where the next one starts. */
uint8_t *gather_pad(uint8_t *array, uint64_t size);
