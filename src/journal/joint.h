/* The pieces of one update, read back from where they lie in the journal, and joined. Payloads are
 * mapped, never copied. One thread uses it. */
#pragma once

#include "journal/reader.h"
#include "journal/scratch.h"

enum {
    /* In all pieces of a step together. It bounds the memory that their descriptions take. */
    JOINT_MAX_ENTRIES = 65536
};

struct joint {
    struct journal_reader reader;
    struct scratch scratch;
    struct update *pieces;
    struct payload_mapping *mappings;
    uint32_t count;
    struct join *join;
};

void joint_init(struct joint *joint, struct journal_map *map);
void joint_free(struct joint *joint);

/* Reads the pieces that a join record lists. `keys_only` is as for reader_take_piece.
 * ERROR_DAMAGED if one is damaged or gone, and ERROR_RANKS if they have too many entries. */
bool joint_load(struct joint *joint, const struct record_content *record, bool keys_only,
                struct error *error);
/* The whole update, valid until the next load or rest. ERROR_RANKS if the pieces do not fit. */
const struct update *joint_join(struct joint *joint, struct error *error);
/* Lets go of the pieces and their files. */
void joint_rest(struct joint *joint);
