/* The table of sink formats, and the names of frames. No I/O, any thread, libc only. */
#pragma once

#include <sys/uio.h>

#include "base/bytes.h"
#include "update/update.h"

/* Bit 1 << id stands for the format on the wire: never renumber. */
enum format_id {
    FORMAT_EASYREC = 0,
    FORMAT_COUNT
};

/* An encoded frame is its spans in order. They borrow the update's arrays, and `header`. */
struct frame {
    struct bytes header;
    struct iovec *spans;
    size_t span_count;
    uint64_t size;
};

struct format {
    enum format_id id;
    const char *name;
    const char *suffix;
    /* A frame takes at most these two, the second for each entry, beyond its arrays. */
    uint64_t frame_overhead;
    uint64_t entry_overhead;
    /* ERROR_FORMAT, with the remedy, for an update that the format cannot carry. */
    bool (*check)(const struct update *update, struct error *error);
    /* `update` has passed the check. `frame` is the caller's to free, also after a failure. */
    bool (*encode)(const struct update *update, struct frame *frame, struct error *error);
};

const struct format *format_get(enum format_id id);
/* NULL if there is none of that name. */
const struct format *format_find(const char *name);
/* Whether every format in the set of bits can carry the update. */
bool formats_check(uint32_t formats, const struct update *update, struct error *error);

void frame_free(struct frame *frame);

#define FLAG_SUFFIX ".done"

enum {
    FRAME_NAME_BYTES = 64 /* with the terminator, and room for FLAG_SUFFIX */
};

struct frame_name {
    const struct format *format;
    enum update_kind kind;
    int64_t step;
};

void frame_name_print(const struct frame_name *name, char out[FRAME_NAME_BYTES]);
/* False for anything but a frame's name, so also for a flag's. */
bool frame_name_parse(const char *text, struct frame_name *name);
