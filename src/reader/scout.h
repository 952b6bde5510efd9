/* Finds the runs after a given one, without keeping anything that lies in between. */
#pragma once

#include "reader/tap.h"

struct scout {
    struct tap first_host;
    struct tap whole;
    struct run next_run; /* the earliest that it has found; else its number is 0 */
    /* The lanes from this one on are unused by some later run, which has pushed. */
    uint32_t hosts_kept;
};

/* Whether runs on one host have a lane of their own, beside host 0's. */
static inline bool backend_has_whole_lane(const struct lane_backend *backend)
{
    return backend != &kafka_lane;
}

void scout_init(struct scout *scout, const struct lane_backend *backend,
                const struct source *source, uint64_t run);
/* The caller may know that host 0's lane has no later run, and spare it that one. */
bool scout_look(struct scout *scout, bool at_first_host, uint64_t deadline, struct error *error);
void scout_close(struct scout *scout);
