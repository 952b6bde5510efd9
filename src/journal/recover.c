#include "journal/recover.h"

#include "journal/cursor.h"
#include "journal/doubt.h"

/* A record cut off by the end of the file still has a header that counts. */
#define NO_LIMIT UINT64_MAX

struct evidence {
    uint64_t journal;
    uint64_t synced;
    uint64_t sequence;
};

static void weigh_cursor(const char *sink, const struct cursor *cursor, void *context)
{
    struct evidence *evidence = context;
    (void)sink;
    if (cursor->journal != evidence->journal)
        return;
    evidence->synced = max_u64(evidence->synced, cursor->position);
    evidence->sequence = max_u64(evidence->sequence, cursor->sequence);
}

static bool weigh_headers(struct segment *segment, struct evidence *evidence, struct error *error)
{
    struct record_header header;
    for (uint64_t at = segment->name.base + SEGMENT_HEADER_BYTES;; at += record_bytes(&header)) {
        if (!segment_find_header(segment, &at, NO_LIMIT, &header, error))
            return false;
        if (at == NO_LIMIT)
            return true;
        /* A segment is synced with its memory records before it gets its name. */
        uint64_t synced = header.type == RECORD_MEMORY ? at + record_bytes(&header) : header.synced;
        evidence->synced = max_u64(evidence->synced, synced);
        if (header.synced == at)
            evidence->sequence = max_u64(evidence->sequence, record_sequence_before(&header));
    }
}

static bool replay_synced(struct segment *segment, uint64_t synced, struct journal_end *end,
                          struct memory *memory, struct doubt *doubt, struct recovery *recovery,
                          struct error *error)
{
    while (end->position < synced) {
        struct record_header header;
        uint64_t at = end->position;
        if (!segment_find_header(segment, &at, synced, &header, error))
            return false;
        recovery->damaged_bytes += at - end->position;
        doubt_note_stretch(doubt, memory, end->position, at,
                           at == synced ? end->sequence : record_sequence_before(&header));
        end->position = at;
        if (at == synced)
            break;
        bool is_intact = segment_read_body(segment, at, &header, error) &&
                         memory_replay(memory, &header, at, segment->body.data, error);
        if (!is_intact && error->kind == ERROR_SYSTEM)
            return false;
        if (!is_intact)
            recovery->damaged_bytes += record_bytes(&header);
        doubt_note_record(doubt, &header, at, is_intact ? segment->body.data : NULL);
        end->sequence = max_u64(end->sequence, header.sequence);
        end->position += record_bytes(&header);
    }
    return true;
}

static bool replay_unsynced(struct segment *segment, struct journal_end *end, struct memory *memory,
                            struct doubt *doubt, struct error *error)
{
    struct record_header header;
    while (segment_read_header(segment, end->position, NO_LIMIT, &header, error) &&
           segment_read_body(segment, end->position, &header, error) &&
           segment_check_payload(segment, end->position, &header, error) &&
           memory_replay(memory, &header, end->position, segment->body.data, error)) {
        doubt_note_record(doubt, &header, end->position, segment->body.data);
        end->sequence = max_u64(end->sequence, header.sequence);
        end->position += record_bytes(&header);
    }
    return error->kind != ERROR_SYSTEM;
}

bool journal_recover(struct journal_map *map, struct segment *newest, struct memory *memory,
                     struct recovery *recovery, struct error *error)
{
    struct evidence evidence = {.journal = map->id};
    struct doubt doubt = {0};
    uint64_t file_bytes;
    *recovery = (struct recovery){0};
    if (!file_size(&newest->file, &file_bytes, error) ||
        !cursor_each(map->directory, weigh_cursor, &evidence, error) ||
        !weigh_headers(newest, &evidence, error))
        return false;

    struct journal_end end = {newest->name.base + SEGMENT_HEADER_BYTES, evidence.sequence, 0};
    if (!replay_synced(newest, evidence.synced, &end, memory, &doubt, recovery, error) ||
        !replay_unsynced(newest, &end, memory, &doubt, error))
        return false;
    doubt_settle(&doubt, newest->name, memory);
    end.run = memory->run.number;
    map->end = end;
    uint64_t used = end.position - newest->name.base;
    recovery->surplus_bytes = file_bytes > used ? file_bytes - used : 0;
    return true;
}
