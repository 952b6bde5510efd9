#include "update/split.h"

#include <assert.h>

#include "base/alloc.h"
#include "base/bytes.h"

enum {
    MAX_BOUNDS = 4
};

static bool is_tensor(const struct entry *entry)
{
    return entry->key_type == TYPE_NONE;
}

uint64_t entry_units(const struct entry *entry)
{
    return is_tensor(entry) ? 1 : entry->shape[0] + entry->deleted_count;
}

uint64_t update_units(const struct update *update)
{
    uint64_t units = 0;
    for (uint32_t i = 0; i < update->entry_count; i++)
        units += entry_units(&update->entries[i]);
    return units;
}

struct entry entry_slice(const struct entry *entry, uint64_t first, uint64_t count)
{
    struct entry slice = *entry;
    if (is_tensor(entry))
        return slice;
    uint64_t key_bytes = type_size(entry->key_type);
    uint64_t first_row = min_u64(first, entry->shape[0]);
    slice.shape[0] = min_u64(count, entry->shape[0] - first_row);
    slice.deleted_count = count - slice.shape[0];
    slice.keys += first_row * key_bytes;
    uint64_t skipped = first_row * entry->shape[1] * type_size(entry->value_type);
    if (slice.source)
        slice.source_offset += skipped;
    else
        slice.values += skipped;
    if (slice.deleted_count > 0)
        slice.deleted += (first - first_row) * key_bytes;
    return slice;
}

static uint64_t overhead_of(const struct split_bound *bound, const struct entry *entry)
{
    return bound->entry_overhead + (bound->entry_extra ? bound->entry_extra(entry) : 0);
}

uint64_t split_cost(const struct split_bound *bound, const struct entry *entry)
{
    return overhead_of(bound, entry) + entry_keys_bytes(entry) + entry_values_bytes(entry) +
           entry_deleted_bytes(entry);
}

static uint64_t units_within(const struct split_bound *bound, const struct entry *entry,
                             uint64_t room)
{
    if (split_cost(bound, entry) <= room)
        return entry_units(entry);
    uint64_t overhead = overhead_of(bound, entry);
    if (is_tensor(entry) || overhead > room)
        return 0;
    room -= overhead;
    uint64_t key_bytes = type_size(entry->key_type);
    uint64_t row_bytes = key_bytes + entry->shape[1] * type_size(entry->value_type);
    if (room / row_bytes < entry->shape[0])
        return room / row_bytes;
    return entry->shape[0] + (room - entry->shape[0] * row_bytes) / key_bytes;
}

/* Also steps over empty tables. */
static void advance(struct split *split, uint64_t units)
{
    split->end += units;
    split->next_unit += units;
    for (; split->next_entry < split->update->entry_count; split->next_entry++) {
        uint64_t in_entry = entry_units(&split->update->entries[split->next_entry]);
        if (split->next_unit < in_entry)
            break;
        split->next_unit -= in_entry;
    }
}

void split_begin(struct split *split, const struct update *update, uint64_t first)
{
    *split = (struct split){
        .part = {.kind = update->kind, .step = update->step},
        .first = first,
        .total = update_units(update),
        .update = update,
    };
    assert(first <= split->total);
    split->part.entries = alloc_zeroed(update->entry_count, sizeof *split->part.entries);
    advance(split, first);
}

void split_next(struct split *split, const struct split_bound *bounds, unsigned bound_count)
{
    assert(bound_count <= MAX_BOUNDS);
    uint64_t used[MAX_BOUNDS] = {0};
    split->first = split->end;
    split->part.entry_count = 0;
    while (split->end < split->total) {
        const struct entry *entry = &split->update->entries[split->next_entry];
        uint64_t left = entry_units(entry) - split->next_unit;
        struct entry rest = entry_slice(entry, split->next_unit, left);
        uint64_t units = left;
        for (unsigned i = 0; i < bound_count; i++)
            units = min_u64(units, units_within(&bounds[i], &rest, bounds[i].bytes - used[i]));
        if (units == 0 && split->part.entry_count > 0)
            return;

        split->part.entries[split->part.entry_count++] = entry_slice(&rest, 0, max_u64(units, 1));
        advance(split, max_u64(units, 1));
        if (units < left)
            return;
        for (unsigned i = 0; i < bound_count; i++)
            used[i] += split_cost(&bounds[i], &rest);
    }
}

void split_free(struct split *split)
{
    update_free(&split->part);
}
