#include "reader/follower.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"

struct follower {
    struct lane *lane;
    struct position given;
};

const struct lane_backend *source_backend(const char *location, struct error *error)
{
    if (text_after(location, "kafka://"))
        return &kafka_lane;
    if (location[0] != '\0' && !strstr(location, "://"))
        return &directory_lane;
    error_set(error, ERROR_INVALID,
              "the source \"%s\" is neither a path nor kafka://host:port/topic; for an object "
              "store, mount it and give the path",
              location);
    return NULL;
}

struct follower *follower_open(const struct source *source, const struct lane_start *start,
                               struct error *error)
{
    const struct lane_backend *backend = source_backend(source->location, error);
    struct lane *lane = backend ? backend->open(source, LANE_WHOLE, start, error) : NULL;
    if (!lane)
        return NULL;
    struct follower *follower = alloc_zeroed(1, sizeof *follower);
    *follower = (struct follower){.lane = lane, .given = start->after};
    return follower;
}

bool follower_next(struct follower *follower, uint64_t patience, uint64_t deadline,
                   struct held_update **held, struct error *error)
{
    struct lane *lane = follower->lane;
    uint64_t began = clock_steady();
    for (;;) {
        uint64_t left = patience - min_u64(patience, clock_steady() - began);
        if (!lane->backend->next(lane, left, deadline, held, error))
            return false;
        if (!*held)
            return true;
        struct manifest *manifest = &(*held)->manifest;
        if (manifest->sequence > 0 && !update_is_empty(&(*held)->update)) {
            manifest->previous = follower->given;
            follower->given = manifest_position(manifest);
            return true;
        }
        (*held)->release(*held);
        *held = NULL;
    }
}

bool follower_source_exists(struct follower *follower, uint64_t deadline, bool *exists,
                            struct error *error)
{
    return follower->lane->backend->exists(follower->lane, deadline, exists, error);
}

void follower_close(struct follower *follower)
{
    if (!follower)
        return;
    follower->lane->backend->close(follower->lane);
    free(follower);
}
