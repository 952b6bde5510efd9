#pragma once

#include "format/frame.h"

/* As frame_encode. */
bool easyrec_encode(const struct update *update, struct frame *frame, struct error *error);
