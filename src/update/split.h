/* Cuts an update into parts that each stand alone. No I/O, any thread.
 *
 * It is cut between units, which are numbered through all its entries. A table's units are its
 * rows and then its deleted keys. A tensor is one unit, or with `cuts_tensors` one for each element
 * (and one if it has none). A config is a unit before all others. So where a split stopped can be
 * told by one number, and another split, under other limits, can go on from there. */
#pragma once

#include "update/update.h"

/* One bound on a part: its arrays, plus an overhead for each of its entries. */
struct split_bound {
    uint64_t bytes;
    /* Each may be NULL. They add up, and must not be higher for a slice than for its entry. */
    uint64_t (*entry_overheads[2])(const struct entry *entry);
    uint64_t config_bytes; /* what the update's config takes */
};

struct split {
    struct update part; /* borrows the update's arrays and names; has no empty table */
    uint64_t first;     /* the part's units */
    uint64_t end;
    uint64_t total;

    const struct update *update;
    bool cuts_tensors;
    uint32_t next_entry;
    uint64_t next_unit; /* within that entry */
};

uint64_t entry_units(const struct entry *entry, bool cuts_tensors);
uint64_t update_units(const struct update *update, bool cuts_tensors);
/* `count` units of a table from `first`, as an entry of their own. It has its arrays attached. */
struct entry entry_slice(const struct entry *entry, uint64_t first, uint64_t count);
/* The same of any entry, with a `cut` that says where in the whole they belong. */
struct entry entry_cut_out(const struct entry *entry, uint64_t first, uint64_t count,
                           bool cuts_tensors);
/* What the entry takes of the bound. */
uint64_t split_cost(const struct split_bound *bound, const struct entry *entry);

/* The first part will start at unit `first`, which is at most update_units. */
void split_begin(struct split *split, const struct update *update, bool cuts_tensors,
                 uint64_t first);
/* Makes the next part as large as all the bounds allow. A unit that exceeds them makes a part by
 * itself, so the split always advances, until `end` equals `total`. */
void split_next(struct split *split, const struct split_bound *bounds, unsigned bound_count);
void split_free(struct split *split);
