/* Keeps `push` from feeding a stream with the files of that stream's own sink, which would rewrite
 * them, and at a new run set them aside. */
#pragma once

#include <steprelay/steprelay.h>

#include "cli/push_plan.h"

bool push_guard_check(const struct push_plan *plan, const char *stream,
                      const struct steprelay_options *options, struct error *error);
