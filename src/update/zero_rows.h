/* Deletes as rows of zeros, for a format that has none. No I/O, any thread. */
#pragma once

#include "update/update.h"

/* `to` has no deletes. Each entry's deleted keys become an entry of float32 zeros, which take no
 * memory. These come before all others, so a key that also has a row ends with that row.
 *
 * `to` borrows the arrays and names of `from`, and on success is the caller's to update_free. */
bool zero_rows_convert(const struct update *from, struct update *to, struct error *error);
