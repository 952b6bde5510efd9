/* What operators see of a run's ranks: who is there, which step waits, and for whom. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "daemon/outage.h"

struct stream;

struct rank_watch {
    uint64_t run;
    int64_t step;   /* the oldest incomplete one */
    uint64_t since; /* steady clock; 0 while no step waits */
    struct outage trouble;
};

struct rank_counts {
    uint32_t world_size;
    uint32_t connected;
    uint32_t waiting_updates;
    uint64_t waiting_bytes;
    uint64_t wait;    /* for which the oldest incomplete step has been that */
    uint32_t missing; /* 0 until that is above limits.rank_timeout */
    bool has_ended;
};

/* Logs what is news. */
void ranks_refresh(struct stream *stream);
struct rank_counts ranks_count(const struct stream *stream);
/* False until the step that waits for it has done so for limits.rank_timeout. */
bool ranks_is_missing(const struct stream *stream, uint32_t rank);
/* These two need a step that waits. A rank is absent if that step lacks it and it is gone, with
 * nothing of it left to read. */
bool ranks_find_absent(const struct stream *stream, uint32_t *rank);
void ranks_describe_wait(const struct stream *stream, struct error *cause);
/* Adds its members to the stream's object in a status. */
void ranks_add_status(json_object *object, const struct stream *stream);
