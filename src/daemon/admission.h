/* Who gets to write a stream, and in which run. */
#pragma once

#include "daemon/trainer.h"

/* Makes the trainer the stream's own if it is its turn, and submits its run if that is new. It
 * dismisses a holder that the trainer displaces. True also when the trainer must go on waiting. */
bool admission_try(struct trainer *trainer, struct error *error);
bool admission_check_access(const struct trainer *trainer, struct error *error);
