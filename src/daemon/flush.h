/* A trainer's wait for the other ranks' pieces of its steps, and then for the sinks. */
#pragma once

#include "daemon/trainer.h"

bool flush_begin(struct trainer *trainer, struct scanner body, struct error *error);
/* Else `cause` has what it waits for. That text is empty while it waits for the journal. */
bool flush_is_done(struct trainer *trainer, struct error *cause);
