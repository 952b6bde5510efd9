/* Seeded updates with all that the safetensors format can carry. */
#pragma once

#include "format/frame.h"
#include "samples.h"

enum {
    RICH_MAX_ENTRIES = 7,
    RICH_PAYLOAD_BYTES = 1 << 16
};

/* `update` points into the rest, so it must not be copied. */
struct rich_sample {
    struct update update;
    struct entry entries[RICH_MAX_ENTRIES];
    uint8_t payload[RICH_PAYLOAD_BYTES];
};

/* Any kind and type, with deletes, column slices, a config, and names that clash. */
void rich_sample_draw(struct rich_sample *sample);
struct manifest manifest_of(const struct update *update, const struct format *format);
/* `out` is the caller's to free. */
void frame_flatten(const struct update *update, const struct manifest *manifest, struct bytes *out);
/* `actual` lacks the empty tables of `expected`. */
void expect_same_update(const struct update *actual, const struct update *expected);
