#pragma once

#include "update/update.h"

/* Copies the entries, their names and the config, but not the arrays. `to` is the caller's to
 * update_free. */
void update_copy(struct update *to, const struct update *from);
