#include "reader/directory_frame.h"

#include <errno.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/checksum.h"
#include "reader/pool.h"

/* Small enough to be checksummed while it is still in the processor's cache. */
#define READ_BYTES (256 * KIB)
#define BYTES_BETWEEN_QUESTIONS (16 * MIB)

enum {
    /* An easyrec header takes 12 + 8n bytes, so this aligns the keys after it. */
    EASYREC_LEAD = 4
};

struct held_frame {
    struct held_update held;
    uint8_t *memory;
};

static void release(struct held_update *held)
{
    struct held_frame *frame = (struct held_frame *)held;
    update_free(&held->update);
    pool_give(frame->memory);
    free(frame);
}

static bool read_checked(const struct open_frame *frame, const struct source *source, uint8_t *data,
                         struct error *error)
{
    struct checksum *checksum = checksum_create();
    bool read = true;
    for (uint64_t done = 0; read && done < frame->size; done += READ_BYTES) {
        size_t size = min_u64(frame->size - done, READ_BYTES);
        if (done > 0 && done % BYTES_BETWEEN_QUESTIONS == 0 && source->interrupted &&
            source->interrupted(source->interrupt_context))
            read =
                failure(error, ERROR_INTERRUPTED, "reading %s was interrupted", frame->file.path);
        read = read && file_read(&frame->file, data + done, size, done, error);
        if (read)
            checksum_add(checksum, data + done, size);
    }
    if (!read && error->os_code == ESTALE) /* NFS: it was deleted while it was open */
        error->kind = ERROR_STALE;
    read = read && open_frame_check(frame, checksum_value(checksum), error);
    checksum_destroy(checksum);
    return read;
}

static bool load(const struct open_frame *frame, const struct source *source,
                 struct held_frame *loaded, struct error *error)
{
    size_t lead = frame->manifest.name.format->id == FORMAT_EASYREC ? EASYREC_LEAD : 0;
    loaded->held.manifest = frame->manifest;
    loaded->memory = pool_take(lead + frame->size, error);
    return loaded->memory && read_checked(frame, source, loaded->memory + lead, error) &&
           open_frame_decode(frame, loaded->memory + lead, &source->layout, &loaded->held.update,
                             error);
}

struct held_update *directory_frame_load(const struct catalogue *catalogue, const struct link *link,
                                         const struct source *source, struct error *error)
{
    struct open_frame frame;
    struct held_frame *loaded = alloc_zeroed(1, sizeof *loaded);
    loaded->held.release = release;
    bool ok =
        catalogue_open_frame(catalogue, link, &frame, error) && load(&frame, source, loaded, error);
    open_frame_close(&frame);
    if (ok)
        return &loaded->held;
    pool_give(loaded->memory);
    free(loaded);
    return NULL;
}
