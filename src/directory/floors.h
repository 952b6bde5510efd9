/* For each strand, a step below which a reader has no more use for names. A listing of a large
 * directory drops those before it parses and sorts them. No I/O. */
#pragma once

#include "format/format.h"

struct floor;

/* Starts zeroed. They hold only while `run` is the directory's newest. */
struct floors {
    uint64_t run;
    struct floor *items;
    size_t count;
};

void floors_add(struct floors *floors, const struct frame_name *name);
/* Whether the file is a frame or a flag below its strand's floor. */
bool floors_exclude(const struct floors *floors, const char *file);
void floors_free(struct floors *floors);
