#include "format/easyrec.h"

#include <inttypes.h>

uint64_t easyrec_count(const struct entry *entry)
{
    return entry->key_type == TYPE_NONE ? entry_elements(entry) : entry->shape[0];
}

static bool check_entry(const struct entry *entry, struct error *error)
{
    if (entry->value_type != TYPE_FLOAT32)
        return failure(error, ERROR_FORMAT,
                       "values are %s, but the easyrec format holds only float32; convert them "
                       "to float32",
                       type_name(entry->value_type));
    if (entry->id > INT32_MAX)
        return failure(error, ERROR_FORMAT,
                       "the id is past the easyrec format's int32; use an id up to %d", INT32_MAX);
    if (easyrec_count(entry) > INT32_MAX)
        return failure(error, ERROR_FORMAT,
                       "the count %" PRIu64 " is past the easyrec format's int32; push it as "
                       "several entries",
                       easyrec_count(entry));
    if (entry->deleted_count > 0)
        return failure(error, ERROR_FORMAT,
                       "%" PRIu64 " keys are deleted, but the easyrec format has no deletes; push "
                       "rows of zeros for them",
                       entry->deleted_count);
    return true;
}

static bool check(const struct update *update, struct error *error)
{
    if (update->kind == KIND_STATE)
        return failure(error, ERROR_FORMAT,
                       "the easyrec format has no state updates; push dense or sparse ones");
    if (update->step > INT32_MAX)
        return failure(error, ERROR_FORMAT,
                       "step %" PRId64 " is past the easyrec format's int32; count steps in a "
                       "unit that stays within %d",
                       update->step, INT32_MAX);
    for (uint32_t i = 0; i < update->entry_count; i++) {
        const struct entry *entry = &update->entries[i];
        if (!entry_is_empty(entry) && !check_entry(entry, error)) {
            entry_add_context(update, entry, error);
            return false;
        }
    }
    return true;
}

const struct format easyrec_format = {
    .id = FORMAT_EASYREC,
    .name = "easyrec",
    .suffix = "",
    .frame_overhead = EASYREC_HEADER_BYTES,
    .entry_overhead = EASYREC_ENTRY_BYTES,
    .check = check,
};
