/* Reads one run across hosts, from the lanes of all its hosts, until a later run has ended it.
 *
 * A host begins a run in its lane only after its earlier backlog, so the run ends at the same step
 * for every reader. The exception is a host that a later run does without. Its lane is read to the
 * end once that run has pushed, and is then given up. */
#pragma once

#include "reader/tap.h"
#include "reader/weave.h"

/* How long one lane is waited on before the others are looked at again. */
#define LANE_TURN (100 * MILLISECOND)

struct crew;

/* Where the lanes begin for a reader that had come to `milestone` in that run. */
struct lane_start crew_lane_start(uint64_t run, const struct milestone *milestone);

/* `run` is any of host 0's manifests, and `start` the reader's, which counts as far as it concerns
 * this run: its after_run is resolved. It does no I/O. */
struct crew *crew_open(const struct lane_backend *backend, const struct source *source,
                       const struct manifest *run, const struct lane_start *start,
                       struct error *error);
/* As a lane's `next`. It may be called again after ERROR_RANKS, which can end with the run. */
bool crew_next(struct crew *crew, uint64_t patience, uint64_t deadline, struct held_update **held,
               struct error *error);
bool crew_has_ended(const struct crew *crew);
/* Adds whom it waits for, if anyone is behind the others. */
void crew_explain(const struct crew *crew, struct error *error);
/* Takes NULL too. */
void crew_close(struct crew *crew);
