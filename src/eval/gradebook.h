/* A stream's evaluations on disk. One thread at a time may use it, and the calls block.
 *
 * An open evaluation is a file with its sums, and then the reports that came since. A finished one
 * is a file with its results. Memory holds a list of both, and the sums of a few. After any failure
 * of the disk, all is read from it anew. */
#pragma once

#include "eval/lineage.h"

#define GRADEBOOK_FOLDER "eval" /* in the stream's journal */

enum {
    GRADEBOOK_MAX_OPEN = 64,
    GRADEBOOK_MAX_FINISHED = 4096 /* the oldest is forgotten */
};

struct gradebook;

struct gradebook_status {
    bool has_latest;
    struct result latest;
    uint32_t open_count;
    struct {
        struct step_key key;
        uint64_t reports;
    } open[GRADEBOOK_MAX_OPEN];
    uint64_t counted; /* this and the next two count reports since the daemon started */
    uint64_t repeated;
    uint64_t late;
    uint64_t finished;
};

struct gradebook *gradebook_create(const char *stream, const char *directory);
void gradebook_destroy(struct gradebook *book);
/* Reads the directory, unless it has. The calls below do so too. */
bool gradebook_load(struct gradebook *book, struct error *error);
void gradebook_get_status(const struct gradebook *book, struct gradebook_status *status);

/* Each fills all of `answer` but the newest step. */

/* `message` is the body that `report` was decoded from. */
bool gradebook_report(struct gradebook *book, const struct lineage *lineage,
                      const struct report *report, struct scanner message, int memfd,
                      struct answer *answer, struct error *error);
bool gradebook_finish(struct gradebook *book, const struct lineage *lineage,
                      const struct subject *subject, uint32_t expect, struct answer *answer,
                      struct error *error);
/* The run of an offered checkpoint, and the metrics to rank it by. */
bool gradebook_grade(struct gradebook *book, const struct lineage *lineage,
                     const struct offer *offer, struct answer *answer, struct error *error);
