#include "format/format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "format/easyrec.h"

static const struct format *const all_formats[FORMAT_COUNT] = {
    [FORMAT_EASYREC] = &easyrec_format,
};

const struct format *format_get(enum format_id id)
{
    return all_formats[id];
}

const struct format *format_find(const char *name)
{
    for (size_t id = 0; id < FORMAT_COUNT; id++)
        if (strcmp(name, all_formats[id]->name) == 0)
            return all_formats[id];
    return NULL;
}

bool formats_check(uint32_t formats, const struct update *update, struct error *error)
{
    for (size_t id = 0; id < FORMAT_COUNT; id++)
        if ((formats & 1U << id) && !all_formats[id]->check(update, error))
            return false;
    return true;
}

void frame_free(struct frame *frame)
{
    bytes_free(&frame->header);
    free(frame->spans);
    *frame = (struct frame){0};
}

void frame_name_print(const struct frame_name *name, char out[FRAME_NAME_BYTES])
{
    text_format(out, FRAME_NAME_BYTES, "%s_update_%" PRId64 "%s", kind_name(name->kind), name->step,
                name->format->suffix);
}

bool frame_name_parse(const char *text, struct frame_name *name)
{
    const char *digits = strpbrk(text, "0123456789");
    if (!digits)
        return false;
    int64_t step = strtoll(digits, NULL, 10);
    /* A name is valid if printing gives it back. */
    for (unsigned kind = 0; kind < KIND_COUNT; kind++) {
        if (!text_after(text, kind_name(kind)))
            continue;
        for (size_t id = 0; id < FORMAT_COUNT; id++) {
            char printed[FRAME_NAME_BYTES];
            *name = (struct frame_name){all_formats[id], kind, step};
            frame_name_print(name, printed);
            if (strcmp(printed, text) == 0)
                return true;
        }
    }
    return false;
}
