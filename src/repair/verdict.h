/* Whether a look at a sink has found every stale key. No I/O. */
#pragma once

#include "repair/search.h"

enum verdict {
    VERDICT_COMPLETE,
    VERDICT_LOWER_FLOOR, /* look again from `*floor` */
    VERDICT_WIDER_MARGIN,
    VERDICT_NO_ANSWER /* the error says why */
};

/* `*predates_sink` is as in struct stale_keys. */
enum verdict verdict_of(const struct search *search, int64_t *floor, bool *predates_sink,
                        struct error *error);
