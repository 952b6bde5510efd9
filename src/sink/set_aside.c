#include "sink/set_aside.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/crash_point.h"

#define COPY_BYTES (256 * KIB)

static bool copy_content(const struct file *from, const struct file *to, struct error *error)
{
    uint64_t size;
    uint8_t *buffer = alloc_checked(malloc(COPY_BYTES));
    bool copied = file_size(from, &size, error);
    for (uint64_t done = 0; copied && done < size; done += COPY_BYTES) {
        size_t piece = min_u64(size - done, COPY_BYTES);
        copied = file_read(from, buffer, piece, done, error) &&
                 file_write(to, buffer, piece, done, error);
    }
    free(buffer);
    return copied;
}

static bool copy_file(const char *from, const char *to, const char *name, struct error *error)
{
    struct file source;
    struct file copy = FILE_CLOSED;
    bool copied = file_open(&source, from, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK, error) &&
                  file_open(&copy, to, name, O_WRONLY | O_CREAT | O_TRUNC, error) &&
                  copy_content(&source, &copy, error) && file_sync(&copy, error) &&
                  file_close(&copy, error) && directory_sync(to, error);
    file_abandon(&source);
    file_abandon(&copy);
    return copied;
}

/* A file that is not there has been moved already, or never existed. */
static bool move_file(const char *from, const char *to, const char *name, struct error *error)
{
    bool exists;
    if (!file_exists(from, name, &exists, error))
        return false;
    /* Mounts without rename each have an error of their own for it. */
    return !exists || file_rename(from, name, to, name, error) ||
           (copy_file(from, to, name, error) && file_remove(from, name, error));
}

/* Not its parents: if those are missing, the mount has gone. */
static bool make_aside(const struct layout *layout, const char *aside, struct error *error)
{
    return directory_make_in(layout->top, LAYOUT_SET_ASIDE, error) &&
           directory_make_in(layout->set_aside, basename(aside), error);
}

static bool move_frames(const struct layout *layout, const char *aside,
                        const struct frame_listing *listing, struct error *error)
{
    if (!make_aside(layout, aside, error))
        return false;
    for (size_t i = listing->count; i-- > 0;) {
        if (!move_file(layout->top, aside, frame_files_of(&listing->frames[i].name).flag, error))
            return false;
        crash_point("set_aside.after_flag");
    }
    if (!directory_sync(aside, error) || !directory_sync(layout->top, error))
        return false;
    for (size_t i = listing->count; i-- > 0;) {
        struct frame_files files = frame_files_of(&listing->frames[i].name);
        /* The frame goes last: while it is listed, a repeat finishes the job. */
        if (!move_file(layout->manifests, aside, files.manifest, error) ||
            !move_file(layout->top, aside, files.frame, error))
            return false;
        crash_point("set_aside.after_frame");
    }
    return directory_sync(aside, error) && directory_sync(layout->manifests, error) &&
           directory_sync(layout->top, error);
}

static bool aside_path(const struct layout *layout, uint64_t run, char out[PATH_MAX],
                       struct error *error)
{
    char name[FRAME_NAME_BYTES];
    run_file_name(run, "", name);
    return path_join(out, layout->set_aside, name, error);
}

static bool must_go(const struct layout *layout, const char *aside,
                    const struct set_aside_request *request, const struct listed_frame *frame,
                    bool *goes, struct error *error)
{
    struct frame_files files = frame_files_of(&frame->name);
    struct manifest manifest;
    bool described;
    *goes = false;
    if (!(request->kinds & 1U << frame->name.kind))
        return true;
    if (!layout_read_manifest(layout->manifests, files.manifest, &manifest, &described, error))
        return false;
    if (described && manifest.run.number == request->run)
        return true;
    *goes = frame->flagged || request->unflagged_too;
    return *goes || file_exists(aside, files.flag, goes, error);
}

bool set_aside_frames(const struct layout *layout, const struct set_aside_request *request,
                      size_t *moved, struct error *error)
{
    char aside[PATH_MAX];
    struct frame_listing listing = {0};
    bool ok = aside_path(layout, request->run, aside, error) &&
              layout_list_frames(layout->top, request->first_step, &listing, error);
    *moved = 0;
    for (size_t i = 0; ok && i < listing.count; i++) {
        bool goes;
        ok = must_go(layout, aside, request, &listing.frames[i], &goes, error);
        if (goes)
            listing.frames[(*moved)++] = listing.frames[i];
    }
    listing.count = *moved;
    ok = ok && (*moved == 0 || move_frames(layout, aside, &listing, error));
    frame_listing_free(&listing);
    return ok;
}

bool set_aside_frame(const struct layout *layout, uint64_t run, const struct frame_name *name,
                     struct error *error)
{
    char aside[PATH_MAX];
    struct listed_frame frame = {.name = *name};
    return aside_path(layout, run, aside, error) &&
           move_frames(layout, aside, &(struct frame_listing){.frames = &frame, .count = 1}, error);
}
