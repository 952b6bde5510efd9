/* The role of a connection that writes a stream.
 *
 * A stream has one trainer for each rank, and keeps it until all that it pushed is durable, also
 * after its process has died. The next one of that rank waits for that, and a new run waits for all
 * ranks, so a trainer always starts from a journal that is level with what its rank has pushed. */
#pragma once

#include "daemon/connection.h"
#include "daemon/stream.h"
#include "daemon/upload.h"

struct trainer {
    struct connection *connection;
    struct stream *stream;
    struct trainer *next; /* of the stream's writers */
    struct hello hello;
    bool is_writer;  /* its turn has come */
    bool is_evicted; /* a newer run waits for it to go */
    bool welcomed;
    bool uses_reserve;
    int buffer_fd;
    uint64_t buffer_bytes;
    struct upload *upload; /* the inline payload that is coming in */
    bool is_held;          /* its next push stays in the input, since the rank is too far ahead */
    struct arrival held;

    uint32_t queued;
    uint64_t queued_bytes;
    uint64_t accepted_number;
    uint64_t durable_number;
    uint64_t told_number;
    struct welcome told_terms;
    char told_cause[WAIT_SUBJECT_END][ERROR_TEXT_BYTES];

    bool flushing;
    struct flush flush;
    uint64_t flush_number;    /* the last push before it */
    struct steps flush_steps; /* the rank's last before it */
    uint64_t flush_position;  /* 0 until those are whole and durable */
};

/* Gives the connection its role, unless the HELLO is refused. */
bool trainer_greet(struct connection *connection, struct scanner body, struct error *error);
/* Whether the connection is a trainer that waits for its turn. */
bool trainer_is_waiting(const struct connection *connection);

void trainer_advance(struct trainer *trainer);
void trainer_note_durable(struct trainer *trainer, const struct submission *submission);
/* Dismisses it if a reload has taken away its stream or its access. */
void trainer_check_still_welcome(struct trainer *trainer);
void trainer_submit(struct trainer *trainer, struct submission *submission);
