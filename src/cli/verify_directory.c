#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checksum.h"
#include "cli/frame_file.h"
#include "cli/verify.h"
#include "directory/layout.h"

/* One update in the chain of positions that its manifests form. */
struct chain_link {
    struct position position;
    struct position previous;
    struct frame_name name;
    bool is_set_aside;
};

struct check {
    struct layout layout;
    struct findings *findings;
    struct bytes links;
    uint64_t undescribed;
};

static void add_link(struct check *check, const struct manifest *manifest, bool is_set_aside)
{
    struct chain_link link = {manifest_position(manifest), manifest->previous, manifest->name,
                              is_set_aside};
    memcpy(alloc_checked(bytes_extend(&check->links, sizeof link)), &link, sizeof link);
}

static bool check_flag(const char *directory, const struct frame_files *files, struct error *error)
{
    struct bytes flag = {0};
    bool sound =
        file_load(directory, files->flag, FRAME_NAME_BYTES, &flag, error) &&
        ((flag.size == strlen(files->frame) && memcmp(flag.data, files->frame, flag.size) == 0) ||
         failure(error, ERROR_DAMAGED, "its flag does not hold its name"));
    bytes_free(&flag);
    return sound;
}

static bool check_content(const struct frame_file *file, const struct frame_name *name,
                          const struct manifest *manifest, struct error *error)
{
    if (file->update.kind != name->kind || file->update.step != name->step)
        return failure(error, ERROR_DAMAGED, "its header says %s step %" PRId64,
                       kind_name(file->update.kind), file->update.step);
    if (manifest && file->size != manifest->frame_bytes)
        return failure(error, ERROR_DAMAGED,
                       "it has %" PRIu64 " bytes, but %" PRIu64 " were written", file->size,
                       manifest->frame_bytes);
    if (manifest && checksum_of(file->data, file->size, 0) != manifest->frame_checksum)
        return failure(error, ERROR_DAMAGED, "bytes 0 to %" PRIu64 " fail their checksum",
                       file->size);
    return true;
}

static bool read_manifest(struct check *check, const struct frame_files *files,
                          struct manifest *manifest, bool *found, struct error *error)
{
    bool exists;
    if (!layout_read_manifest(check->layout.manifests, files->manifest, manifest, found, error) ||
        !file_exists(check->layout.manifests, files->manifest, &exists, error))
        return false;
    if (!exists) {
        check->undescribed++;
    } else if (!*found) {
        report_fault(check->findings, "%s/%s is not a manifest", check->layout.manifests,
                     files->manifest);
    } else {
        add_link(check, manifest, false);
        if (manifest->gap.reason != GAP_NONE)
            report_note("before %s, the sink never got sequence %" PRIu64 " to %" PRIu64 " (%s)",
                        files->frame, manifest->gap.first_sequence, manifest->gap.last_sequence,
                        gap_reason_name(manifest->gap.reason));
    }
    return true;
}

static bool check_frame(struct check *check, const struct listed_frame *frame, struct error *error)
{
    struct frame_files files = frame_files_of(&frame->name);
    struct manifest manifest;
    struct frame_file file;
    struct error fault;
    char path[PATH_MAX];
    bool described;
    if (!path_join(path, check->layout.top, files.frame, error))
        return false;
    if (!frame->flagged) {
        report_note("%s has no flag, so readers pass over it", path);
        return true;
    }
    if (!read_manifest(check, &files, &manifest, &described, error))
        return false;
    if (frame_file_open(&file, path, &(struct frame_layout){0}, &fault) &&
        check_content(&file, &frame->name, described ? &manifest : NULL, &fault) &&
        check_flag(check->layout.top, &files, &fault))
        count_update(check->findings, file.size);
    else
        report_fault(check->findings, "%s: %s", path, fault.text);
    frame_file_close(&file);
    return true;
}

static bool visit_set_aside(const char *run, void *context, struct error *error)
{
    struct check *check = context;
    struct frame_listing listing = {0};
    char folder[PATH_MAX];
    bool ok = path_join(folder, check->layout.set_aside, run, error) &&
              layout_list_frames(folder, 0, &listing, error);
    for (size_t i = 0; ok && i < listing.count; i++) {
        struct manifest manifest;
        bool found;
        ok = layout_read_manifest(folder, frame_files_of(&listing.frames[i].name).manifest,
                                  &manifest, &found, error);
        if (found)
            add_link(check, &manifest, true);
    }
    frame_listing_free(&listing);
    return ok;
}

static int by_position(const void *left, const void *right)
{
    struct position a = ((const struct chain_link *)left)->position;
    struct position b = ((const struct chain_link *)right)->position;
    return position_before(b, a) - position_before(a, b);
}

/* A run's first update may follow one that it set aside, in a folder that was cleared away since.
 */
static bool follows_cleared_frames(const struct check *check, const struct chain_link *link)
{
    char folder[FRAME_NAME_BYTES];
    struct error unknown;
    bool exists;
    run_file_name(link->position.run, "", folder);
    return link->previous.run != link->position.run &&
           file_exists(check->layout.set_aside, folder, &exists, &unknown) && !exists;
}

/* What is older than the oldest frame may have been cleared away too, and is not missed. */
static void check_chain(struct check *check)
{
    struct chain_link *links = (struct chain_link *)check->links.data;
    size_t count = check->links.size / sizeof *links;
    bool has_begun = false;
    if (count == 0)
        return;
    qsort(links, count, sizeof *links, by_position);
    for (size_t i = 0; i < count; i++) {
        const struct chain_link *link = &links[i];
        if (has_begun && position_before(links[i - 1].position, link->previous) &&
            !follows_cleared_frames(check, link))
            report_fault(
                check->findings,
                "the update before %s%s in %s (run %" PRIu64 ", sequence %" PRIu64 ") is missing",
                link->is_set_aside ? "the set-aside " : "", frame_files_of(&link->name).frame,
                check->layout.top, link->previous.run, link->previous.sequence);
        has_begun |= !link->is_set_aside;
    }
}

bool verify_directory(const char *path, struct findings *findings, struct error *error)
{
    struct check check = {.findings = findings};
    struct frame_listing listing = {0};
    bool ok =
        layout_init(&check.layout, path, error) && layout_list_frames(path, 0, &listing, error);
    for (size_t i = 0; ok && i < listing.count; i++)
        ok = check_frame(&check, &listing.frames[i], error);
    ok = ok && (directory_list(check.layout.set_aside, visit_set_aside, &check, error) ||
                error->os_code == ENOENT);
    if (ok)
        check_chain(&check);
    if (check.undescribed > 0)
        report_note("%" PRIu64 " frames have no manifest, as when EasyRec wrote them, so only "
                    "their headers were checked",
                    check.undescribed);
    frame_listing_free(&listing);
    bytes_free(&check.links);
    return ok;
}
