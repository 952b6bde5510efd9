/* Who gets to write a stream, and in which run. */
#pragma once

#include "daemon/trainer.h"

/* Makes the trainer one of the stream's writers if it is its turn, and submits its run if that is
 * new. It dismisses the writers that the trainer displaces. True also when the trainer must go on
 * waiting. */
bool admission_try(struct trainer *trainer, struct error *error);
/* Whether the stream, as it is configured now, takes this trainer. */
bool admission_check_stream(const struct trainer *trainer, struct error *error);
