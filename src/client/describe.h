/* From the public API's entries to a checked update. No I/O. */
#pragma once

#include "client/draft.h"
#include "update/rules.h"

/* Both take `count` structs of `entry_size` bytes, of the sort that the draft's kind calls for. The
 * draft must be freed also after a failure. */
bool describe_push(struct draft *draft, const void *given, size_t count, size_t entry_size,
                   struct error *error);
bool describe_reservation(struct draft *draft, const void *given, size_t count, size_t entry_size,
                          struct error *error);

/* Gives each table that has deletes alone the types, and if it has none the width, that the run or
 * this update's rows have for it. */
bool describe_deletes(struct draft *draft, const struct rules *rules, struct error *error);
