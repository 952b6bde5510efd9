/* Keys and values of any element type, as text. */
#pragma once

#include "update/update.h"

enum {
    VALUE_TEXT_BYTES = 32
};

/* `keys` are the entry's, or its deleted ones. */
int64_t key_at(const struct entry *entry, const uint8_t *keys, uint64_t index);
/* `out` gets the fewest digits that read back as the same value. Returns whether that is a number
 * to JSON too, as nan and inf are not. */
bool value_show(const struct entry *entry, uint64_t index, char out[VALUE_TEXT_BYTES]);
