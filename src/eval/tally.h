/* The sums over all examples of one output. No I/O.
 *
 * Whether outputs are probabilities or logits shows only once every report is in, so the sums are
 * kept for both readings. `doubts` collects what has ruled a reading out. */
#pragma once

#include "eval/sketch.h"
#include "protocol/evaluation.h"

enum {
    TALLY_MAX_METRICS = 4
};

enum reading_of_outputs {
    AS_PROBABILITIES,
    AS_LOGITS,
    READING_COUNT
};

/* Starts zeroed but for the first two. */
struct tally {
    char name[OUTPUT_NAME_MAX_BYTES + 1];
    uint64_t columns;
    uint64_t examples;
    uint32_t doubts;
    uint64_t equal; /* outputs that equal their labels */
    double squared_error;
    struct {
        uint64_t correct;
        double loss;
        struct sketch by_label[2];
    } as[READING_COUNT];
};

/* One example, whose numbers are finite. `label_count` is 1 or `columns`. A probability is kept at
 * least `epsilon` away from 0 and 1. */
bool tally_add(struct tally *tally, const double *outputs, const double *labels,
               uint64_t label_count, double epsilon, struct error *error);
/* Those that apply, under their full names. Returns how many. */
size_t tally_metrics(struct tally *tally, struct metric out[TALLY_MAX_METRICS]);
void tally_free(struct tally *tally);

void tally_put(struct bytes *out, struct tally *tally);
/* Into a zeroed one. */
void tally_scan(struct scanner *in, struct tally *tally);
