/* Names the hosts and ranks that a run across hosts is waiting for. */
#pragma once

#include "reader/tracks.h"

/* Adds nothing to the error if all are equally far. */
void absent_explain(const struct tracks *tracks, uint64_t run, struct error *error);
