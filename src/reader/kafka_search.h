/* Finds where to begin in a partition, by bisection over its records' manifests. */
#pragma once

#include "reader/partition.h"

struct search_result {
    int64_t offset;         /* of the first record that may be needed, or the end */
    struct manifest before; /* the newest of the records just before it; zeros if there is none */
};

/* It remembers what it has read, so one that timed out goes on when it is run again. */
struct kafka_search;

struct kafka_search *kafka_search_create(struct partition *partition,
                                         struct partition_extent extent);
/* Takes NULL too. */
void kafka_search_free(struct kafka_search *search);

/* By `start->after` if that is a position, else by its step. It fails as partition_read does. */
bool kafka_search_run(struct kafka_search *search, const struct lane_start *start,
                      uint64_t deadline, struct search_result *result, struct error *error);
