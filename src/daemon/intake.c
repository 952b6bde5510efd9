#include "daemon/intake.h"

#include <fcntl.h>
#include <inttypes.h>

#include "base/alloc.h"
#include "base/clock.h"

bool intake_buffer(struct trainer *trainer, struct error *error)
{
    struct connection *connection = trainer->connection;
    int fd = connection->passed_fd;
    struct stat status;
    if (fd < 0)
        return failure(error, ERROR_PROTOCOL,
                       "BUFFER came without a descriptor; attach a memfd with SCM_RIGHTS");
    if (trainer->queued > 0)
        return failure(error, ERROR_PROTOCOL,
                       "BUFFER came while pushes were queued; wait for their DURABLE first");
    /* Seals come first: only a file in memory has them, so what follows cannot block. */
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return failure(error, ERROR_PROTOCOL,
                       "the buffer is not a memfd that is sealed against shrinking; create it with "
                       "MFD_ALLOW_SEALING, and add F_SEAL_SHRINK");
    int access = fcntl(fd, F_GETFL) & O_ACCMODE;
    if ((access != O_RDONLY && access != O_RDWR) || fstat(fd, &status) != 0)
        return failure(
            error, ERROR_PROTOCOL,
            "the buffer's descriptor cannot be read; send the one that memfd_create gave");
    worker_close_descriptor(&connection->daemon->closer, trainer->buffer_fd);
    connection->passed_fd = -1;
    trainer->buffer_fd = fd;
    trainer->buffer_bytes = (uint64_t)status.st_size;
    return true;
}

static bool check_push(const struct trainer *trainer, const struct push *push,
                       const struct update *update, struct error *error)
{
    struct stream *stream = trainer->stream;
    struct welcome terms = stream_terms(stream);
    uint64_t size = update_payload_bytes(update);
    if (push->number <= trainer->accepted_number)
        return failure(error, ERROR_PROTOCOL,
                       "push number %" PRIu64 " is not above %" PRIu64 "; count pushes upwards, "
                       "and resend only those after WELCOME's durable",
                       push->number, trainer->accepted_number);
    for (uint32_t i = 0; i < update->entry_count; i++)
        if (update->entries[i].full_width != 0)
            return failure(error, ERROR_INVALID,
                           "table %" PRId64 " is a column-wise shard; push whole rows",
                           update->entries[i].id);
    if (!welcome_admits(&terms, update, error) ||
        !rules_check(&stream->accepted.rules, update, error))
        return false;
    if (push->offset != PAYLOAD_INLINE &&
        (push->offset > trainer->buffer_bytes || size > trainer->buffer_bytes - push->offset))
        return failure(error, ERROR_PROTOCOL,
                       "a payload of %" PRIu64 " bytes at offset %" PRIu64 " is outside the "
                       "buffer's %" PRIu64 " bytes; send a larger BUFFER first",
                       size, push->offset, trainer->buffer_bytes);
    return true;
}

static struct submission *describe(const struct trainer *trainer, const struct push *push,
                                   const struct update *update)
{
    struct submission *submission = alloc_zeroed(1, sizeof *submission);
    /* Sinks tell histories apart by it, so it never falls, also if the clock does. */
    uint64_t pushed_at = max_u64(trainer->stream->accepted.pushed_at, clock_wall());
    *submission = (struct submission){
        .item.type = ITEM_PIECE,
        .item.payload = {NULL, trainer->buffer_fd, push->offset, update_payload_bytes(update)},
        .piece = {trainer->stream->accepted.run, trainer->hello.placement, trainer->hello.client,
                  push->number, pushed_at},
        .kind = update->kind,
        .step = update->step,
        .entries = update->entry_count,
        .rows = update_rows(update),
        .is_empty = update_is_empty(update),
    };
    piece_encode(&submission->piece, &submission->item.body);
    bytes_put(&submission->item.body, push->descriptor, push->descriptor_bytes);
    return submission;
}

/* Only now does the update bind the run, since an inline payload may never have arrived. */
static bool accept_update(struct trainer *trainer, struct submission *submission,
                          const struct update *update, struct error *error)
{
    if (!memory_add_piece(&trainer->stream->accepted, &submission->piece, update, error)) {
        submission_free(trainer->stream, submission);
        return false;
    }
    trainer->accepted_number = submission->piece.number;
    trainer_submit(trainer, submission);
    return true;
}

bool intake_push(struct trainer *trainer, struct scanner body, uint64_t *number,
                 struct error *error)
{
    struct push push;
    struct update update;
    if (!push_decode(body, &push, error))
        return false;
    *number = push.number;
    if (!descriptor_decode(push.descriptor, push.descriptor_bytes, &update, error))
        return false;
    bool taken = check_push(trainer, &push, &update, error);
    if (taken && push.offset == PAYLOAD_INLINE) {
        trainer->upload = upload_begin(trainer->stream, describe(trainer, &push, &update), &update);
        return true;
    }
    taken = taken && accept_update(trainer, describe(trainer, &push, &update), &update, error);
    update_free(&update);
    return taken;
}

enum upload_progress intake_inline_payload(struct trainer *trainer)
{
    struct connection *connection = trainer->connection;
    struct upload *upload = trainer->upload;
    enum upload_progress progress = upload_take(upload, connection);
    connection->owes_bytes = progress != UPLOAD_WHOLE;
    if (progress != UPLOAD_WHOLE)
        return progress;
    struct error error;
    uint64_t number = upload->submission->piece.number;
    if (!accept_update(trainer, upload->submission, &upload->update, &error))
        connection_refuse(connection, number, &error);
    upload->submission = NULL;
    (void)upload_abandon(&trainer->upload);
    return UPLOAD_WHOLE;
}
