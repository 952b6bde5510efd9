/* The self-describing frame that the safetensors library opens. docs/formats.md has the layout.
 * This is the part that the client needs too, so it uses libc alone. */
#pragma once

#include "format/format.h"

#define SAFETENSORS_METADATA "__metadata__"
/* The library's own limit is 100,000,000. */
#define SAFETENSORS_MAX_HEADER_BYTES (64 * MIB)

enum {
    SAFETENSORS_VERSION = 1,
    SAFETENSORS_LENGTH_BYTES = 8, /* the header's length, which opens the frame */
    SAFETENSORS_ALIGNMENT = 8
};

extern const struct format safetensors_format;

/* An entry under what a frame calls it: its name, else its id. */
struct labelled {
    const struct entry *entry;
    char id[DECIMAL_BYTES];
};

static inline const char *label_of(const struct labelled *labelled)
{
    return labelled->entry->name[0] ? labelled->entry->name : labelled->id;
}

/* The entries that are not empty, by label, id, columns, key type and place. The caller frees
 * them. NULL if memory ran out. */
struct labelled *safetensors_sort(const struct update *update, uint32_t *count);

/* ERROR_FORMAT if one label stands for two things. A frame can carry that, under numbered labels,
 * but who reads it by name would be misled. So it is refused while the trainer can still be told.
 */
bool safetensors_check_labels(const struct update *update, struct error *error);
