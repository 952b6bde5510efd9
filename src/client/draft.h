/* An update on its way into the queue. */
#pragma once

#include "client/gather.h"
#include "client/queue.h"

struct draft {
    struct update update;
    struct source *sources;
    struct queued queued;
    uint64_t checked_at; /* the session's welcome_count when the rules last passed it */
};

/* Leaves it zeroed. */
void draft_free(struct draft *draft);
