#include "format/format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "format/easyrec.h"

#define RANK_MARK ".rank"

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

uint32_t format_bit(const struct format *format, bool zero_rows)
{
    return zero_rows ? FORMAT_BIT_ZERO_ROWS : 1U << format->id;
}

bool format_takes(const struct format *format, enum update_kind kind)
{
    return kind != KIND_STATE || format->id != FORMAT_EASYREC;
}

bool formats_check(uint32_t formats, const struct update *update, struct error *error)
{
    for (size_t id = 0; id < FORMAT_COUNT; id++)
        if ((formats & 1U << id) && !all_formats[id]->check(update, error))
            return false;
    return true;
}

void frame_name_print(const struct frame_name *name, char out[FRAME_NAME_BYTES])
{
    char rank[sizeof RANK_MARK + 10] = "";
    if (name->is_piece)
        text_format(rank, sizeof rank, RANK_MARK "%" PRIu32, name->rank);
    text_format(out, FRAME_NAME_BYTES, "%s_update_%" PRId64 "%s%s", kind_name(name->kind),
                name->step, rank, name->format->suffix);
}

bool frame_name_parse(const char *text, struct frame_name *name)
{
    const char *digits = strpbrk(text, "0123456789");
    if (!digits)
        return false;
    char *rest;
    int64_t step = strtoll(digits, &rest, 10);
    const char *rank = text_after(rest, RANK_MARK);
    /* A name is valid if printing gives it back. */
    for (unsigned kind = 0; kind < KIND_COUNT; kind++) {
        if (!text_after(text, kind_name(kind)))
            continue;
        for (size_t id = 0; id < FORMAT_COUNT; id++) {
            char printed[FRAME_NAME_BYTES];
            *name = (struct frame_name){all_formats[id], kind, step, rank != NULL,
                                        rank ? (uint32_t)strtoul(rank, NULL, 10) : 0};
            frame_name_print(name, printed);
            if (strcmp(printed, text) == 0)
                return true;
        }
    }
    return false;
}
