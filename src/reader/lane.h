/* One ordered sequence of updates that a sink wrote: a directory, or a Kafka partition. A run on
 * one host has one lane. A run across hosts has one for each host, which holds its ranks' pieces.
 *
 * A lane gives each update whole, checked and once, with rising positions. It never passes over one
 * that a replica needs: it waits, or fails with ERROR_GAP. One thread at a time uses a lane. */
#pragma once

#include "format/frame.h"

/* An update that owns its memory, so it outlives its lane. Any thread may release it. */
struct held_update {
    /* With sequence 0 it announces a run, and `update` is zeros. What no relay wrote has run 0, and
     * a sequence that its lane makes up. */
    struct manifest manifest;
    struct update update; /* its arrays are in private, writable memory: none has a `source` */
    void (*release)(struct held_update *held);
};

struct source_property {
    const char *key;
    const char *value;
};

/* A sink, as its readers name it. What it points to outlives every lane. */
struct source {
    const char *location;                     /* a path, or kafka://brokers/topic[?partition=N] */
    const struct source_property *properties; /* librdkafka's */
    size_t property_count;
    struct frame_layout layout; /* for easyrec frames without a manifest */
    /* May be NULL. Asked at least every 100 ms of a wait, which then fails with ERROR_INTERRUPTED.
     */
    bool (*interrupted)(void *context);
    void *interrupt_context;
};

/* Where a lane begins. With neither a position nor a step, at the first update that was ever
 * written: ERROR_GAP if that is gone. */
struct lane_start {
    /* Zeros if there is none. The lane need never have held it: all that lies after it is given,
     * announcements too, and only something missing after it is a gap. */
    struct position after;
    /* The reader has the checkpoint of this step, or NO_STEP. That run's updates up to the step are
     * left out, as are earlier runs', and all that later runs wrote is given. */
    int64_t after_step;
    uint64_t after_run; /* 0: the earliest run that reached the step */
    bool from_oldest;   /* with neither: at the oldest update that is still there */
    /* With after_step: begin at that run's first update above the step, and leave out nothing from
     * there on. */
    bool unfiltered;
};

/* As a host: the lane of runs on one host. */
#define LANE_WHOLE UINT32_MAX

struct lane {
    const struct lane_backend *backend;
    /* Set by `next` as soon as it knows which run after_step names, even if it has nothing to give:
     * any manifest of that run, for its number and placement. Zeros until then. */
    struct manifest picked;
};

struct lane_backend {
    /* NULL on failure. It does no I/O that could wait, and a lane that does not exist yet is empty.
     * A Kafka topic's partition 0 is both LANE_WHOLE and host 0, and gives what either wrote. */
    struct lane *(*open)(const struct source *source, uint32_t host, const struct lane_start *start,
                         struct error *error);
    /* `*held` is NULL if the lane has nothing more: it has then seen its real end, as of this call
     * or later, and has waited up to `patience` microseconds beyond that. ERROR_TIMEOUT if it can
     * tell neither by `deadline` (steady clock), as when the brokers are down. After ERROR_TIMEOUT,
     * ERROR_INTERRUPTED or ERROR_SYSTEM it may be called again; other failures repeat. */
    bool (*next)(struct lane *lane, uint64_t patience, uint64_t deadline, struct held_update **held,
                 struct error *error);
    /* Whether anything was ever made at the source, for a clear error about a wrong name. */
    bool (*exists)(struct lane *lane, uint64_t deadline, bool *exists, struct error *error);
    void (*close)(struct lane *lane);
};

extern const struct lane_backend directory_lane;
extern const struct lane_backend kafka_lane;
