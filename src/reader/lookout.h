/* Looks at many taps at once. To learn that a lane has nothing more takes a round trip, and one
 * after the other, those of many hosts would add up to seconds. Its threads end with each call. */
#pragma once

#include <stdatomic.h>

#include "reader/tap.h"

enum {
    LOOKOUT_MAX_TAPS = 64
};

/* It must not be moved. */
struct lookout {
    /* For the taps: the reader's, whose `interrupted` only the reader's own thread ever calls. */
    struct source source;
    const struct source *original;
    atomic_bool is_interrupted;
};

struct sighting {
    struct tap *tap;
    bool ok;
    struct error error;
};

void lookout_init(struct lookout *lookout, const struct source *source);
/* As tap_look on each, with no patience. It fails only with ERROR_INTERRUPTED. */
bool lookout_look(struct lookout *lookout, struct sighting *sightings, size_t count,
                  uint64_t deadline, struct error *error);
