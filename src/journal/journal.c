#include "journal/journal.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "journal/cursor.h"
#include "journal/reader.h"

#define MAX_SEGMENT_BYTES (64 * MIB)
/* A group ends here, so that its first update does not wait long for its last. */
#define GROUP_BYTES (16 * MIB)
#define FIRST_RETRY (10 * MILLISECOND)
#define SLOWEST_RETRY SECOND

struct item_list {
    struct journal_item *first;
    struct journal_item *last;
};

struct journal {
    char *stream;
    struct notifier notifier;
    pthread_t thread;
    bool started;
    struct bell bell;
    struct journal_map map;
    struct holds holds;
    atomic_bool space_wanted;

    /* The thread's own. */
    struct journal_writer writer;
    struct joiner joiner;
    struct item_list written; /* durable, but what they made whole is not joined yet */
    uint64_t retry_delay;     /* 0 unless the last attempt failed */
    bool announced;           /* the status says `open` */
    bool disk_is_full;
    uint64_t disk_full_since; /* 0 once it has written again */

    pthread_mutex_t lock; /* guards the rest */
    struct journal_limits limits;
    struct item_list waiting;
    struct item_list durable;
    struct journal_status status;
    struct memory recovered;
    bool stopping;
};

static void list_append(struct item_list *list, struct journal_item *first,
                        struct journal_item *last)
{
    last->next = NULL;
    *(list->last ? &list->last->next : &list->first) = first;
    list->last = last;
}

static struct journal_limits get_limits(struct journal *journal)
{
    pthread_mutex_lock(&journal->lock);
    struct journal_limits limits = journal->limits;
    pthread_mutex_unlock(&journal->lock);
    return limits;
}

static uint64_t segment_bytes(struct journal_limits limits)
{
    return min_u64(limits.quota / 8, MAX_SEGMENT_BYTES);
}

static uint64_t used_bytes(struct journal *journal)
{
    return journal->writer.end - map_view(&journal->map, 0).oldest;
}

static void set_busy(struct journal *journal, bool busy)
{
    pthread_mutex_lock(&journal->lock);
    journal->status.busy_since = busy ? clock_steady() : 0;
    pthread_mutex_unlock(&journal->lock);
}

static void set_state(struct journal *journal, enum journal_state state, const struct error *error)
{
    pthread_mutex_lock(&journal->lock);
    bool is_news = state != journal->status.state || error;
    journal->status.state = state;
    if (error)
        journal->status.error = *error;
    pthread_mutex_unlock(&journal->lock);
    if (is_news)
        notify(journal->notifier);
}

static void settle_removed_sink(const char *sink, const struct cursor *cursor, void *context)
{
    struct journal *journal = context;
    struct error ignored; /* it is reported again at the next start */
    if (holds_include(&journal->holds, sink))
        return;
    uint64_t newest = journal->writer.synced.sequence;
    uint64_t backlog = newest - min_u64(cursor->sequence, newest);
    bool stream_remains = !holds_keep_all(&journal->holds);
    log_event(backlog > 0 ? LEVEL_ERROR : LEVEL_INFO,
              stream_remains ? "sink_removed" : "stream_removed",
              LOG_TEXT("stream", journal->stream), LOG_TEXT("sink", sink),
              LOG_INT("backlog_updates", backlog));
    if (stream_remains)
        (void)cursor_remove(journal->map.directory, sink, &ignored);
}

/* The owner never sees a step that is whole and has no sequence number. */
static void report_progress(struct journal *journal)
{
    if (joiner_has_work(&journal->joiner))
        return;
    pthread_mutex_lock(&journal->lock);
    if (!journal->announced)
        memory_copy(&journal->recovered, &journal->writer.memory);
    journal->status.open = journal->announced = true;
    joiner_get_status(&journal->joiner, &journal->status.joins);
    if (journal->written.first)
        list_append(&journal->durable, journal->written.first, journal->written.last);
    pthread_mutex_unlock(&journal->lock);
    journal->written = (struct item_list){0};
    notify(journal->notifier);
}

static bool open_journal(struct journal *journal, struct error *error)
{
    struct journal_writer *writer = &journal->writer;
    struct recovery recovery;
    struct error ignored; /* recovery has just read the same files */
    if (!writer_open(writer, &recovery, error))
        return false;
    if (recovery.surplus_bytes > 0)
        log_event(LEVEL_WARNING, "journal_tail_cut", LOG_TEXT("stream", journal->stream),
                  LOG_TEXT("file", writer->segment.file.path),
                  LOG_INT("bytes", recovery.surplus_bytes),
                  LOG_TEXT("note", "the last stop was not clean; none of this was acknowledged"));
    if (recovery.damaged_bytes > 0)
        log_event(LEVEL_ERROR, "journal_damaged", LOG_TEXT("stream", journal->stream),
                  LOG_TEXT("file", writer->segment.file.path),
                  LOG_INT("bytes", recovery.damaged_bytes),
                  LOG_TEXT("note", "sinks that need these bytes will block; check the disk"));
    log_event(LEVEL_INFO, "journal_opened", LOG_TEXT("stream", journal->stream),
              LOG_INT("run", writer->synced.run), LOG_INT("sequence", writer->synced.sequence),
              LOG_INT("bytes", used_bytes(journal)));
    (void)cursor_each(journal->map.directory, settle_removed_sink, journal, &ignored);
    report_progress(journal);
    holds_ring_sinks(&journal->holds);
    return true;
}

/* The sink finds this out too, but only once it no longer hangs. */
static void measure_loss(struct journal *journal)
{
    struct journal_reader reader;
    struct error ignored;
    reader_init(&reader, &journal->map);
    if (reader_read(&reader, 0, &ignored))
        holds_note_loss(&journal->holds, reader.reading.sequence_before);
    reader_free(&reader);
}

static bool release_oldest(struct journal *journal, bool by_force)
{
    struct segment_name name;
    bool reusable;
    struct error error;
    uint64_t floor = assembly_oldest_place(&journal->writer.memory.assembly, 0);
    if (!holds_release_oldest(&journal->holds, floor, by_force, &name, &reusable))
        return false;
    if (by_force)
        measure_loss(journal);
    struct journal_limits limits = get_limits(journal);
    uint64_t room = limits.quota - min_u64(used_bytes(journal), limits.quota);
    uint64_t reusable_bytes = min_u64(2 * MAX_SEGMENT_BYTES, room / 2);
    if (!writer_retire(&journal->writer, name,
                       reusable && !journal->disk_is_full ? reusable_bytes : 0, &error))
        log_event(LEVEL_WARNING, "segment_not_removed", LOG_TEXT("stream", journal->stream),
                  LOG_TEXT("error", error.text));
    notify(journal->notifier);
    return true;
}

static bool has_room(struct journal *journal, uint64_t size, bool may_use_reserve)
{
    struct journal_limits limits = get_limits(journal);
    while (used_bytes(journal) + size > limits.quota) {
        if (!release_oldest(journal, false) && !release_oldest(journal, true))
            /* With no backlog, waiting would free nothing. */
            return holds_have_passed(&journal->holds, journal->writer.sequence) ||
                   (may_use_reserve && used_bytes(journal) < limits.quota + limits.reserve);
    }
    if (used_bytes(journal) + size + journal->writer.spare_bytes > limits.quota)
        writer_shrink_spare(&journal->writer);
    return true;
}

/* The item after `last`, or the first, if it may be written now. */
static struct journal_item *admit_next(struct journal *journal, const struct journal_item *last,
                                       bool *is_full)
{
    pthread_mutex_lock(&journal->lock);
    struct journal_item *item = last ? last->next : journal->waiting.first;
    bool may_use_reserve = item && (item->may_use_reserve || item->type != RECORD_PIECE);
    pthread_mutex_unlock(&journal->lock);
    /* Nothing may overtake the steps that this group makes whole. */
    if (!item || (last && last->waits && !item->waits))
        return NULL;
    uint64_t size = RECORD_HEADER_BYTES + item->body.size + item->payload.size;
    *is_full = !has_room(journal, size, may_use_reserve);
    return *is_full ? NULL : item;
}

static bool commit(struct journal *journal, struct error *error)
{
    uint64_t began = clock_steady();
    if (!writer_commit(&journal->writer, error))
        return false;
    pthread_mutex_lock(&journal->lock);
    histogram_add(&journal->status.sync_time, clock_steady() - began);
    pthread_mutex_unlock(&journal->lock);
    return true;
}

static void take_off_queue(struct journal *journal, struct journal_item *last)
{
    pthread_mutex_lock(&journal->lock);
    struct journal_item *first = journal->waiting.first;
    journal->waiting.first = last->next;
    if (!last->next)
        journal->waiting.last = NULL;
    list_append(&journal->written, first, last);
    pthread_mutex_unlock(&journal->lock);
}

static bool append_item(struct journal_writer *writer, struct journal_item *item,
                        struct error *error)
{
    bool is_piece = item->type == RECORD_PIECE;
    bool completes = is_piece && !item->waits && !writer->memory.end_cause[0];
    if (!writer_append(writer, item->type, completes, &item->body, is_piece ? &item->payload : NULL,
                       error))
        return false;
    item->sequence = completes ? writer->sequence : 0;
    return true;
}

static bool write_group(struct journal *journal, bool *wrote, bool *is_full, struct error *error)
{
    struct journal_writer *writer = &journal->writer;
    /* After a failure one item goes alone, since a full disk may have room for that. */
    uint64_t group_bytes =
        journal->retry_delay > 0 ? 0 : min_u64(GROUP_BYTES, segment_bytes(get_limits(journal)));
    uint64_t start = writer->end;
    struct journal_item *last = NULL;
    for (struct journal_item *item; (item = admit_next(journal, last, is_full));) {
        if (!append_item(writer, item, error))
            return false;
        last = item;
        if (writer->end - start >= group_bytes || writer->pending_records.size >= MIB)
            break;
    }
    *wrote = last != NULL;
    if (!last)
        return true;
    if (!commit(journal, error))
        return false;
    take_off_queue(journal, last);
    return true;
}

static bool write_next(struct journal *journal, bool *wrote, bool *is_full, struct error *error)
{
    struct joiner *joiner = &journal->joiner;
    if (joiner_has_work(joiner)) {
        *wrote = true;
        return joiner_join(joiner, get_limits(journal).formats, error);
    }
    return joiner_copy_old_pieces(joiner, get_limits(journal).quota / 2, wrote, error) &&
           (*wrote || write_group(journal, wrote, is_full, error));
}

/* A new segment moves the journal's end, which the sinks must follow. */
static bool prepare(struct journal *journal, uint64_t rotate_at, struct error *error)
{
    uint64_t end = map_view(&journal->map, 0).end.position;
    bool prepared = writer_prepare(&journal->writer, rotate_at, error);
    if (map_view(&journal->map, 0).end.position != end)
        holds_ring_sinks(&journal->holds);
    return prepared;
}

static bool work(struct journal *journal, bool *wrote, struct error *error)
{
    if (!map_view(&journal->map, 0).open && !open_journal(journal, error))
        return false;
    while (release_oldest(journal, false)) {
    }
    /* On a full disk, end the newest segment early: only then can it go. */
    uint64_t rotate_at = journal->disk_is_full ? 0 : segment_bytes(get_limits(journal));
    if (!prepare(journal, rotate_at, error))
        return false;

    bool is_full = false;
    if (!write_next(journal, wrote, &is_full, error))
        return false;
    if (*wrote) {
        report_progress(journal);
        holds_ring_sinks(&journal->holds);
    }
    if (joiner_has_work(&journal->joiner))
        return true;
    is_full = is_full || !has_room(journal, 0, false);
    set_state(journal, is_full ? JOURNAL_FULL : JOURNAL_OK, NULL);
    return true;
}

static void give_up_space(struct journal *journal)
{
    uint64_t now = clock_steady();
    journal->disk_is_full = true;
    if (journal->disk_full_since == 0)
        journal->disk_full_since = now;
    writer_shrink_spare(&journal->writer);
    /* A sink that is not required gets a moment to catch up before it loses anything. */
    if (now - journal->disk_full_since >= SLOWEST_RETRY)
        (void)release_oldest(journal, true);
}

static void note_failure(struct journal *journal, struct error *error)
{
    struct error again;
    journal->retry_delay = min_u64(max_u64(2 * journal->retry_delay, FIRST_RETRY), SLOWEST_RETRY);
    journal->disk_is_full = error_is_disk_full(error);
    if (journal->disk_is_full)
        error_add_remedy(error, "it goes on once the sinks catch up or space is freed; keep "
                                "journal.max_bytes below the disk's size");
    set_state(journal, JOURNAL_FAILING, error);
    if (!map_view(&journal->map, 0).open)
        return;
    /* At once: the failed group's bytes must not outlive this process, or use up the disk. */
    (void)prepare(journal, UINT64_MAX, &again);
    if (journal->disk_is_full)
        give_up_space(journal);
}

static bool is_stopping(struct journal *journal)
{
    pthread_mutex_lock(&journal->lock);
    bool stopping = journal->stopping;
    pthread_mutex_unlock(&journal->lock);
    return stopping;
}

static void *run(void *argument)
{
    struct journal *journal = argument;
    struct error error;
    while (!is_stopping(journal)) {
        bool wrote = false;
        set_busy(journal, true);
        if (atomic_exchange(&journal->space_wanted, false))
            give_up_space(journal);
        if (work(journal, &wrote, &error)) {
            if (wrote)
                journal->disk_full_since = 0;
            journal->retry_delay = 0;
            journal->disk_is_full = false;
            set_busy(journal, false);
            if (!wrote)
                bell_wait(&journal->bell, NO_DEADLINE);
            continue;
        }
        note_failure(journal, &error);
        set_busy(journal, false);
        uint64_t retry_at = clock_steady() + journal->retry_delay;
        while (clock_steady() < retry_at && !is_stopping(journal))
            bell_wait(&journal->bell, retry_at);
    }
    if (map_view(&journal->map, 0).open && !writer_finish(&journal->writer, &error))
        log_event(LEVEL_WARNING, "journal_not_closed", LOG_TEXT("stream", journal->stream),
                  LOG_TEXT("error", error.text));
    pthread_mutex_lock(&journal->lock);
    journal->status.finished = true;
    pthread_mutex_unlock(&journal->lock);
    notify(journal->notifier);
    return NULL;
}

struct journal *journal_create(const char *stream, const char *directory,
                               struct journal_limits limits, struct notifier notifier)
{
    struct journal *journal = alloc_zeroed(1, sizeof *journal);
    journal->stream = alloc_text(stream);
    journal->notifier = notifier;
    journal->limits = limits;
    pthread_mutex_init(&journal->lock, NULL);
    bell_init(&journal->bell);
    map_init(&journal->map, directory);
    holds_init(&journal->holds, &journal->map, &journal->bell);
    writer_init(&journal->writer, &journal->map);
    joiner_init(&journal->joiner, journal->stream, &journal->writer);
    memory_init(&journal->recovered);
    return journal;
}

bool journal_start(struct journal *journal, struct error *error)
{
    journal->started =
        journal->started || thread_start(&journal->thread, "journal", run, journal, error);
    return journal->started;
}

void journal_stop(struct journal *journal)
{
    pthread_mutex_lock(&journal->lock);
    journal->stopping = true;
    journal->status.finished |= !journal->started;
    pthread_mutex_unlock(&journal->lock);
    bell_ring(&journal->bell);
}

void journal_destroy(struct journal *journal)
{
    if (!journal)
        return;
    if (journal->started)
        pthread_join(journal->thread, NULL);
    memory_free(&journal->recovered);
    joiner_free(&journal->joiner);
    writer_free(&journal->writer);
    holds_destroy(&journal->holds);
    map_free(&journal->map);
    bell_destroy(&journal->bell);
    pthread_mutex_destroy(&journal->lock);
    free(journal->stream);
    free(journal);
}

void journal_set_limits(struct journal *journal, struct journal_limits limits)
{
    pthread_mutex_lock(&journal->lock);
    journal->limits = limits;
    pthread_mutex_unlock(&journal->lock);
    bell_ring(&journal->bell);
}

void journal_get_status(struct journal *journal, struct journal_status *status)
{
    pthread_mutex_lock(&journal->lock);
    *status = journal->status;
    pthread_mutex_unlock(&journal->lock);
    struct journal_view view = map_view(&journal->map, 0);
    status->end = view.end;
    status->used_bytes = view.end.position - view.oldest;
}

void journal_take_memory(struct journal *journal, struct memory *memory)
{
    memory_free(memory);
    pthread_mutex_lock(&journal->lock);
    *memory = journal->recovered;
    memory_init(&journal->recovered);
    pthread_mutex_unlock(&journal->lock);
}

void journal_submit(struct journal *journal, struct journal_item *item)
{
    pthread_mutex_lock(&journal->lock);
    list_append(&journal->waiting, item, item);
    pthread_mutex_unlock(&journal->lock);
    bell_ring(&journal->bell);
}

void journal_open_reserve(struct journal *journal)
{
    pthread_mutex_lock(&journal->lock);
    for (struct journal_item *item = journal->waiting.first; item; item = item->next)
        item->may_use_reserve = true;
    pthread_mutex_unlock(&journal->lock);
    bell_ring(&journal->bell);
}

void journal_make_space(struct journal *journal)
{
    journal->space_wanted = true;
    bell_ring(&journal->bell);
}

struct journal_item *journal_collect(struct journal *journal)
{
    pthread_mutex_lock(&journal->lock);
    struct journal_item *items = journal->durable.first;
    journal->durable = (struct item_list){0};
    pthread_mutex_unlock(&journal->lock);
    return items;
}

struct journal_map *journal_get_map(struct journal *journal)
{
    return &journal->map;
}

struct holds *journal_get_holds(struct journal *journal)
{
    return &journal->holds;
}
