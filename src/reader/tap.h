/* A lane that is opened when it is first read, can be moved, and lets its next update be seen. */
#pragma once

#include "reader/lane.h"

struct tap {
    const struct lane_backend *backend;
    const struct source *source;
    uint32_t host;
    struct lane_start start;
    struct lane *lane;
    struct held_update *ahead; /* what the last look found, until it is taken */
};

static inline struct lane_start start_after(struct position position)
{
    return (struct lane_start){.after = position, .after_step = NO_STEP};
}

static inline struct lane_start start_after_run(uint64_t run)
{
    return start_after((struct position){run, INT64_MAX});
}

struct tap tap_make(const struct lane_backend *backend, const struct source *source, uint32_t host,
                    struct lane_start start);
bool tap_open(struct tap *tap, struct error *error);
/* As a lane's `next`, into `ahead`, unless that is set already. */
bool tap_look(struct tap *tap, uint64_t patience, uint64_t deadline, struct error *error);
struct held_update *tap_take(struct tap *tap);
void tap_drop(struct tap *tap);
/* Closes the lane. The next look begins at `start`. */
void tap_move(struct tap *tap, struct lane_start start);
void tap_close(struct tap *tap);
