/* The names of a state update's weights, as Horovod makes them. No I/O. */
#pragma once

#include "update/update.h"

/* Gives every entry a name of its own: param_<index> for none, and the first free suffix of _1, _2
 * and so on for one that an earlier entry has. The update has passed update_check. Its names then
 * lie in `*names`, which the caller frees, also after a failure. */
bool state_names_settle(struct update *update, char **names, struct error *error);
