/* Moves updates from a sink's place in the journal to its backend, and decides what a run found
 * at the destination means for them. For the sink's thread alone. */
#pragma once

#include "sink/backend.h"
#include "sink/place.h"

/* An update that the backend has been given. */
struct shipment {
    struct cursor after;
    enum update_kind kind;
    int64_t step;
    uint32_t entries;
    uint64_t rows;
    uint64_t bytes;
    uint64_t pushed_at;
};

struct feed_events {
    void *context;
    /* Whether to stop taking updates from the journal; those under way are seen through. */
    bool (*should_yield)(void *context);
    /* The oldest update not yet confirmed was pushed at this time. */
    void (*awaits)(void *context, uint64_t pushed_at);
    void (*opened)(void *context, const struct sink_tail *tail);
    /* The place's cursor has moved, past these updates if there are any. */
    void (*moved)(void *context, const struct shipment *confirmed, uint32_t count);
};

struct feed {
    struct place *place;
    struct feed_events events;
    const struct sink_backend *backend;
    void *sink;
    struct origin origin;
    bool is_open;
    struct sink_tail tail;
    bool tail_is_fresh;
    bool diverged;       /* the tail has this journal's id, but not its history */
    uint64_t begun_run;  /* since the destination was opened */
    struct cursor ahead; /* as it will be once all that is shipped is confirmed */
    struct shipment shipped[SINK_MAX_UNCONFIRMED];
    uint32_t shipped_count;
};

void feed_init(struct feed *feed, struct place *place, const struct sink_host *host,
               struct feed_events events);
void feed_free(struct feed *feed);

/* Delivers until the journal ends or it is told to yield. A failure leaves the destination closed,
 * and its kind is as in backend.h. */
bool feed_run(struct feed *feed, struct error *error);
void feed_close(struct feed *feed);
