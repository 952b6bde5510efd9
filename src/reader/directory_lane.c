/* A directory as a lane. It walks the chain of one look, and looks again from where it stands when
 * that runs out. A look reads only the manifests that are new to the lane.
 *
 * Anything wrong may be a listing that was stale or that raced with a writer. So it is a doubt at
 * first, and a failure only once fresh looks have shown the same for a while. */
#include <errno.h>
#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/thread.h"
#include "reader/directory_backlog.h"
#include "reader/directory_start.h"

#define KEPT_MANIFEST_BYTES (32 * MIB)
#define LOCAL_POLL (5 * MILLISECOND)
#define REMOTE_POLL (50 * MILLISECOND)
#define SLOWEST_POLL SECOND
#define LONGEST_SLEEP (50 * MILLISECOND)
#define LOCAL_DOUBT (100 * MILLISECOND)
#define REMOTE_DOUBT (10 * SECOND)
/* Two changes this close may leave a folder with one time, the longer where that is in seconds. */
#define FINE_TICK (20 * MILLISECOND)
#define COARSE_TICK (2 * SECOND)

enum {
    LOOKS_IN_DOUBT = 3,
    REST_PER_LOOK = 3 /* a long listing takes at most a quarter of the time */
};

enum outcome {
    OUTCOME_GIVEN,
    OUTCOME_NOTHING, /* the end, or a flag that is late */
    OUTCOME_DOUBT,
    OUTCOME_FAILED
};

struct doubt {
    unsigned looks; /* 0: there is none */
    uint64_t since;
    struct position at;
    uint64_t records_mark;
};

struct directory_reader {
    struct lane lane;
    const struct source *source;
    struct directory_start start;
    struct position at;    /* all up to here was given, or is not needed */
    struct position given; /* the last frame that was */
    struct catalogue catalogue;
    size_t next; /* in its chain */
    struct directory_backlog backlog;
    bool is_remote;
    uint64_t looked_at;
    uint64_t look_cost;
    uint64_t stamp; /* of the folders' times */
    uint64_t stamp_settles_at;
    struct doubt doubt;
    struct error failure; /* one that repeats */
};

static struct lane *open_lane(const struct source *source, uint32_t host,
                              const struct lane_start *start, struct error *error)
{
    struct directory_reader *reader = alloc_zeroed(1, sizeof *reader);
    struct layout *layout = &reader->catalogue.layout;
    if (host == LANE_WHOLE ? !layout_init(layout, source->location, error)
                           : !layout_init_host(layout, source->location, host, error)) {
        free(reader);
        return NULL;
    }
    reader->lane.backend = &directory_lane;
    reader->source = source;
    /* Hosts' lanes can be many, and are read side by side already. */
    reader->backlog = (struct directory_backlog){
        .catalogue = &reader->catalogue, .source = source, .may_use_thread = host == LANE_WHOLE};
    reader->at = reader->given = start->after;
    directory_start_init(&reader->start, start);
    return &reader->lane;
}

static void close_lane(struct lane *lane)
{
    struct directory_reader *reader = (struct directory_reader *)lane;
    directory_backlog_forget(&reader->backlog);
    catalogue_free(&reader->catalogue);
    free(reader);
}

static bool exists(struct lane *lane, uint64_t deadline, bool *found, struct error *error)
{
    struct directory_reader *reader = (struct directory_reader *)lane;
    (void)deadline;
    return file_exists(reader->catalogue.layout.top, ".", found, error);
}

/* Whether the last look still holds. Only a local folder's time can be trusted to tell. */
static bool is_unchanged(struct directory_reader *reader)
{
    const struct layout *layout = &reader->catalogue.layout;
    const char *folders[] = {layout->top, layout->runs, layout->records};
    uint64_t stamp = 0;
    bool is_coarse = true;
    if (reader->is_remote)
        return false;
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        uint64_t time = 0;
        struct error error;
        if (!file_changed_at(folders[i], ".", &time, &error) && error.os_code != ENOENT)
            return false;
        stamp = 31 * stamp + time;
        is_coarse &= time % SECOND == 0;
    }
    if (stamp != reader->stamp || reader->looked_at == 0)
        reader->stamp_settles_at = clock_steady() + (is_coarse ? COARSE_TICK : FINE_TICK);
    reader->stamp = stamp;
    return reader->looked_at >= reader->stamp_settles_at;
}

static bool look(struct directory_reader *reader, bool in_any_case, struct error *error)
{
    reader->look_cost = 0;
    if (is_unchanged(reader) && !in_any_case)
        return true;
    directory_backlog_forget(&reader->backlog);
    struct floors floors = reader->catalogue.floors;
    reader->catalogue.floors = (struct floors){0};
    struct catalogue_options options = {.after = reader->at,
                                        .floors = in_any_case ? NULL : &floors,
                                        .kept_bytes = KEPT_MANIFEST_BYTES,
                                        .with_gone = true,
                                        .interrupted = reader->source->interrupted,
                                        .interrupt_context = reader->source->interrupt_context};
    struct layout layout = reader->catalogue.layout;
    uint64_t began = clock_steady();
    bool existed = reader->catalogue.exists;
    catalogue_free(&reader->catalogue);
    reader->next = 0;
    reader->looked_at = 0;
    bool read = catalogue_read(&reader->catalogue, &layout, &options, error);
    floors_free(&floors);
    if (!read) {
        catalogue_free(&reader->catalogue);
        reader->catalogue.exists = reader->catalogue.has_undescribed = false;
        return false;
    }
    if (!existed)
        reader->is_remote = directory_is_remote(layout.top);
    reader->looked_at = began;
    reader->look_cost = clock_steady() - began;
    directory_start_pick(&reader->start, &reader->catalogue, &reader->lane.picked);
    return true;
}

static void release_announcement(struct held_update *held)
{
    free(held);
}

static enum outcome give(struct directory_reader *reader, size_t index, struct held_update **held,
                         struct error *error)
{
    const struct link *link = &reader->catalogue.chain.items[index];
    if (link->type == LINK_RUN) {
        *held = alloc_zeroed(1, sizeof **held);
        (*held)->manifest =
            catalogue_find_run(&reader->catalogue, link->position.run)->announcement;
        (*held)->release = release_announcement;
    } else {
        *held = directory_backlog_load(&reader->backlog, index, error);
    }
    if (!*held) {
        bool may_be_a_race = error->kind == ERROR_STALE || error->kind == ERROR_DAMAGED ||
                             error->kind == ERROR_SHAPE;
        return may_be_a_race ? OUTCOME_DOUBT : OUTCOME_FAILED;
    }
    (*held)->manifest.previous = reader->given;
    (*held)->manifest.gap = (struct gap){0};
    if (link->type == LINK_FRAME) {
        reader->given = link->position;
        reader->start.has_begun = true;
    }
    return OUTCOME_GIVEN;
}

static bool reaches(const struct directory_reader *reader, size_t index)
{
    const struct links *chain = &reader->catalogue.chain;
    return !position_before(reader->at, chain->items[index].previous) ||
           directory_start_forgives(&reader->start, chain, index);
}

/* `absent` is a frame that the reader needs and cannot have. */
static enum outcome stop_at(const struct directory_reader *reader, const struct link *absent,
                            struct error *error)
{
    const struct catalogue *catalogue = &reader->catalogue;
    size_t index = (size_t)(absent - catalogue->chain.items);
    if (!reaches(reader, index))
        catalogue_describe_hole(catalogue, index, error);
    else if (absent->type == LINK_UNFLAGGED)
        return OUTCOME_NOTHING;
    else
        error_set(error, ERROR_GAP, "%s/%s is missing", catalogue->layout.top,
                  frame_files_of(&absent->name).frame);
    return OUTCOME_DOUBT;
}

static enum outcome judge_end(const struct directory_reader *reader, const struct link *absent,
                              struct error *error)
{
    const struct catalogue *catalogue = &reader->catalogue;
    if (absent)
        return absent->is_fold ? stop_at(reader, absent, error) : OUTCOME_NOTHING;
    if (!catalogue->has_undescribed)
        return OUTCOME_NOTHING;
    error_set(error, ERROR_GAP, "%s/%s has no manifest, though a relay writes this directory",
              catalogue->layout.top, frame_files_of(&catalogue->undescribed).frame);
    return OUTCOME_DOUBT;
}

static enum outcome advance(struct directory_reader *reader, struct held_update **held,
                            struct error *error)
{
    const struct links *chain = &reader->catalogue.chain;
    const struct link *absent = NULL;
    for (size_t i = reader->next; i < chain->count; i++) {
        const struct link *link = &chain->items[i];
        bool is_needed = directory_start_needs(&reader->start, link);
        if (!position_before(reader->at, link->position))
            continue;
        /* One that nothing follows from was never committed: its writer died. */
        if (absent && position_before(link->previous, absent->position))
            absent = NULL;
        if (!link_bridges(link) && (absent || is_needed || !reaches(reader, i))) {
            absent = absent || !is_needed ? absent : link;
            continue;
        }
        if (absent)
            return stop_at(reader, absent, error);
        bool is_reached = reaches(reader, i);
        if (!is_reached || (gap_lies_ahead(&link->gap, link->position.run, reader->at) &&
                            !directory_start_forgives_gap(&reader->start, chain, i))) {
            catalogue_describe_hole(&reader->catalogue, i, error);
            return is_reached ? OUTCOME_FAILED : OUTCOME_DOUBT;
        }
        enum outcome outcome = OUTCOME_NOTHING;
        if (is_needed && (link->type == LINK_FRAME || link->type == LINK_RUN) &&
            (outcome = give(reader, i, held, error)) != OUTCOME_GIVEN)
            return outcome;
        reader->at = link->position;
        reader->next = i + 1;
        if (outcome == OUTCOME_GIVEN)
            return outcome;
    }
    return judge_end(reader, absent, error);
}

/* Counts one more fresh look that showed the doubt. */
static bool doubt_is_confirmed(struct directory_reader *reader)
{
    struct doubt *doubt = &reader->doubt;
    uint64_t mark = reader->catalogue.records.mark;
    if (doubt->looks == 0 || !position_equal(doubt->at, reader->at) || doubt->records_mark != mark)
        *doubt = (struct doubt){0, clock_steady(), reader->at, mark};
    return ++doubt->looks >= LOOKS_IN_DOUBT &&
           reader->looked_at >= doubt->since + (reader->is_remote ? REMOTE_DOUBT : LOCAL_DOUBT);
}

static bool rest(const struct directory_reader *reader, uint64_t at_most_until, struct error *error)
{
    const struct source *source = reader->source;
    uint64_t poll = max_u64(reader->is_remote ? REMOTE_POLL : LOCAL_POLL,
                            min_u64(REST_PER_LOOK * reader->look_cost, SLOWEST_POLL));
    uint64_t until = min_u64(clock_steady() + poll, at_most_until);
    for (uint64_t now = clock_steady(); now < until; now = clock_steady()) {
        if (source->interrupted && source->interrupted(source->interrupt_context))
            return failure(error, ERROR_INTERRUPTED, "the wait for %s was interrupted",
                           source->location);
        (void)nanosleep(
            &(struct timespec){.tv_nsec = (long)(1000 * min_u64(until - now, LONGEST_SLEEP))},
            NULL);
    }
    return true;
}

static bool fail(struct directory_reader *reader, struct error *error)
{
    if (error->kind == ERROR_SYSTEM || error->kind == ERROR_INTERRUPTED)
        return false;
    if (error->kind == ERROR_STALE)
        error->kind = ERROR_GAP;
    if (error->kind == ERROR_GAP)
        error_add_remedy(error, "load a later checkpoint, and follow from its step");
    reader->failure = *error;
    return false;
}

static bool next(struct lane *lane, uint64_t patience, uint64_t deadline, struct held_update **held,
                 struct error *error)
{
    struct directory_reader *reader = (struct directory_reader *)lane;
    uint64_t patient_until = 0;
    bool has_seen_end = false;
    *held = NULL;
    if (reader->failure.kind != ERROR_NONE) {
        *error = reader->failure;
        return false;
    }
    for (bool is_fresh = false;; is_fresh = true) {
        enum outcome outcome = advance(reader, held, error);
        uint64_t now = clock_steady();
        if (outcome != OUTCOME_DOUBT)
            reader->doubt.looks = 0;
        if (outcome == OUTCOME_GIVEN)
            return true;
        if (outcome == OUTCOME_FAILED ||
            (is_fresh && outcome == OUTCOME_DOUBT && doubt_is_confirmed(reader)))
            return fail(reader, error);
        if (is_fresh && outcome == OUTCOME_NOTHING && !has_seen_end) {
            has_seen_end = true;
            patient_until = min_u64(now + min_u64(patience, NO_DEADLINE - now), deadline);
        }
        uint64_t until = outcome == OUTCOME_DOUBT ? deadline : patient_until;
        if (is_fresh && now >= until) {
            if (outcome == OUTCOME_NOTHING)
                return true;
            error->kind = ERROR_TIMEOUT;
            return failure_in(error, "the listing may be stale");
        }
        if ((is_fresh && !rest(reader, until, error)) ||
            !look(reader, outcome == OUTCOME_DOUBT, error))
            return fail(reader, error);
    }
}

const struct lane_backend directory_lane = {
    .open = open_lane,
    .next = next,
    .exists = exists,
    .close = close_lane,
};
