/* A partition is searched run by run: for where the run ends, and for its last sparse record at or
 * below the floor. Only what follows that is read. Records that landed late can mislead the search,
 * but what it then misses shows as a hole in the chain of positions, and a wider look follows. */
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "reader/partition.h"
#include "repair/search.h"
#include "sink/backend.h"

#define WAIT_SLICE (100 * MILLISECOND)

/* More than can land late in a row, from a process that died or a host that was superseded. */
#define LATE_BYTES (8 * MIB)
enum {
    MIN_LATE_RECORDS = 6,
    MAX_LATE_RECORDS = 4 * SINK_MAX_UNCONFIRMED
};

struct walk {
    struct search *search;
    struct partition *partition;
    struct partition_extent extent;
    struct lane_end *end;
    struct position seen; /* the newest so far */
    bool lacks_front;     /* of that update, whose first parts were not read */
    bool has_skipped;     /* so a hole may be the search's own */
};

/* `*record` is NULL if there is none before `end`. */
static bool read_before(struct walk *walk, int64_t offset, int64_t end,
                        const struct partition_record **record, struct error *error)
{
    *record = NULL;
    if (offset >= end)
        return true;
    if (!partition_read(walk->partition, offset, 0, search_deadline(walk->search), record, error))
        return false;
    if (!*record)
        return true;
    const struct manifest *manifest = &(*record)->manifest;
    if (manifest->run.number > walk->end->run)
        *walk->end = (struct lane_end){manifest->run.number, manifest->origin.journal};
    search_meet_current_run(walk->search, &manifest->run);
    if ((*record)->offset >= end)
        *record = NULL;
    return true;
}

static bool look_at_end(struct walk *walk, struct error *error)
{
    const struct partition_record *record;
    struct partition_extent *extent = &walk->extent;
    return partition_extent(walk->partition, search_deadline(walk->search), extent, error) &&
           (extent->begin == extent->end ||
            read_before(walk, extent->end - 1, extent->end, &record, error));
}

static bool await_current_run(struct walk *walk, struct error *error)
{
    uint64_t deadline = search_deadline(walk->search);
    while (walk->end->run < walk->search->restore.run.number) {
        const struct partition_record *record;
        if (!search_may_wait_for_host(walk->search, deadline, error))
            return false;
        if (!walk->extent.exists)
            search_pause();
        else if (!partition_read(walk->partition, walk->extent.end, WAIT_SLICE,
                                 search_deadline(walk->search), &record, error))
            return false;
        if (!look_at_end(walk, error))
            return false;
    }
    return true;
}

/* `first` is the offset of a record of the run. */
static bool find_end_of_run(struct walk *walk, uint64_t run, int64_t first, int64_t *end,
                            struct error *error)
{
    *end = walk->extent.end;
    for (int64_t within = first; walk->end->run > run && *end - within > 1;) {
        const struct partition_record *record;
        int64_t middle = within + (*end - within) / 2;
        if (!read_before(walk, middle, *end, &record, error))
            return false;
        if (record && record->manifest.run.number <= run)
            within = record->offset;
        else
            *end = middle;
    }
    return true;
}

static bool is_sparse(const struct manifest *manifest)
{
    return manifest->sequence > 0 && manifest->name.kind == KIND_SPARSE;
}

/* Strides back from the end, where a checkpoint mostly is, and then halves. */
static bool find_floor(struct walk *walk, int64_t first, int64_t end, int64_t *found,
                       struct error *error)
{
    *found = first;
    for (int64_t stride = 1; end - *found > 1;) {
        int64_t half = (end - *found) / 2;
        int64_t probe = end - (stride < half ? stride : half);
        const struct partition_record *record;
        for (int64_t at = probe;; at = record->offset + 1) {
            if (!read_before(walk, at, end, &record, error))
                return false;
            if (!record || is_sparse(&record->manifest))
                break;
        }
        if (record && record->manifest.name.step <= walk->search->past.floor)
            *found = record->offset;
        else
            end = probe;
        stride = stride < half ? 2 * stride : half;
    }
    return true;
}

static void note_hole(struct walk *walk, uint64_t first_run, uint64_t last_run,
                      const struct error *cause)
{
    struct past *past = &walk->search->past;
    past_note_hole(past, past->host, first_run, last_run, cause);
    if (past->host == 0)
        past_note_hole(past, LANE_WHOLE, first_run, last_run, cause);
}

static void note_missing(struct walk *walk, uint64_t last_run, int64_t offset)
{
    struct error cause;
    error_set(&cause, ERROR_GAP, "the records before it %s",
              offset <= walk->extent.begin ? "have expired" : "are missing");
    partition_add_context(walk->partition, offset, &cause);
    note_hole(walk, walk->seen.run, last_run, &cause);
}

static void follow_chain(struct walk *walk, const struct partition_record *record)
{
    const struct manifest *manifest = &record->manifest;
    struct error cause;
    if (!position_before(walk->seen, manifest_position(manifest)))
        return;
    bool is_oldest = position_equal(walk->seen, (struct position){0});
    walk->lacks_front = manifest->part.first > 0;
    if (walk->has_skipped && position_before(walk->seen, manifest->previous))
        note_hole(walk, walk->seen.run, manifest->previous.run, NULL);
    else if (is_oldest && walk->lacks_front)
        note_missing(walk, manifest->run.number, record->offset);
    else if (position_before(walk->seen, manifest->previous) ||
             (is_oldest && walk->extent.begin > 0))
        note_missing(walk, manifest->previous.run, record->offset);
    if (search_describe_gap(&manifest->gap, &cause))
        note_hole(walk, walk->seen.run, manifest->run.number, &cause);
    walk->seen = manifest_position(manifest);
}

static bool add_keys(struct walk *walk, struct seen_run *run, const struct partition_record *record,
                     struct error *error)
{
    struct update update;
    int64_t step = record->manifest.name.step;
    if (!partition_decode(walk->partition, record, NULL, &update, error))
        return search_note_unreadable(walk->search, run, step, step, error);
    bool added = key_set_add(walk->search->keys, &update, run->run.number, error);
    update_free(&update);
    return added;
}

static bool take(struct walk *walk, const struct partition_record *record, struct error *error)
{
    struct search *search = walk->search;
    const struct manifest *manifest = &record->manifest;
    int64_t step = manifest->name.step;
    if (position_before(manifest_position(manifest), walk->seen) ||
        manifest->run.number >= search->restore.run.number)
        return true;
    follow_chain(walk, record);
    struct seen_run *run = past_note_run(&search->past, &manifest->run, manifest->placement);
    if (manifest->sequence == 0)
        return true;
    bool is_stale = is_sparse(manifest) && step > search->past.floor;
    if (manifest->part.end == manifest->part.total && !(is_stale && walk->lacks_front))
        past_note_update(&search->past, run, &manifest->name, step, step);
    return !is_stale || !search_wants_keys(search, run, step) || add_keys(walk, run, record, error);
}

/* Moves `*at` from the run's first record to the next run's. */
static bool read_run(struct walk *walk, const struct manifest *first, int64_t *at,
                     struct error *error)
{
    int64_t end;
    int64_t next;
    uint32_t hosts = first->placement.hosts;
    uint64_t ranks = hosts > 1 ? (first->placement.world_size + hosts - 1) / hosts : 1;
    if (!find_end_of_run(walk, first->run.number, *at, &end, error) ||
        !find_floor(walk, *at, end, &next, error))
        return false;
    next -= (int64_t)min_u64(walk->search->margin * ranks, (uint64_t)(next - *at));
    bool skips = next > *at;
    walk->has_skipped |= skips;
    *at = end;
    for (const struct partition_record *record;; next = record->offset + 1) {
        if (!read_before(walk, next, end, &record, error))
            return false;
        if (!record)
            return true;
        if (skips) {
            note_hole(walk, first->run.number, first->run.number, NULL);
            if (position_before(walk->seen, record->manifest.previous))
                walk->seen = record->manifest.previous;
            skips = false;
        }
        if (!take(walk, record, error))
            return false;
    }
}

/* No later record vouches that the last ones before `end` are the newest. */
static bool check_tail(struct walk *walk, int64_t end, struct error *error)
{
    struct position newest = walk->seen;
    uint64_t bytes = 0;
    int64_t count = 0;
    while (end > walk->extent.begin && count < MAX_LATE_RECORDS && bytes < LATE_BYTES) {
        int64_t window = count > 0 ? count : MIN_LATE_RECORDS;
        int64_t from = end - window > walk->extent.begin ? end - window : walk->extent.begin;
        const struct partition_record *record;
        for (int64_t at = from;; at = record->offset + 1) {
            if (!read_before(walk, at, end, &record, error))
                return false;
            if (!record)
                break;
            struct position position = manifest_position(&record->manifest);
            if (position.run < walk->search->restore.run.number &&
                position_before(newest, position))
                newest = position;
            bytes += record->frame_bytes;
        }
        count += window;
        end = from;
    }
    if (position_before(walk->seen, newest))
        note_hole(walk, walk->seen.run, newest.run, NULL);
    return true;
}

static bool read_runs(struct walk *walk, struct error *error)
{
    struct search *search = walk->search;
    uint64_t current = search->restore.run.number;
    int64_t at = walk->extent.begin;
    for (const struct partition_record *record;;) {
        if (!read_before(walk, at, walk->extent.end, &record, error))
            return false;
        if (!record)
            break;
        struct manifest first = record->manifest;
        if (first.run.number >= current) {
            /* Every rank sees an announcement, but not every rank the first update. */
            if (first.sequence > 0)
                break;
            follow_chain(walk, record);
            return true;
        }
        follow_chain(walk, record);
        past_note_run(&search->past, &first.run, first.placement);
        at = record->offset;
        if (!read_run(walk, &first, &at, error))
            return false;
    }
    if (walk->extent.begin > 0 && position_equal(walk->seen, (struct position){0}))
        note_missing(walk, current - 1, walk->extent.begin);
    return !walk->has_skipped || check_tail(walk, at, error);
}

/* A jump waits for the fetch under way, which the broker holds while it has nothing to give. */
static struct source with_short_fetches(struct source source)
{
    struct source_property *properties =
        alloc_zeroed(source.property_count + 1, sizeof *properties);
    properties[0] = (struct source_property){"fetch.wait.max.ms", "2"};
    for (size_t i = 0; i < source.property_count; i++)
        properties[i + 1] = source.properties[i];
    source.properties = properties;
    source.property_count++;
    return source;
}

bool search_topic(struct search *search, bool awaited, struct lane_end *end, struct error *error)
{
    bool is_whole = search->past.host == 0 && search->restore.hosts == 1;
    struct walk walk = {.search = search, .end = end};
    struct source source = with_short_fetches(*search->source);
    walk.partition = partition_open(&source, is_whole ? LANE_WHOLE : search->past.host, error);
    bool read = walk.partition && look_at_end(&walk, error) &&
                (!awaited || await_current_run(&walk, error)) && read_runs(&walk, error);
    partition_close(walk.partition);
    free((void *)source.properties);
    return read;
}
