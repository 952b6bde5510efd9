/* Which of a directory's links a reader needs, given where it asked to begin. No I/O. */
#pragma once

#include "directory/catalogue.h"
#include "reader/lane.h"

struct directory_start {
    struct lane_start asked;
    bool knows_run; /* with a step: the run of the reader's checkpoint */
    uint64_t run;
    bool has_begun; /* a frame was given */
};

void directory_start_init(struct directory_start *start, const struct lane_start *asked);
/* After each look. Fills `picked` once the checkpoint's run is known and in the catalogue. */
void directory_start_pick(struct directory_start *start, const struct catalogue *catalogue,
                          struct manifest *picked);

bool directory_start_needs(const struct directory_start *start, const struct link *link);
/* Whether the reader can do without what is missing just before chain.items[index]. */
bool directory_start_forgives(const struct directory_start *start, const struct links *chain,
                              size_t index);
/* The same for that link's gap. */
bool directory_start_forgives_gap(const struct directory_start *start, const struct links *chain,
                                  size_t index);
