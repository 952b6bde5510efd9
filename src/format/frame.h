/* Updates to frames and back, in any format. No I/O, any thread. */
#pragma once

#include "format/easyrec_parse.h"
#include "format/manifest.h"

/* An encoded frame is its spans in order. They borrow the update's arrays, and `header`. */
struct frame {
    struct bytes header;
    struct span *spans;
    size_t span_count;
    uint64_t size;
};

/* The manifest gives the format and the run, and for a part its range. `update` has passed that
 * format's check. `frame` is the caller's to free, also after a failure. */
bool frame_encode(const struct update *update, const struct manifest *manifest, struct frame *frame,
                  struct error *error);
void frame_free(struct frame *frame);

/* Reads an untrusted frame. `described` is the content of a manifest whose checksum it has, or
 * NULL: then an
 * easyrec frame needs `layout`. On success `update` has passed update_check, has its own names,
 * points into `data`, and is the caller's to update_free. */
bool frame_decode(const struct format *format, const uint8_t *data, uint64_t size,
                  const struct update *described, const struct frame_layout *layout,
                  struct update *update, struct error *error);

/* How many leading bytes of a frame frame_decode reads, going by its first eight. It reads no
 * arrays. The frame is untrusted, and may be shorter. */
uint64_t frame_header_bytes(const struct format *format, const uint8_t first[8]);

/* For encoders: begin with room for `arrays` spans, add them, and finish once `header` is whole. */
void frame_begin(struct frame *frame, size_t arrays);
void frame_add(struct frame *frame, struct span span);
bool frame_finish(struct frame *frame, struct error *error);
