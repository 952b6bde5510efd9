#include "sink/feed.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/crash_point.h"
#include "update/zero_rows.h"

enum verdict {
    VERDICT_DELIVER,
    VERDICT_ALREADY_THERE,
    VERDICT_DROP
};

void feed_init(struct feed *feed, struct place *place, const struct sink_host *host,
               struct feed_events events)
{
    *feed = (struct feed){.place = place, .events = events};
    feed->backend = sink_backend_for(place->config->kind);
    feed->sink = feed->backend->create(place->config, host);
    (void)gethostname(feed->origin.host, sizeof feed->origin.host - 1);
}

void feed_close(struct feed *feed)
{
    if (feed->is_open)
        feed->backend->close(feed->sink);
    feed->is_open = false;
    feed->shipped_count = 0;
}

void feed_free(struct feed *feed)
{
    feed_close(feed);
    feed->backend->destroy(feed->sink);
}

static bool tail_is_ours(const struct feed *feed)
{
    return feed->tail.origin.journal == feed->origin.journal && !feed->diverged;
}

/* Before our run's first update, the tail may be the last of another relay. */
static bool tail_has_our_numbers(const struct feed *feed)
{
    return tail_is_ours(feed) && feed->tail.written.run == feed->tail.newest_run;
}

static bool open_destination(struct feed *feed, struct error *error)
{
    struct place *place = feed->place;
    struct sink_tail *tail = &feed->tail;
    struct sink_resume resume = {place->cursor.written, place->cursor.bookmark,
                                 place->cursor.journal, place->cursor.host,
                                 place->cursor.hosts > 1 ? place->cursor.hosts : 1};
    feed->origin.journal = place->cursor.journal;
    feed->is_open = true;
    feed->begun_run = 0;
    feed->diverged = false;
    *tail = (struct sink_tail){0};
    if (!feed->backend->open(feed->sink, &resume, tail, error))
        return false;
    feed->events.opened(feed->events.context, tail);

    /* An empty destination is left alone: retention empties a topic whose readers had it all. */
    if (!tail_has_our_numbers(feed) || !position_before(tail->written, resume.written) ||
        tail->written.sequence >= place->cursor.sequence)
        return true;
    log_event(LEVEL_WARNING, "sink_rewound", LOG_TEXT("stream", place->stream),
              LOG_TEXT("sink", place->config->name), LOG_INT("sequence", tail->written.sequence),
              LOG_INT("confirmed_sequence", resume.written.sequence),
              LOG_TEXT("note", "the destination has lost updates that it confirmed; those still "
                               "in the journal go again"));
    return place_rewind(place, tail->written, error);
}

static bool commit(struct feed *feed, const struct cursor *cursor, uint32_t confirmed,
                   struct error *error)
{
    /* After a power cut, a stale cursor must not replay into an earlier run, or forget a gap. */
    const struct cursor *before = &feed->place->cursor;
    bool durably = cursor->run != before->run || cursor->dropped_updates != before->dropped_updates;
    bool saved = place_commit(feed->place, cursor, durably, error);
    feed->events.moved(feed->events.context, feed->shipped, confirmed);
    return saved;
}

static bool settle(struct feed *feed, bool wait, struct error *error)
{
    struct sink_progress progress = {0};
    struct error unsaved;
    bool settled =
        feed->shipped_count == 0 || feed->backend->settle(feed->sink, wait, &progress, error);
    if (progress.confirmed == 0)
        return settled;
    crash_point("deliver.after_confirm");
    struct cursor *cursor = &feed->shipped[progress.confirmed - 1].after;
    feed->ahead.bookmark = cursor->bookmark = progress.bookmark;
    bool saved = commit(feed, cursor, progress.confirmed, settled ? error : &unsaved);
    feed->shipped_count -= progress.confirmed;
    memmove(feed->shipped, feed->shipped + progress.confirmed,
            feed->shipped_count * sizeof feed->shipped[0]);
    if (feed->shipped_count > 0)
        feed->events.awaits(feed->events.context, feed->shipped[0].pushed_at);
    return settled && saved;
}

/* Waits for what is under way, then makes the cursor cover what was only passed over. */
static bool catch_up(struct feed *feed, struct error *error)
{
    return settle(feed, true, error) &&
           (feed->shipped_count > 0 || feed->ahead.position == feed->place->cursor.position ||
            commit(feed, &feed->ahead, 0, error));
}

/* A journal that was restored from a copy, or cloned, has the id that the destination knows and
 * another history. What it got since stands before the tail, though it was pushed after. */
static bool has_diverged(const struct feed *feed, const struct reading *reading, uint64_t own_run)
{
    const struct sink_tail *tail = &feed->tail;
    const struct piece *piece = &reading->content.piece;
    struct position position = {piece->run.number, reading->sequence};
    return tail->newest_run > own_run ||
           (reading->type == READING_UPDATE && tail->pushed_at != 0 &&
            !position_before(tail->written, position) && piece->pushed_at > tail->pushed_at);
}

static bool judge_run(struct feed *feed, const struct reading *reading, enum verdict *verdict,
                      struct error *error)
{
    const struct sink_tail *tail = &feed->tail;
    uint64_t run = reading->content.piece.run.number;
    uint64_t own_run = map_view(feed->place->map, 0).end.run;
    *verdict = VERDICT_DELIVER;
    if (run > tail->newest_run)
        return true;
    feed->diverged |= tail_is_ours(feed) && has_diverged(feed, reading, own_run);
    if (tail_is_ours(feed)) {
        /* This relay begins a run there only when it is done with all before. */
        if (run < tail->newest_run)
            *verdict = VERDICT_ALREADY_THERE;
        return true;
    }
    /* Across hosts, another relay of our own run may have this share of the destination now. */
    if (own_run > tail->newest_run || (own_run == tail->newest_run && run < own_run)) {
        *verdict = VERDICT_DROP;
        return true;
    }
    if (feed->diverged)
        return failure(error, ERROR_SUPERSEDED,
                       "the destination has updates of run %" PRIu64 " from host %s that this "
                       "journal lacks, as after restoring or cloning the journal; restore a "
                       "checkpoint and connect with start_step",
                       tail->newest_run, tail->origin.host);
    return failure(error, ERROR_SUPERSEDED,
                   "host %s (journal %016" PRIx64 ") has taken the destination over with run "
                   "%" PRIu64 ", so this relay's run %" PRIu64 " must not write to it; start a "
                   "newer run here to take it back, or drop the backlog with `steprelay sink skip "
                   "%s %s --all`",
                   tail->origin.host, tail->origin.journal, tail->newest_run, run,
                   feed->place->stream, feed->place->config->name);
}

static struct manifest manifest_for(const struct feed *feed, const struct piece *piece,
                                    uint64_t sequence)
{
    struct manifest manifest = {
        .run = piece->run,
        .sequence = sequence,
        .previous = feed->ahead.written,
        .origin = feed->origin,
        .placement = piece->placement,
        .pushed_at = piece->pushed_at,
    };
    struct position tail = feed->tail.written;
    if (position_before(manifest.previous, tail) &&
        position_before(tail, manifest_position(&manifest)))
        manifest.previous = tail;
    /* A sink that only lost its cursor has missed nothing. */
    if (feed->ahead.gap_open &&
        !(tail_has_our_numbers(feed) && feed->ahead.last_gap.last_sequence <= tail.sequence))
        manifest.gap = feed->ahead.last_gap;
    return manifest;
}

static bool begin_run(struct feed *feed, const struct piece *piece, struct error *error)
{
    if (feed->begun_run == piece->run.number)
        return true;
    if (!catch_up(feed, error))
        return false;
    if (feed->tail.newest_run != 0 && !tail_is_ours(feed) && !feed->tail_is_fresh)
        return failure(error, ERROR_STALE, "another relay may have written since the last look");
    struct manifest manifest = manifest_for(feed, piece, 0);
    if (feed->backend->begin_run && !feed->backend->begin_run(feed->sink, &manifest, error))
        return false;
    feed->begun_run = piece->run.number;
    return true;
}

static bool is_in_lane(const struct cursor *cursor, const struct placement *placement)
{
    return cursor->host == placement->host && max_u64(cursor->hosts, 1) == placement->hosts;
}

/* A run across hosts has a partition or subdirectory of its own, with another tail. */
static bool enter_lane(struct feed *feed, const struct placement *placement, struct error *error)
{
    if (!catch_up(feed, error))
        return false;
    struct cursor cursor = feed->ahead;
    if (cursor.host != placement->host || (cursor.hosts > 1) != (placement->hosts > 1)) {
        cursor.written = (struct position){0};
        cursor.bookmark = 0;
    }
    cursor.host = placement->host;
    cursor.hosts = placement->hosts;
    feed_close(feed);
    feed->tail_is_fresh = true;
    if (!place_commit(feed->place, &cursor, true, error) || !open_destination(feed, error))
        return false;
    feed->ahead = feed->place->cursor;
    return true;
}

static bool refuse_damage(const struct feed *feed, struct error *error)
{
    const struct place *place = feed->place;
    const struct reading *reading = &place->reader.reading;
    return failure(error, ERROR_DAMAGED,
                   "%s, which held the updates with sequence %" PRIu64 " to %" PRIu64 "; restore "
                   "the file, or go on without them with `steprelay sink skip %s %s`",
                   reading->damage.text, feed->ahead.sequence + 1, reading->sequence, place->stream,
                   place->config->name);
}

static bool put(struct feed *feed, const struct update *update, struct error *error)
{
    const struct reading *reading = &feed->place->reader.reading;
    struct manifest manifest = manifest_for(feed, &reading->content.piece, reading->sequence);
    manifest.name = place_frame_name(feed->place);
    if (!feed->place->config->format->check(update, error) ||
        !feed->backend->put(feed->sink, update, &manifest, error))
        return false;
    crash_point("deliver.after_put");
    cursor_pass(&feed->ahead, reading);
    feed->ahead.written = manifest_position(&manifest);
    feed->ahead.gap_open = false;
    feed->shipped[feed->shipped_count++] = (struct shipment){
        .after = feed->ahead,
        .kind = update->kind,
        .step = update->step,
        .entries = update->entry_count,
        .rows = update_rows(update),
        .bytes = update_payload_bytes(update),
        .pushed_at = manifest.pushed_at,
    };
    return true;
}

static bool ship(struct feed *feed, struct error *error)
{
    struct place *place = feed->place;
    struct update zeroed = {0};
    const struct update *update = place_fetch(place, error);
    if (!update)
        return place->reader.reading.type == READING_DAMAGE && refuse_damage(feed, error);
    bool was_put = place->config->zero_rows
                       ? zero_rows_convert(update, &zeroed, error) && put(feed, &zeroed, error)
                       : put(feed, update, error);
    update_free(&zeroed);
    return was_put && settle(feed, feed->shipped_count == SINK_MAX_UNCONFIRMED, error);
}

/* For a sink that was added after such a run began. */
static bool pass_unless_due(struct feed *feed, struct error *error)
{
    const struct place *place = feed->place;
    const struct piece *piece = &place->reader.reading.content.piece;
    if (place_is_due(place, &feed->ahead))
        return failure(error, ERROR_FORMAT,
                       "run %" PRIu64 " spans %" PRIu32 " hosts, whose pieces the %s format cannot "
                       "carry; give the sink `format: safetensors`, or drop the backlog with "
                       "`steprelay sink skip %s %s --all`",
                       piece->run.number, piece->placement.hosts, place->config->format->name,
                       place->stream, place->config->name);
    cursor_pass(&feed->ahead, &place->reader.reading);
    return true;
}

static bool take_record(struct feed *feed, struct error *error)
{
    const struct reading *reading = &feed->place->reader.reading;
    const struct piece *piece = &reading->content.piece;
    bool is_due = place_is_due(feed->place, &feed->ahead);
    enum verdict verdict;
    if (is_due && feed->shipped_count == 0)
        feed->events.awaits(feed->events.context, piece->pushed_at);
    if (piece->placement.hosts > 1 && feed->place->config->format->id == FORMAT_EASYREC)
        return pass_unless_due(feed, error);
    bool in_lane = is_in_lane(&feed->ahead, &piece->placement);
    /* The record is read again afterwards, since opening may rewind. */
    if (!in_lane && !(tail_is_ours(feed) && piece->run.number < feed->tail.newest_run))
        return enter_lane(feed, &piece->placement, error);
    if (!judge_run(feed, reading, &verdict, error)) {
        if (is_due)
            return false;
        verdict = VERDICT_DROP;
    }
    if (verdict == VERDICT_DROP) {
        place_drop(feed->place, &feed->ahead, GAP_SUPERSEDED);
        return true;
    }
    if (verdict == VERDICT_DELIVER && !begin_run(feed, piece, error))
        return false;
    if (verdict == VERDICT_DELIVER && is_due)
        return ship(feed, error);
    if (is_due && in_lane)
        feed->ahead.written = (struct position){piece->run.number, reading->sequence};
    cursor_pass(&feed->ahead, reading);
    return true;
}

static bool take_reading(struct feed *feed, struct error *error)
{
    const struct place *place = feed->place;
    const struct reading *reading = &place->reader.reading;
    if (reading->type == READING_RUN || reading->type == READING_UPDATE)
        return take_record(feed, error);
    if (place_is_due(feed->place, &feed->ahead))
        return refuse_damage(feed, error);
    if (reading->type == READING_DAMAGE)
        log_event(LEVEL_WARNING, "journal_damage_passed", LOG_TEXT("stream", place->stream),
                  LOG_TEXT("sink", place->config->name), LOG_TEXT("error", reading->damage.text),
                  LOG_TEXT("note", "it held no update that this sink needs, unless a rank's "
                                   "piece of a later one; check the disk"));
    cursor_pass(&feed->ahead, reading);
    return true;
}

static bool drain(struct feed *feed, struct error *error)
{
    feed->ahead = feed->place->cursor;
    while (!feed->events.should_yield(feed->events.context)) {
        if (!place_read(feed->place, &feed->ahead, error))
            return false;
        if (feed->place->reader.reading.type == READING_END)
            break;
        if (!take_reading(feed, error)) {
            /* What came before the obstacle still goes through. */
            bool blocked = error->kind != ERROR_SYSTEM && error->kind != ERROR_STALE &&
                           error->kind != ERROR_INTERRUPTED;
            struct error later;
            if (blocked)
                (void)catch_up(feed, &later);
            return false;
        }
    }
    return catch_up(feed, error);
}

bool feed_run(struct feed *feed, struct error *error)
{
    feed->tail_is_fresh = !feed->is_open;
    if ((feed->is_open || open_destination(feed, error)) && drain(feed, error))
        return true;
    feed_close(feed);
    return false;
}
