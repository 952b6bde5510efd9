#pragma once

#include "format/frame.h"

/* How the header of every frame that this version writes begins. */
#define SAFETENSORS_OPENING "{\"__metadata__\":{\"steprelay\":\"1\""

/* As frame_encode. */
bool safetensors_encode(const struct update *update, const struct manifest *manifest,
                        struct frame *frame, struct error *error);
