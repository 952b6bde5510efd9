/* Which frames a compaction folds together. */
#pragma once

#include "compact/compact.h"
#include "directory/catalogue.h"

/* Two or more frames of one kind, oldest first, that one frame can stand for. */
struct group {
    const struct link **frames;
    size_t count;
};

struct choice {
    int64_t through_step;
    struct group *groups;
    size_t count;
    size_t divisions; /* how often frames of one kind had to stay apart */
    bool is_thrifty;  /* it leaves a large fold alone until enough is new */
    uint64_t put_off_bytes;
};

/* It reads the frames' headers. The choice points into the catalogue; free it also after a
 * failure. */
bool choice_make(struct choice *choice, const struct catalogue *catalogue,
                 const struct compact_request *request, struct error *error);
void choice_free(struct choice *choice);
