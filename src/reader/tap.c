#include "reader/tap.h"

struct tap tap_make(const struct lane_backend *backend, const struct source *source, uint32_t host,
                    struct lane_start start)
{
    return (struct tap){.backend = backend, .source = source, .host = host, .start = start};
}

bool tap_open(struct tap *tap, struct error *error)
{
    if (!tap->lane)
        tap->lane = tap->backend->open(tap->source, tap->host, &tap->start, error);
    return tap->lane != NULL;
}

bool tap_look(struct tap *tap, uint64_t patience, uint64_t deadline, struct error *error)
{
    return tap->ahead || (tap_open(tap, error) &&
                          tap->backend->next(tap->lane, patience, deadline, &tap->ahead, error));
}

struct held_update *tap_take(struct tap *tap)
{
    struct held_update *held = tap->ahead;
    tap->ahead = NULL;
    return held;
}

void tap_drop(struct tap *tap)
{
    struct held_update *held = tap_take(tap);
    if (held)
        held->release(held);
}

void tap_move(struct tap *tap, struct lane_start start)
{
    tap_close(tap);
    tap->start = start;
}

void tap_close(struct tap *tap)
{
    tap_drop(tap);
    if (tap->lane)
        tap->backend->close(tap->lane);
    tap->lane = NULL;
}
