#include "compact/input.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/alloc.h"
#include "base/checksum.h"

#define READ_BYTES (256 * KIB)

static void read_source(const struct value_source *source, uint64_t offset, size_t size,
                        uint8_t *out)
{
    struct input *input = (struct input *)source;
    if (input->failure.kind != ERROR_NONE ||
        !file_read(&input->frame.file, out, size, offset, &input->failure))
        memset(out, 0, size);
}

bool input_open(struct input *input, const struct catalogue *catalogue, const struct link *link,
                struct error *error)
{
    *input = (struct input){.source.read = read_source};
    return catalogue_open_frame(catalogue, link, &input->frame, error);
}

static uint64_t take_offset(const uint8_t **array, const uint8_t *start)
{
    uint64_t offset = *array ? (uint64_t)(*array - start) : 0;
    *array = NULL;
    return offset;
}

static bool decode_at(struct input *input, uint8_t *room, const struct frame_layout *widths,
                      struct error *error)
{
    const struct open_frame *frame = &input->frame;
    uint8_t first[8] = {0};
    if (!file_read(&frame->file, first, min_u64(sizeof first, frame->size), 0, error))
        return false;
    size_t header = min_u64(frame_header_bytes(frame->manifest.name.format, first), frame->size);
    if (mprotect(room, header, PROT_READ | PROT_WRITE) != 0)
        return failure_os(error, "cannot make room for the header of %s", frame->file.path);
    if (!file_read(&frame->file, room, header, 0, error) ||
        !open_frame_decode(frame, room, widths, &input->update, error))
        return false;
    for (uint32_t i = 0; i < input->update.entry_count; i++) {
        struct entry *entry = &input->update.entries[i];
        entry->source = &input->source;
        entry->source_offset = take_offset(&entry->values, room);
        if (entry->key_type == TYPE_NONE)
            continue;
        entry->key_source = &input->source;
        entry->keys_offset = take_offset(&entry->keys, room);
        entry->deleted_offset = take_offset(&entry->deleted, room);
    }
    return true;
}

/* The decoder reads only the header, so the rest of the frame needs addresses and no memory. */
bool input_decode(struct input *input, const struct frame_layout *widths, struct error *error)
{
    size_t size = input->frame.size + 1;
    uint8_t *room = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return failure_os(error, "cannot make room for the header of %s", input->frame.file.path);
    bool decoded = decode_at(input, room, widths, error);
    (void)munmap(room, size);
    return decoded;
}

bool input_verify(const struct input *input, const struct interrupter *interrupter,
                  struct error *error)
{
    const struct open_frame *frame = &input->frame;
    struct checksum *checksum = checksum_create();
    uint8_t *buffer = alloc_checked(malloc(READ_BYTES));
    bool read = true;
    for (uint64_t done = 0; read && done < frame->size; done += READ_BYTES) {
        size_t size = min_u64(frame->size - done, READ_BYTES);
        read = interrupter_check(interrupter, error) &&
               file_read(&frame->file, buffer, size, done, error);
        if (read)
            checksum_add(checksum, buffer, size);
    }
    read = read && open_frame_check(frame, checksum_value(checksum), error);
    free(buffer);
    checksum_destroy(checksum);
    return read;
}

bool input_check_reads(const struct input *input, struct error *error)
{
    if (input->failure.kind != ERROR_NONE)
        *error = input->failure;
    return input->failure.kind == ERROR_NONE;
}

void input_close(struct input *input)
{
    update_free(&input->update);
    open_frame_close(&input->frame);
}
