#include "format/easyrec_encode.h"

#include "format/easyrec.h"

bool easyrec_encode(const struct update *update, struct frame *frame, struct error *error)
{
    frame_begin(frame, 2 * (size_t)update->entry_count);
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
        bytes_put_u32(&frame->header, (uint32_t)easyrec_count(entry));
        frame_add(frame, entry_keys(entry));
        frame_add(frame, entry_values(entry));
    }
    return frame_finish(frame, error);
}
