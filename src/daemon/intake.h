/* Checks a trainer's pushes and hands them to the journal. Nothing in the shared buffer is
 * trusted, or even read here: every length comes from the descriptor. */
#pragma once

#include "daemon/trainer.h"

bool intake_buffer(struct trainer *trainer, struct error *error);
/* Sets `*number` once it is known. An inline push goes on as trainer->upload. One that sets
 * trainer->is_held must be given again once intake_is_held says false. */
bool intake_push(struct trainer *trainer, struct scanner body, uint64_t *number,
                 struct error *error);
bool intake_is_held(struct trainer *trainer);
/* False, with the cause, while it is held. */
bool intake_keeps_pace(const struct trainer *trainer, struct error *cause);
enum upload_progress intake_inline_payload(struct trainer *trainer);
