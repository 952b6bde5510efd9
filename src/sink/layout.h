/* Where things lie in a sink's directory. docs/formats.md describes them. */
#pragma once

#include "base/file.h"
#include "format/manifest.h"

#define LAYOUT_HIDDEN ".steprelay"
#define LAYOUT_SET_ASIDE LAYOUT_HIDDEN "/set-aside"
#define MANIFEST_SUFFIX ".json"

struct layout {
    char top[PATH_MAX];
    char manifests[PATH_MAX];
    char runs[PATH_MAX];
    char set_aside[PATH_MAX];
};

/* The three files of one update. */
struct frame_files {
    char frame[FRAME_NAME_BYTES];
    char flag[FRAME_NAME_BYTES];
    char manifest[FRAME_NAME_BYTES];
};

struct listed_frame {
    struct frame_name name;
    bool flagged;
};

/* By rising step, and sparse before dense within one. */
struct frame_listing {
    struct listed_frame *frames;
    size_t count;
    size_t capacity;
};

bool layout_init(struct layout *layout, const char *path, struct error *error);
struct frame_files frame_files_of(const struct frame_name *name);
void run_file_name(uint64_t run, const char *suffix, char out[FRAME_NAME_BYTES]);

/* Lists each name from `first_step` on that has a frame or a flag. Free it also after a failure. */
bool layout_list_frames(const char *directory, int64_t first_step, struct frame_listing *listing,
                        struct error *error);
void frame_listing_add(struct frame_listing *listing, struct listed_frame frame);
void frame_listing_free(struct frame_listing *listing);

/* `*found` is false if the file is missing, or is what a crash left of it. */
bool layout_read_manifest(const char *directory, const char *file, struct manifest *manifest,
                          bool *found, struct error *error);
/* 0 if no run has begun. */
bool layout_newest_run(const struct layout *layout, uint64_t *run, struct error *error);
