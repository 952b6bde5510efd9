/* A writer's conversation with the daemon, across any number of connections.
 *
 * session_advance does all that can be done without waiting: it takes in replies, connects, and
 * sends what is due. Replies are read between any two bursts of sending, so neither side can block
 * the other. A lost connection only rewinds `sent`, and the queue goes again after the next
 * WELCOME. A refusal that reconnecting would not cure stops the session until it is reported. */
#pragma once

#include "client/buffer.h"
#include "client/link.h"
#include "client/queue.h"

/* What lasts as long as one connection. */
struct connection {
    struct link link;
    bool welcomed;
    bool buffer_offered;
    uint64_t flush_asked;                /* a token */
    struct bytes control;                /* the unsent rest of a HELLO, BUFFER or FLUSH */
    bool control_attaches;               /* the buffer's descriptor */
    size_t sent;                         /* queued updates, from the oldest */
    uint64_t sent_of_next;               /* bytes */
    char journal_wait[ERROR_TEXT_BYTES]; /* causes, or "" */
    char sinks_wait[ERROR_TEXT_BYTES];
};

struct session {
    char path[SOCKET_PATH_MAX_BYTES + 1];
    struct hello hello;
    struct connection connection;
    struct error outage;  /* why there is no connection */
    struct error refusal; /* ERROR_NONE if there is none to report */

    struct welcome welcome;
    struct sink_list sinks;
    uint64_t welcome_count;
    struct rules rules; /* as they stand after all that was taken */

    struct buffer buffer;
    struct queue queue;
    uint64_t newest_taken; /* a number; one more may be in the queue while its push is under way */
    uint64_t newest_sent;  /* on any connection */
    int64_t durable_steps[KIND_COUNT];
    int64_t newest_durable_step;

    struct flush flush;
    bool flush_open; /* it is asked again on each connection until it is answered */
};

/* `session` is zeroed. */
void session_init(struct session *session);
void session_free(struct session *session);

/* Returns whether it tried to connect, which it does only if `may_connect`. */
bool session_advance(struct session *session, bool may_connect);
bool session_is_down(const struct session *session);
/* What the session is waiting for, in words. */
void session_describe_wait(const struct session *session, char *out, size_t size);

/* Takes over `buffer`. The queue must be empty. */
void session_use_buffer(struct session *session, struct buffer buffer);
/* Takes back the newest queued update, which must never have been sent whole. */
void session_withdraw(struct session *session);
/* Empties the queue, with the buffer that it lay in, and lets the session go on after a refusal. */
void session_drop_queue(struct session *session);
int64_t session_durable_step(struct session *session);
