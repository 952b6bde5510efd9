/* Puts what the hosts of one run wrote into one order. No I/O.
 *
 * Sparse steps come in order, each once all its pieces are there. Between two of them come the
 * dense and state updates that were pushed there: each rank's in its own order, and those of
 * different ranks by step and then by the time of the push. */
#pragma once

#include "reader/joined.h"
#include "reader/tracks.h"

struct weave_start {
    /* The lanes begin at their first update above this step. NO_STEP: where the run does. */
    int64_t floor;
    bool from_oldest;     /* or rather, each wherever its history does */
    int64_t omit_through; /* updates up to this step are not given, or NO_STEP */
    bool has_milestone;   /* nor are those up to `milestone` */
    struct milestone milestone;
};

/* The last dense or state update. */
struct last_whole {
    int64_t step;
    uint32_t rank;
    uint64_t digest;
};

struct weave {
    struct manifest run; /* any of host 0's */
    struct weave_start start;
    struct tracks tracks;
    /* Lanes that begin within the run do not show where it stands, until a sparse step does. */
    bool is_placed;
    struct milestone at;
    uint32_t to_skip[KIND_COUNT];
    struct last_whole last[KIND_COUNT];
    int64_t broken_step; /* after ERROR_RANKS: the first step that readers lose */
};

enum weave_result {
    WEAVE_GAVE,
    WEAVE_PASSED, /* over something that is not to be given */
    WEAVE_WAITS,
    WEAVE_ENDED,      /* what it waits for will never come */
    WEAVE_BEGAN_LATE, /* an update has no position, unless the lanes begin at a lower floor */
    WEAVE_FAILED
};

/* ERROR_DAMAGED for a placement that no relay would take. */
bool weave_check_placement(const struct manifest *run, struct error *error);
void weave_init(struct weave *weave, const struct manifest *run, const struct weave_start *start);
void weave_free(struct weave *weave);

/* Takes over what the host's lane gave next, which is of this run. */
bool weave_add(struct weave *weave, uint32_t host, struct held_update *held, struct error *error);
/* Whether more of that lane could decide what comes next. */
bool weave_wants(const struct weave *weave, uint32_t host);
/* Each lane that it wants is closed, or has nothing more for now. */
enum weave_result weave_next(struct weave *weave, struct held_update **held, struct error *error);
