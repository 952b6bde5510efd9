#include "daemon/admission.h"

#include <inttypes.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "daemon/roster.h"

bool admission_check_access(const struct trainer *trainer, struct error *error)
{
    const struct stream *stream = trainer->stream;
    return stream->config
               ? peer_may_write(&trainer->connection->peer, stream->config, stream->name, error)
               : roster_refuse_unknown(stream->daemon, &trainer->connection->peer, stream->name,
                                       error);
}

static bool refuse_older(const struct stream *stream, uint64_t run, struct error *error)
{
    return failure(error, ERROR_SUPERSEDED,
                   "run %" PRIu64 " of stream %s is superseded by run %" PRIu64 "; stop this "
                   "trainer, or restore a checkpoint and connect with start_step",
                   run, stream->name, stream->accepted.run.number);
}

static bool choose_run(const struct trainer *trainer, struct run *run, struct error *error)
{
    const struct stream *stream = trainer->stream;
    const struct run *current = &stream->accepted.run;
    const struct run *asked = &trainer->hello.run;
    bool returning = trainer->hello.role == ROLE_RETURNING_WRITER;
    *run = *asked;
    if (asked->number != 0 && asked->number < current->number)
        return refuse_older(stream, asked->number, error);
    if (returning && (asked->number != current->number || asked->number == 0))
        return failure(error, ERROR_INVALID,
                       "the journal of stream %s has no run %" PRIu64 ", so it was deleted or "
                       "replaced; restore a checkpoint and connect with start_step",
                       stream->name, asked->number);
    if (asked->number == 0 && (asked->start_step != NO_STEP || current->number == 0)) {
        run->number = max_u64(clock_wall() / MILLISECOND, stream_newest_known_run(stream) + 1);
        return run->number < RUN_MAX || failure(error, ERROR_LIMIT,
                                                "stream %s has used up its run numbers; use a new "
                                                "stream and new destinations",
                                                stream->name);
    }
    if (asked->number > current->number)
        return true;
    *run = *current;
    if (returning || asked->start_step == NO_STEP || asked->start_step == current->start_step)
        return true;
    return failure(error, ERROR_INVALID,
                   "start_step is %" PRId64 ", but run %" PRIu64 " began with start_step %" PRId64
                   "; take a new run number for each restore",
                   asked->start_step, current->number, current->start_step);
}

static bool displace(struct trainer *holder, const struct trainer *trainer, const struct run *run,
                     struct error *error)
{
    const struct stream *stream = trainer->stream;
    struct connection *connection = holder->connection;
    struct error reason;
    if (connection->stage != STAGE_OPEN || connection_peer_has_left(connection))
        return true;
    if (run->number > stream->accepted.run.number)
        error_set(&reason, ERROR_SUPERSEDED,
                  "run %" PRIu64 " of stream %s is superseded: process %d has begun a newer run; "
                  "stop this trainer, or give it a stream of its own",
                  stream->accepted.run.number, stream->name, (int)trainer->connection->peer.pid);
    else if (trainer->hello.client != 0 && trainer->hello.client == holder->hello.client)
        error_set(&reason, ERROR_STOPPING, "this client has connected again");
    else
        return failure(error, ERROR_SECOND_WRITER,
                       "stream %s already has a writer in this run, with pid %d; stop that "
                       "process, or connect with start_step to begin a new run in its place",
                       stream->name, (int)connection->peer.pid);
    connection_dismiss(connection, &reason);
    notify(stream_notifier(holder->stream));
    return true;
}

static void begin_run(struct trainer *trainer, const struct run *run)
{
    struct submission *submission = alloc_zeroed(1, sizeof *submission);
    submission->item.type = ITEM_RUN;
    submission->piece.run = *run;
    run_encode(run, &submission->item.body);
    memory_begin_run(&trainer->stream->accepted, run);
    trainer_submit(trainer, submission);
}

bool admission_try(struct trainer *trainer, struct error *error)
{
    struct stream *stream = trainer->stream;
    struct run run;
    if (!admission_check_access(trainer, error))
        return false;
    if (!stream->has_memory)
        return true;
    if (!choose_run(trainer, &run, error))
        return false;
    if (stream->trainer)
        return displace(stream->trainer, trainer, &run, error);
    stream->trainer = trainer;
    if (run.number > stream->accepted.run.number)
        begin_run(trainer, &run);
    return true;
}
