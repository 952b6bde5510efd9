/* Judges a partition's records in turn: which are new, which a checkpoint makes needless, and
 * whether one is missing. No I/O. */
#pragma once

#include "reader/lane.h"

struct kafka_chain {
    struct lane_start start;
    bool is_first_lane;     /* a stream's first update, if it is on one host, is in this one */
    struct position last;   /* the newest that was given or is not needed; zeros if none */
    bool has_given;         /* by this lane */
    bool is_anchored;       /* the records up to `last` are, or were, in the topic as it is now */
    bool beginning_expired; /* the partition's oldest offset is above 0 */

    /* With after_step: */
    bool knows_run;
    uint64_t run;
    struct manifest picked;
    int64_t foreign_steps[KIND_COUNT]; /* the last given of EasyRec's own records */
};

void kafka_chain_init(struct kafka_chain *chain, const struct lane_start *start, uint32_t host);
/* For a record that is not needed and lies just before those that will be judged. */
void kafka_chain_anchor(struct kafka_chain *chain, const struct manifest *manifest);
/* For the first record that is seen of an update. ERROR_GAP if something before it is missing. */
bool kafka_chain_judge(struct kafka_chain *chain, const struct manifest *manifest, bool *is_needed,
                       struct error *error);
void kafka_chain_give(struct kafka_chain *chain, const struct manifest *manifest);

/* Adds what a reader can do about a gap. Always false. */
bool kafka_chain_add_remedy(struct error *error);
