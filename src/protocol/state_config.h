/* The syntax of a state update's config, which the client and the daemon both check.
 *
 * It is not left to json-c, which the client lacks, and whose strict mode passes {'a': 1.} and
 * other text that a reader's parser then fails on, once the update is in a sink for good. */
#pragma once

#include "update/update.h"

/* That it is a JSON object as RFC 8259 has it. Updates of other kinds pass. */
bool state_config_check(const struct update *update, struct error *error);
