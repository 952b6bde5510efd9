#include "update/zero_rows.h"

#include <string.h>

#include "base/alloc.h"

static void read_zeros(const struct value_source *source, uint64_t offset, size_t size,
                       uint8_t *out)
{
    (void)source;
    (void)offset;
    memset(out, 0, size);
}

static struct entry zeros_for(const struct entry *entry)
{
    static const struct value_source zeros = {read_zeros};
    return (struct entry){
        .id = entry->id,
        .name = entry->name,
        .key_type = entry->key_type,
        .value_type = TYPE_FLOAT32,
        .dimensions = 2,
        .shape = {entry->deleted_count, entry_full_width(entry)},
        .keys = entry->deleted,
        .source = &zeros,
        .key_source = entry->key_source,
        .keys_offset = entry->deleted_offset,
    };
}

bool zero_rows_convert(const struct update *from, struct update *to, struct error *error)
{
    *to = *from;
    to->entry_count = 0;
    to->entries = alloc_zeroed(2 * (size_t)from->entry_count + 1, sizeof *to->entries);
    for (uint32_t i = 0; i < from->entry_count; i++)
        if (from->entries[i].deleted_count > 0)
            to->entries[to->entry_count++] = zeros_for(&from->entries[i]);
    for (uint32_t i = 0; i < from->entry_count; i++) {
        struct entry rows = from->entries[i];
        rows.deleted_count = 0;
        if (!entry_is_empty(&rows))
            to->entries[to->entry_count++] = rows;
    }
    if (update_check(to, error))
        return true;
    update_free(to);
    return failure_in(error, "with rows of zeros for its deletes");
}
