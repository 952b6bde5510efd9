/* A directory is searched along its catalogue's chain, with the set-aside frames in their places.
 * Only sparse frames above the floor are opened, and a first look reads no manifests far below. */
#include <errno.h>
#include <inttypes.h>

#include "reader/directory_frame.h"
#include "repair/search.h"

struct walk {
    struct search *search;
    struct catalogue catalogue;
    struct position seen;
    size_t next_aside;
    bool next_fold_is_stale; /* whatever its run */
    int64_t lowest_listed;   /* frames of lower steps were passed over; 0 if none was */
    bool is_past_front;      /* a frame at the top has been met */
};

static const struct catalogue_run *newest_run(const struct catalogue *catalogue)
{
    return catalogue->run_count > 0 ? &catalogue->runs[catalogue->run_count - 1] : NULL;
}

/* The lowest of the ranks' last sparse steps at or below the floor, or 0 if one has none. */
static int64_t lowest_needed(const struct frame_listing *listing, int64_t floor)
{
    int64_t lowest = INT64_MAX;
    int64_t last = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const struct listed_frame *frame = &listing->frames[i];
        if (frame->name.kind != KIND_SPARSE)
            continue;
        if (frame->flagged && frame->name.step <= floor)
            last = frame->name.step;
        if (i + 1 < listing->count && frame_strand_compare(&frame->name, &frame[1].name) == 0)
            continue;
        lowest = last < lowest ? last : lowest;
        last = 0;
    }
    return lowest < INT64_MAX ? lowest : 0;
}

/* A folder that cannot be listed fails the look that follows. */
static void choose_floors(struct walk *walk, const struct layout *layout, struct floors *floors)
{
    struct frame_listing listing;
    struct error ignored;
    if (layout_list_strands(layout->top, NULL, &listing, &ignored) &&
        layout_newest_run(layout, &floors->run, &ignored))
        walk->lowest_listed = lowest_needed(&listing, walk->search->past.floor);
    for (size_t i = 0; i < listing.count; i++) {
        const struct frame_name *name = &listing.frames[i].name;
        const struct frame_name *next = i + 1 < listing.count ? &listing.frames[i + 1].name : NULL;
        if (name->step < walk->lowest_listed &&
            (!next || frame_strand_compare(name, next) != 0 || next->step >= walk->lowest_listed))
            floors_add(floors, name);
    }
    if (floors->count == 0)
        walk->lowest_listed = 0;
    frame_listing_free(&listing);
}

static bool read_catalogue(struct walk *walk, bool awaited, struct lane_end *end,
                           struct error *error)
{
    struct search *search = walk->search;
    const struct source *source = search->source;
    uint64_t deadline = search_deadline(search);
    struct layout layout;
    if (!(search->past.host == LANE_WHOLE
              ? layout_init(&layout, source->location, error)
              : layout_init_host(&layout, source->location, search->past.host, error)))
        return false;
    for (uint64_t newest = 0; awaited; search_pause()) {
        if (!layout_newest_run(&layout, &newest, error) && error->os_code != ENOENT)
            return false;
        if (newest >= search->restore.run.number)
            break;
        if (!search_may_wait_for_host(search, deadline, error))
            return false;
    }
    struct floors floors = {0};
    if (search->margin == 1)
        choose_floors(walk, &layout, &floors);
    struct catalogue_options options = {.floors = &floors,
                                        .with_set_aside = true,
                                        .with_gone = walk->lowest_listed == 0,
                                        .interrupted = source->interrupted,
                                        .interrupt_context = source->interrupt_context};
    bool read = catalogue_read(&walk->catalogue, &layout, &options, error);
    floors_free(&floors);
    if (!read)
        return false;
    const struct catalogue_run *newest = newest_run(&walk->catalogue);
    if (newest) {
        const struct manifest *announcement = &newest->announcement;
        *end = (struct lane_end){announcement->run.number, announcement->origin.journal};
        search_meet_current_run(search, &announcement->run);
    }
    bool is_current = newest && end->run == search->restore.run.number;
    if ((awaited && end->run < search->restore.run.number) || (is_current && !newest->is_clear))
        return failure(error, ERROR_STALE, "run %" PRIu64 " is still setting frames aside in %s",
                       search->restore.run.number, layout.top);
    return true;
}

static void note_reach(struct seen_run *run, int64_t step)
{
    if (step > run->reached_step)
        run->reached_step = step;
}

static void note_runs(struct walk *walk)
{
    const struct catalogue *catalogue = &walk->catalogue;
    struct past *past = &walk->search->past;
    if (catalogue->foreign_step != NO_STEP)
        note_reach(past_note_run(past, &(struct run){0}, UNSHARDED), catalogue->foreign_step);
    for (size_t i = 0; i < catalogue->run_count; i++) {
        const struct manifest *announcement = &catalogue->runs[i].announcement;
        if (announcement->run.number < walk->search->restore.run.number)
            note_reach(past_note_run(past, &announcement->run, announcement->placement),
                       catalogue->runs[i].reached_step);
    }
}

static bool add_keys(struct walk *walk, const struct link *link, struct error *error)
{
    struct search *search = walk->search;
    struct held_update *held = directory_frame_load(&walk->catalogue, link, search->source, error);
    if (!held)
        return false;
    bool added = key_set_add(search->keys, &held->update, link->position.run, error);
    held->release(held);
    return added;
}

static bool take_frame(struct walk *walk, struct seen_run *run, const struct link *link,
                       struct error *error)
{
    struct search *search = walk->search;
    past_note_update(&search->past, run, &link->name, link->first_step, link->last_step);
    if (link->name.kind != KIND_SPARSE || !search_wants_keys(search, run, link->last_step))
        return true;
    return add_keys(walk, link, error) ||
           search_note_unreadable(search, run, link->first_step, link->last_step, error);
}

static bool take_set_aside(struct walk *walk, struct position through, struct error *error)
{
    const struct links *aside = &walk->catalogue.set_aside;
    for (; walk->next_aside < aside->count; walk->next_aside++) {
        const struct link *link = &aside->items[walk->next_aside];
        if (position_before(through, link->position))
            break;
        struct seen_run *run = past_find_run(&walk->search->past, link->position.run);
        if (run && !take_frame(walk, run, link, error))
            return false;
    }
    return true;
}

static void note_deleted(struct error *cause, const struct walk *walk)
{
    error_set(cause, ERROR_GAP, "frames were deleted from %s", walk->catalogue.layout.top);
}

/* The manifests of deleted frames make a hole narrower than the catalogue's. */
static void follow_chain(struct walk *walk, const struct link *link)
{
    struct past *past = &walk->search->past;
    struct error cause;
    if ((link->follows_hole || link->type == LINK_GONE) &&
        position_before(walk->seen, link->previous)) {
        bool is_unread = walk->lowest_listed > 0;
        /* How the runs before the listed frames end tells only which run saved the checkpoint. */
        bool is_moot = is_unread && !walk->is_past_front && link->type == LINK_RUN &&
                       link->last_step <= past->floor && walk->search->restore.run.start_run != 0;
        note_deleted(&cause, walk);
        if (!is_moot)
            past_note_hole(past, past->host, walk->seen.run, link->previous.run,
                           is_unread ? NULL : &cause);
    }
    /* A gap that a run's first update tells of may begin in the run before. */
    if (search_describe_gap(&link->gap, &cause))
        past_note_hole(past, past->host, link->previous.run, link->position.run, &cause);
    if (position_before(walk->seen, link->position))
        walk->seen = link->position;
}

static bool take(struct walk *walk, struct seen_run *run, const struct link *link,
                 struct error *error)
{
    struct past *past = &walk->search->past;
    struct error cause;
    switch (link->type) {
    case LINK_FRAME:
        walk->is_past_front = true;
        walk->next_fold_is_stale &= link->name.kind != KIND_SPARSE || !link->is_fold;
        return take_frame(walk, run, link, error);
    case LINK_FOLDED:
        run->has_sparse = true;
        walk->next_fold_is_stale |= link->last_step > past->floor;
        break;
    case LINK_SET_ASIDE:
        error_set(&cause, ERROR_GAP, "the frames that were set aside in %s have been deleted",
                  walk->catalogue.layout.top);
        if (link->has_expired)
            past_note_loss(past, run, link->first_step, link->last_step, &cause);
        break;
    case LINK_GONE:
        if (walk->lowest_listed > 0) {
            run->has_unread |= link->last_step > past->floor;
            break;
        }
        past_note_update(past, run, &link->name, link->first_step, link->last_step);
        note_deleted(&cause, walk);
        if (link->name.kind == KIND_SPARSE)
            past_note_loss(past, run, link->first_step, link->last_step, &cause);
        break;
    default:
        break;
    }
    return true;
}

static bool read_chain(struct walk *walk, struct error *error)
{
    const struct links *chain = &walk->catalogue.chain;
    struct position begun = {walk->search->restore.run.number, 0};
    for (const struct link *link = chain->items; link < chain->items + chain->count; link++) {
        if (link->type == LINK_UNFLAGGED)
            continue;
        if (position_before(begun, link->position)) {
            bool is_sparse_fold =
                link->type == LINK_FRAME && link->is_fold && link->name.kind == KIND_SPARSE;
            if (is_sparse_fold && walk->next_fold_is_stale)
                return take_set_aside(walk, begun, error) && add_keys(walk, link, error);
            continue;
        }
        if (!take_set_aside(walk, link->previous, error))
            return false;
        follow_chain(walk, link);
        struct seen_run *run = past_find_run(&walk->search->past, link->position.run);
        if (!take_set_aside(walk, link->position, error) || (run && !take(walk, run, link, error)))
            return false;
    }
    return take_set_aside(walk, begun, error);
}

bool search_directory(struct search *search, bool awaited, struct lane_end *end,
                      struct error *error)
{
    struct walk walk = {.search = search};
    bool read = read_catalogue(&walk, awaited, end, error);
    if (read) {
        note_runs(&walk);
        read = read_chain(&walk, error);
    }
    catalogue_free(&walk.catalogue);
    return read;
}
