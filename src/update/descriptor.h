/* An update without its payload, as the socket and the journal both carry it. docs/protocol.md
 * has the layout. */
#pragma once

#include "base/bytes.h"
#include "update/update.h"

#define DESCRIPTOR_MAX_BYTES (2 * MIB)

void descriptor_encode(const struct update *update, struct bytes *out);
/* Takes all of `size` untrusted bytes. On success `update` has passed update_check, holds copies
 * of the names, and is the caller's to update_free. */
bool descriptor_decode(const uint8_t *data, size_t size, struct update *update,
                       struct error *error);
