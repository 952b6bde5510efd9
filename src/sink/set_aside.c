#include "sink/set_aside.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/crash_point.h"
#include "base/text.h"

#define MOVING_SUFFIX ".moving"

struct move {
    const struct layout *layout;
    uint64_t run;
    char aside[PATH_MAX];
    struct frame_listing frames;
};

/* Files go by name, and after a takeover that name may be the successor's. */
static bool check_not_overtaken(const struct move *move, struct error *error)
{
    uint64_t newest;
    return layout_newest_run(move->layout, &newest, error) &&
           (newest <= move->run ||
            failure(error, ERROR_STALE, "a newer run has begun in %s", move->layout->top));
}

/* A file that is not there has been moved already, or never existed. */
static bool move_file(const struct move *move, const char *from, const char *name,
                      const char *new_name, struct error *error)
{
    bool exists;
    if (!file_exists(from, name, &exists, error) || (exists && !check_not_overtaken(move, error)))
        return false;
    /* Mounts without rename each have an error of their own for it. */
    return !exists || file_rename(from, name, move->aside, new_name, error) ||
           (file_copy(from, name, move->aside, new_name, error) && directory_sync(move->aside, error) &&
            check_not_overtaken(move, error) && file_remove(from, name, error));
}

static const char *moving_flag(const struct frame_files *files, char out[FRAME_NAME_BYTES])
{
    text_format(out, FRAME_NAME_BYTES, "%s" MOVING_SUFFIX, files->frame);
    return out;
}

static bool take_flags(const struct move *move, struct error *error)
{
    const struct layout *layout = move->layout;
    /* Not the parents: if those are missing, the mount has gone. */
    if (!directory_make_in(layout->top, LAYOUT_SET_ASIDE, error) ||
        !directory_make_in(layout->set_aside, basename(move->aside), error))
        return false;
    for (size_t i = move->frames.count; i-- > 0;) {
        struct frame_files files = frame_files_of(&move->frames.frames[i].name);
        char moving[FRAME_NAME_BYTES];
        if (!move_file(move, layout->top, files.flag, moving_flag(&files, moving), error))
            return false;
        crash_point("set_aside.after_flag");
    }
    return directory_sync(move->aside, error) && directory_sync(layout->top, error);
}

static bool take_frames(const struct move *move, struct error *error)
{
    const struct layout *layout = move->layout;
    for (size_t i = move->frames.count; i-- > 0;) {
        struct frame_files files = frame_files_of(&move->frames.frames[i].name);
        if (!move_file(move, layout->manifests, files.manifest, files.manifest, error) ||
            !move_file(move, layout->top, files.frame, files.frame, error))
            return false;
        crash_point("set_aside.after_frame");
    }
    return directory_sync(move->aside, error) && directory_sync(layout->manifests, error) &&
           directory_sync(layout->top, error);
}

static bool restore_flags(const struct move *move, struct error *error)
{
    for (size_t i = 0; i < move->frames.count; i++) {
        struct frame_files files = frame_files_of(&move->frames.frames[i].name);
        char moving[FRAME_NAME_BYTES];
        if (!move_file(move, move->aside, moving_flag(&files, moving), files.flag, error))
            return false;
    }
    return true;
}

static bool carry_out(const struct move *move, struct error *error)
{
    return take_flags(move, error) && take_frames(move, error) && restore_flags(move, error) &&
           directory_sync(move->aside, error);
}

static bool begin_move(struct move *move, const struct layout *layout, uint64_t run,
                       struct error *error)
{
    char name[FRAME_NAME_BYTES];
    *move = (struct move){.layout = layout, .run = run};
    run_file_name(run, "", name);
    return path_join(move->aside, layout->set_aside, name, error);
}

static bool visit_moving_flag(const char *file, void *context, struct error *error)
{
    char name[FRAME_NAME_BYTES];
    struct listed_frame frame = {0};
    (void)error;
    if (text_without_suffix(name, sizeof name, file, MOVING_SUFFIX) &&
        frame_name_parse(name, &frame.name))
        frame_listing_add(context, frame);
    return true;
}

/* The sync also covers a move that failed only at its own last one. */
static bool finish_earlier_move(struct move *move, struct error *error)
{
    bool finished =
        directory_list(move->aside, visit_moving_flag, &move->frames, error)
            ? (move->frames.count > 0 ? carry_out(move, error) : directory_sync(move->aside, error))
            : error->os_code == ENOENT;
    frame_listing_free(&move->frames);
    return finished;
}

static bool must_go(const struct layout *layout, const struct set_aside_request *request,
                    const struct listed_frame *frame, bool *goes, struct error *error)
{
    struct manifest manifest;
    bool described;
    *goes = false;
    if (!(request->kinds & 1U << frame->name.kind) ||
        !(frame->flagged || request->reach == REACH_ALL))
        return true;
    if (!layout_read_manifest(layout->manifests, frame_files_of(&frame->name).manifest, &manifest,
                              &described, error))
        return false;
    *goes = described ? manifest.run.number < request->run : request->reach != REACH_DESCRIBED;
    return true;
}

bool set_aside_frames(const struct layout *layout, const struct set_aside_request *request,
                      size_t *moved, struct error *error)
{
    struct move move;
    struct frame_listing *listing = &move.frames;
    bool ok = begin_move(&move, layout, request->run, error) && finish_earlier_move(&move, error) &&
              layout_list_frames(layout->top, request->first_step, listing, error);
    *moved = 0;
    for (size_t i = 0; ok && i < listing->count; i++) {
        bool goes;
        ok = must_go(layout, request, &listing->frames[i], &goes, error);
        if (goes)
            listing->frames[(*moved)++] = listing->frames[i];
    }
    listing->count = *moved;
    ok = ok && (*moved == 0 || carry_out(&move, error));
    frame_listing_free(listing);
    return ok;
}

bool set_aside_frame(const struct layout *layout, uint64_t run, const struct frame_name *name,
                     struct error *error)
{
    struct move move;
    struct listed_frame frame = {.name = *name};
    if (!begin_move(&move, layout, run, error))
        return false;
    move.frames = (struct frame_listing){.frames = &frame, .count = 1};
    return carry_out(&move, error);
}
