#include "journal/doubt.h"

#include <inttypes.h>

enum {
    /* A piece's record is larger even with no entries. A mark's, a run's and a floor's are not. */
    HARMLESS_BYTES = 2 * RECORD_HEADER_BYTES
};

static void widen(struct doubt *doubt, uint64_t from, uint64_t to, bool is_one_record)
{
    doubt->is_one_record = is_one_record && doubt->to == 0;
    if (doubt->to == 0)
        doubt->from = from;
    doubt->to = to;
}

void doubt_note_stretch(struct doubt *doubt, const struct memory *memory, uint64_t from,
                        uint64_t to, uint64_t sequence)
{
    const struct assembly *assembly = &memory->assembly;
    uint64_t harmless = HARMLESS_BYTES + doubt->twin_bytes;
    if (from == to)
        return;
    for (uint32_t i = 0; i < assembly->ready && doubt->sequence + i < sequence; i++)
        harmless += join_record_bytes(assembly->updates[i].count);
    doubt->twin_bytes = 0;
    if (to - from > harmless)
        widen(doubt, from, to, false);
}

/* A piece that a join record lists is the sinks' to report. */
static bool is_cleared_by(const struct doubt *doubt, const struct record_header *header,
                          const uint8_t *body)
{
    struct record_content content;
    struct error malformed;
    if (header->type == RECORD_RUN || header->type == RECORD_MEMORY)
        return true;
    if ((header->type != RECORD_JOIN && header->type != RECORD_FLOOR) ||
        !record_content_decode(header, body, &content, &malformed))
        return false;
    bool is_cleared = content.join.floor == 0 || content.join.floor >= doubt->to;
    for (uint32_t i = 0; i < content.join.count; i++)
        is_cleared |= doubt->is_one_record && content.join.pieces[i] == doubt->from;
    record_content_free(&content);
    return is_cleared;
}

void doubt_note_record(struct doubt *doubt, const struct record_header *header, uint64_t position,
                       const uint8_t *body)
{
    bool lacks_twin = header->type == RECORD_MEMORY && doubt->twin_bytes == 0;
    bool is_first = lacks_twin && doubt->to == 0;
    if (!body && (header->type == RECORD_PIECE || header->type == RECORD_END || lacks_twin))
        widen(doubt, position, position + record_bytes(header), true);
    else if (body && doubt->to != 0 && is_cleared_by(doubt, header, body))
        doubt->to = 0;
    doubt->sequence = header->sequence;
    doubt->twin_bytes = body && is_first ? record_bytes(header) : 0;
}

void doubt_settle(const struct doubt *doubt, struct segment_name segment, struct memory *memory)
{
    char name[SEGMENT_NAME_BYTES];
    struct error cause;
    /* Other writers are told `durable` only of what has a sequence number. */
    if (doubt->to == 0 || memory->placement.world_size == 1 || memory->placement.hosts > 1)
        return;
    segment_name_print(segment, name);
    error_set(&cause, ERROR_DAMAGED,
              "the journal is damaged at bytes %" PRIu64 " to %" PRIu64 " of %s, where a push may "
              "have waited for other ranks; check the disk",
              doubt->from - segment.base, doubt->to - segment.base, name);
    memory_end_run(memory, cause.text);
}
