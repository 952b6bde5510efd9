/* One connection to the daemon's socket. Only link_wait ever waits. */
#pragma once

#include <sys/uio.h>

#include "protocol/protocol.h"

struct link {
    int fd;     /* -1 while it is closed */
    bool deaf;  /* the daemon has stopped reading, but may still say why */
    bool stuck; /* the last send found the socket full */
    struct bytes received;
    size_t consumed; /* of `received` */
};

#define CLOSED_LINK ((struct link){.fd = -1})

/* The socket that a caller means by `path`, which may be NULL. */
bool link_choose_path(char out[SOCKET_PATH_MAX_BYTES + 1], const char *path, struct error *error);
/* ERROR_SYSTEM if no daemon is there for now, and another kind if waiting would not help. */
bool link_open(struct link *link, const char *path, struct error *error);
void link_close(struct link *link);

/* Sends what the socket takes, which may be nothing. `attached` is a descriptor that goes with the
 * first byte, or -1. */
bool link_send(struct link *link, struct iovec *spans, size_t count, int attached, size_t *sent,
               struct error *error);
/* Gives the next whole message, or type 0 if none has come. `body` lasts until the next call. */
bool link_receive(struct link *link, uint16_t *type, struct scanner *body, struct error *error);

/* Until there is something to receive, or room to send again. A closed link just sleeps. Returns
 * false if a signal cut it short. */
bool link_wait(const struct link *link, uint64_t duration);
