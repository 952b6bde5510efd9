/* One look at a sink, for the keys above the floor of its past. */
#pragma once

#include "repair/past.h"
#include "repair/stale.h"

/* Who wrote a lane last. Zeros if nobody did. */
struct lane_end {
    uint64_t run;
    uint64_t journal;
};

struct search {
    const struct source *source;
    struct restore restore;
    struct past past;
    struct key_set *keys;
    uint64_t margin;        /* updates of each rank to read below the floor; from 1 */
    struct lane_end whole;  /* a topic's is also that of host 0 */
    struct lane_end *hosts; /* of each lane that some run has */
    uint32_t host_count;
};

/* Each notes what the lane `past.host` holds from before the current run, and adds its stale keys.
 * With `awaited`, it first waits for the current run to be announced there. ERROR_STALE asks for
 * another look. */
bool search_directory(struct search *search, bool awaited, struct lane_end *end,
                      struct error *error);
bool search_topic(struct search *search, bool awaited, struct lane_end *end, struct error *error);

/* For those two. */
uint64_t search_deadline(const struct search *search);
void search_pause(void);
bool search_may_wait_for_host(const struct search *search, uint64_t deadline, struct error *error);
/* `run` is what the lane says of the current run. */
void search_meet_current_run(struct search *search, const struct run *run);
bool search_wants_keys(const struct search *search, const struct seen_run *run, int64_t last_step);
/* After a frame could not be read: false, unless the fault is the frame's own. It then counts only
 * if the frame is needed. */
bool search_note_unreadable(struct search *search, struct seen_run *run, int64_t first_step,
                            int64_t last_step, const struct error *error);
/* False if the gap hides nothing that a replica could hold. */
bool search_describe_gap(const struct gap *gap, struct error *cause);
