/* Checks a trainer's pushes and hands them to the journal. Nothing in the shared buffer is
 * trusted, or even read here: every length comes from the descriptor. */
#pragma once

#include "daemon/trainer.h"

bool intake_buffer(struct trainer *trainer, struct error *error);
/* Sets `*number` once it is known. An inline push goes on as trainer->upload. */
bool intake_push(struct trainer *trainer, struct scanner body, uint64_t *number,
                 struct error *error);
enum upload_progress intake_inline_payload(struct trainer *trainer);
