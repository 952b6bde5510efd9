/* One client's socket: bytes and descriptors in, replies out, and the order in which it ends. Its
 * first message gives it a role, which then takes all input.
 *
 * A connection ends in three stages. It stops taking input, at once or after what was already
 * sent. Its role sees through what it has taken. Then the last replies go out and it closes. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/peer.h"
#include "protocol/protocol.h"

struct connection;
struct stream;

struct role {
    /* Takes what it can of the input. Returns whether it wants more bytes now. */
    bool (*take_input)(struct connection *connection);
    /* May queue replies. Called when all earlier ones are out, so that they cannot pile up. */
    void (*speak)(struct connection *connection);
    /* Called once the input has ended, until it returns true and has freed its state. */
    bool (*finish)(struct connection *connection);
};

enum connection_stage {
    STAGE_OPEN,
    STAGE_DRAINING, /* no more can be sent, and what was sent is still taken */
    STAGE_FINISHING,
    STAGE_PARTING,
    STAGE_CLOSED
};

struct connection {
    TAILQ_ENTRY(connection) link;
    struct daemon *daemon;
    uv_poll_t poll;
    int fd;
    int polled_events;
    struct peer peer;
    enum connection_stage stage;
    bool advancing;
    struct bytes in;
    size_t in_taken;
    struct bytes out;
    int passed_fd;        /* the last that came with the input, until the role takes it */
    bool owes_bytes;      /* set by the role: the client is in the middle of a payload */
    uint64_t owing_since; /* steady clock; 0 while the client owes nothing */
    struct refusal refusal;
    uint64_t *refusal_counts; /* the daemon's, or its stream's */
    const char *stream_name;  /* for the log; may be NULL */
    const struct role *role;
    void *state; /* the role's */
};

/* Takes over `fd`. */
void connection_accept(struct daemon *daemon, int fd);
/* Does all that can be done now. The struct stays valid until the loop's next turn. */
void connection_advance(struct connection *connection);
void connection_check_stall(struct connection *connection);
/* Whether the client will send no more, and whether it has closed its end altogether. */
bool connection_peer_has_left(const struct connection *connection);
bool connection_peer_has_closed(const struct connection *connection);

/* Opens the stream of that name, if the peer may write it. Refusals count for it from here on. */
struct stream *connection_enter_stream(struct connection *connection, const char *name,
                                       struct error *error);

/* For roles. What the first two give is valid until take_input returns. */
bool connection_next_message(struct connection *connection, struct message_header *header,
                             struct scanner *body);
struct scanner connection_input(const struct connection *connection);
void connection_consume(struct connection *connection, size_t size);

/* Each only sets the stage: advance the connection afterwards, unless within a role's call. */
/* Takes nothing more. `number` is the push at fault, or 0. */
void connection_refuse(struct connection *connection, uint64_t number, const struct error *reason);
/* Takes what the client has already sent, then refuses. */
void connection_dismiss(struct connection *connection, const struct error *reason);
/* Takes nothing more, and closes once the replies are out. */
void connection_end(struct connection *connection);
