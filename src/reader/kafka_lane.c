/* The lane of a Kafka partition. It finds its place by position, never by a stored offset, and
 * finds it again whenever the topic is not what it was. A gap is reported only after such a second
 * look, since a topic that was made anew may go on without a loss. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "format/parts.h"
#include "reader/kafka_chain.h"
#include "reader/kafka_search.h"
#include "reader/pool.h"
#include "reader/source.h"

#define ABSENCE_POLL (100 * MILLISECOND)

enum {
    /* An easyrec header has 12 bytes and 8 for each entry, so this aligns the first keys. */
    EASYREC_SHIFT = 4
};

struct topic_lane {
    struct lane lane;
    const struct source *source;
    struct partition *partition;
    struct kafka_chain chain;
    struct kafka_search *search; /* while one is under way */
    bool is_placed;
    bool looked_again;    /* since the last update that was given */
    int64_t offset;       /* of the next record; -1 until it is first placed */
    struct parts *parts;  /* of the update that is coming in */
    struct error failure; /* one that repeats */
};

struct topic_update {
    struct held_update held;
    uint8_t *memory; /* a whole frame, with `held.update` decoded from it; or else: */
    struct parts *parts;
};

static struct lane *open_lane(const struct source *source, uint32_t host,
                              const struct lane_start *start, struct error *error)
{
    struct partition *partition = partition_open(source, host, error);
    if (!partition)
        return NULL;
    struct topic_lane *lane = alloc_zeroed(1, sizeof *lane);
    lane->lane.backend = &kafka_lane;
    lane->source = source;
    lane->partition = partition;
    lane->offset = -1;
    kafka_chain_init(&lane->chain, start, host);
    return &lane->lane;
}

static void drop_parts(struct topic_lane *lane)
{
    parts_free(lane->parts);
    lane->parts = NULL;
}

static void lose_place(struct topic_lane *lane)
{
    drop_parts(lane);
    kafka_search_free(lane->search);
    lane->search = NULL;
    lane->is_placed = lane->chain.is_anchored = false;
}

static void close_lane(struct lane *base)
{
    struct topic_lane *lane = (struct topic_lane *)base;
    lose_place(lane);
    partition_close(lane->partition);
    free(lane);
}

static bool refuse_extent(const struct topic_lane *lane, const char *why, struct error *error)
{
    error_set(error, ERROR_GAP, "%s", why);
    partition_add_context(lane->partition, -1, error);
    return kafka_chain_add_remedy(error);
}

/* What can be told from the offsets alone. All else waits for a record and its `previous`. */
static bool check_extent(const struct topic_lane *lane, struct partition_extent extent,
                         struct error *error)
{
    static const char expired[] = "its retention has removed updates that were not read";
    const struct kafka_chain *chain = &lane->chain;
    if (chain->last.run == 0 && chain->last.sequence > 0) {
        if (chain->last.sequence > (uint64_t)extent.end)
            return refuse_extent(lane, "it ends before the position, so it was made anew", error);
        return chain->last.sequence >= (uint64_t)extent.begin ||
               refuse_extent(lane, expired, error);
    }
    if (extent.begin < extent.end || (chain->start.from_oldest && !chain->has_given))
        return true;
    bool needs_all = chain->last.run == 0 && chain->start.after_step == NO_STEP;
    int64_t first_needed = needs_all ? 0 : lane->offset;
    return first_needed < 0 || first_needed >= extent.begin || refuse_extent(lane, expired, error);
}

static bool begin_placing(struct topic_lane *lane, uint64_t deadline, struct error *error)
{
    struct kafka_chain *chain = &lane->chain;
    struct partition_extent extent;
    if (!partition_extent(lane->partition, deadline, &extent, error))
        return false;
    if (!extent.exists)
        return true;
    if (!check_extent(lane, extent, error))
        return false;
    chain->beginning_expired = extent.begin > 0;
    if (chain->last.run == 0 && (chain->last.sequence > 0 || chain->start.after_step == NO_STEP)) {
        lane->offset = chain->last.sequence > 0 ? (int64_t)chain->last.sequence : extent.begin;
        lane->is_placed = true;
    } else {
        lane->search = kafka_search_create(lane->partition, extent);
    }
    return true;
}

/* It leaves the lane without a place if the partition does not exist. */
static bool place(struct topic_lane *lane, uint64_t deadline, struct error *error)
{
    if (!lane->search && !begin_placing(lane, deadline, error))
        return false;
    if (!lane->search)
        return true;
    struct lane_start start = lane->chain.start;
    struct search_result found;
    start.after = lane->chain.last;
    if (!kafka_search_run(lane->search, &start, deadline, &found, error))
        return false;
    lose_place(lane);
    lane->is_placed = true;
    lane->offset = found.offset;
    if (found.before.run.number != 0 || found.before.sequence != 0)
        kafka_chain_anchor(&lane->chain, &found.before);
    return true;
}

static void release(struct held_update *held)
{
    struct topic_update *update = (struct topic_update *)held;
    if (update->memory)
        update_free(&held->update);
    pool_give(update->memory);
    parts_free(update->parts);
    free(update);
}

static struct held_update *give(struct topic_lane *lane, const struct manifest *manifest,
                                struct topic_update content)
{
    struct topic_update *update = alloc_zeroed(1, sizeof *update);
    *update = content;
    update->held.manifest = *manifest;
    update->held.release = release;
    kafka_chain_give(&lane->chain, manifest);
    lane->looked_again = false;
    return &update->held;
}

static bool take_whole(struct topic_lane *lane, const struct partition_record *record,
                       struct held_update **held, struct error *error)
{
    size_t shift = record->manifest.name.format->id == FORMAT_EASYREC ? EASYREC_SHIFT : 0;
    struct topic_update whole = {.memory = pool_take(shift + record->frame_bytes, error)};
    if (!whole.memory || !partition_decode(lane->partition, record, whole.memory + shift,
                                           &whole.held.update, error)) {
        pool_give(whole.memory);
        return false;
    }
    *held = give(lane, &record->manifest, whole);
    return true;
}

static bool take_part(struct topic_lane *lane, const struct partition_record *record,
                      struct held_update **held, struct error *error)
{
    struct update part;
    if (!partition_decode(lane->partition, record, NULL, &part, error))
        return false;
    bool added = parts_add(lane->parts, &record->manifest, &part, error);
    update_free(&part);
    if (!added) {
        partition_add_context(lane->partition, record->offset, error);
        lose_place(lane);
        return error->kind == ERROR_GAP && kafka_chain_add_remedy(error);
    }
    const struct update *whole = parts_result(lane->parts);
    if (whole) {
        *held = give(lane, parts_manifest(lane->parts),
                     (struct topic_update){.held.update = *whole, .parts = lane->parts});
        lane->parts = NULL;
    }
    return true;
}

static bool came_late(const struct parts *parts, const struct manifest *manifest)
{
    struct position coming = manifest_position(parts_manifest(parts));
    struct position position = manifest_position(manifest);
    return position_before(position, coming) ||
           (position_equal(position, coming) && manifest->part.first > 0);
}

static bool take_record(struct topic_lane *lane, const struct partition_record *record,
                        struct held_update **held, struct error *error)
{
    const struct manifest *manifest = &record->manifest;
    bool is_needed;
    if (lane->parts && manifest->sequence > 0 && parts_accept(lane->parts, manifest))
        return take_part(lane, record, held, error);
    if (lane->parts && came_late(lane->parts, manifest))
        return true;
    if (!kafka_chain_judge(&lane->chain, manifest, &is_needed, error)) {
        partition_add_context(lane->partition, record->offset, error);
        return false;
    }
    /* The chain has shown that the sink gave up on an update that it had begun. */
    drop_parts(lane);
    if (!is_needed)
        return true;
    if (manifest->sequence == 0) {
        *held = give(lane, manifest, (struct topic_update){0});
        return true;
    }
    if (manifest->part.end == manifest->part.total)
        return take_whole(lane, record, held, error);
    lane->parts = parts_create(manifest, PARTS_USUAL_MAX_BYTES);
    parts_use_memory(lane->parts, pool_take, pool_give);
    return take_part(lane, record, held, error);
}

/* Takes one record, or finds that there is none. */
static bool advance(struct topic_lane *lane, uint64_t patience, uint64_t deadline,
                    struct held_update **held, bool *at_end, struct error *error)
{
    const struct partition_record *record = NULL;
    if (!lane->is_placed && !place(lane, deadline, error))
        return false;
    if (!lane->is_placed) {
        *at_end = true;
        usleep((useconds_t)min_u64(patience, ABSENCE_POLL));
        return true;
    }
    if (!partition_read(lane->partition, lane->offset, patience, deadline, &record, error))
        return false;
    *at_end = !record;
    if (!record)
        return true;
    if (!take_record(lane, record, held, error))
        return false;
    lane->offset = record->offset + 1;
    return true;
}

static bool await_update(struct topic_lane *lane, uint64_t patience, uint64_t deadline,
                         struct held_update **held, struct error *error)
{
    uint64_t end_seen_at = 0;
    for (uint64_t left = patience;;) {
        bool at_end = false;
        uint64_t began = clock_steady();
        if (!advance(lane, left, deadline, held, &at_end, error)) {
            if (error->kind != ERROR_STALE && (error->kind != ERROR_GAP || lane->looked_again))
                return false;
            lane->looked_again |= error->kind == ERROR_GAP;
            lose_place(lane);
        }
        uint64_t now = clock_steady();
        if (at_end && end_seen_at == 0)
            end_seen_at = began;
        if (end_seen_at != 0)
            left = patience - min_u64(patience, now - end_seen_at);
        if (*held || (at_end && left == 0))
            return true;
        if (!source_may_go_on(lane->source, error))
            return false;
        if (!at_end && now >= deadline) {
            error_set(error, ERROR_TIMEOUT, "no whole new update has been read yet");
            partition_add_context(lane->partition, lane->offset, error);
            return false;
        }
    }
}

static bool may_pass(enum error_kind kind)
{
    return kind == ERROR_TIMEOUT || kind == ERROR_INTERRUPTED || kind == ERROR_SYSTEM ||
           kind == ERROR_DENIED;
}

static bool next(struct lane *base, uint64_t patience, uint64_t deadline, struct held_update **held,
                 struct error *error)
{
    struct topic_lane *lane = (struct topic_lane *)base;
    *held = NULL;
    if (lane->failure.kind != ERROR_NONE) {
        *error = lane->failure;
        return false;
    }
    bool ok = await_update(lane, patience, deadline, held, error);
    base->picked = lane->chain.picked;
    if (!ok && !may_pass(error->kind))
        lane->failure = *error;
    return ok;
}

static bool exists(struct lane *base, uint64_t deadline, bool *found, struct error *error)
{
    struct topic_lane *lane = (struct topic_lane *)base;
    struct partition_extent extent = {.exists = true};
    bool ok = lane->offset >= 0 || partition_extent(lane->partition, deadline, &extent, error);
    *found = extent.exists;
    return ok;
}

const struct lane_backend kafka_lane = {
    .open = open_lane,
    .next = next,
    .exists = exists,
    .close = close_lane,
};
