#include "format/easyrec.h"

#include <inttypes.h>
#include <stdlib.h>

static uint64_t count_of(const struct entry *entry)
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
    if (count_of(entry) > INT32_MAX)
        return failure(error, ERROR_FORMAT,
                       "the count %" PRIu64 " is past the easyrec format's int32; push it as "
                       "several entries",
                       count_of(entry));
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

/* Neighbours in memory become one span, so an unpadded payload goes out in few calls. */
static void add_span(struct frame *frame, const uint8_t *data, uint64_t size)
{
    if (size == 0)
        return;
    struct iovec *last = &frame->spans[frame->span_count - 1];
    if (frame->span_count > 1 && (const uint8_t *)last->iov_base + last->iov_len == data)
        last->iov_len += size;
    else
        frame->spans[frame->span_count++] = (struct iovec){(void *)data, size};
    frame->size += size;
}

static bool encode(const struct update *update, struct frame *frame, struct error *error)
{
    *frame = (struct frame){.span_count = 1};
    frame->spans = calloc(1 + 2 * (size_t)update->entry_count, sizeof *frame->spans);
    if (!frame->spans)
        return failure_no_memory(error);

    uint32_t written = 0;
    for (uint32_t i = 0; i < update->entry_count; i++)
        written += !entry_is_empty(&update->entries[i]);
    bytes_put_u32(&frame->header, update->kind == KIND_SPARSE);
    bytes_put_u32(&frame->header, written);
    bytes_put_u32(&frame->header, (uint32_t)update->step);
    for (uint32_t i = 0; i < update->entry_count; i++) {
        const struct entry *entry = &update->entries[i];
        if (entry_is_empty(entry))
            continue;
        bytes_put_u32(&frame->header, (uint32_t)entry->id);
        bytes_put_u32(&frame->header, (uint32_t)count_of(entry));
        add_span(frame, entry->keys, entry_keys_bytes(entry));
        add_span(frame, entry->values, entry_values_bytes(entry));
    }
    if (frame->header.failed)
        return failure_no_memory(error);
    frame->spans[0] = (struct iovec){frame->header.data, frame->header.size};
    frame->size += frame->header.size;
    return true;
}

const struct format easyrec_format = {
    .id = FORMAT_EASYREC,
    .name = "easyrec",
    .suffix = "",
    .frame_overhead = EASYREC_HEADER_BYTES,
    .entry_overhead = EASYREC_ENTRY_BYTES,
    .check = check,
    .encode = encode,
};
