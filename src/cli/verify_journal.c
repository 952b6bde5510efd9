#include <fcntl.h>
#include <inttypes.h>

#include "base/text.h"
#include "cli/verify.h"
#include "journal/cursor.h"
#include "journal/reader.h"
#include "journal/recover.h"

struct check {
    struct journal_map map;
    struct findings *findings;
    uint64_t first_sequence; /* given out before the oldest record */
};

static bool find_end(struct journal_map *map, struct error *error)
{
    struct segment newest;
    struct memory memory;
    struct recovery recovery;
    segment_init(&newest);
    memory_init(&memory);
    struct segment_name name = {map->bases[map->count - 1], map->id};
    bool found = segment_open(&newest, map->directory, name, O_RDONLY, error) &&
                 journal_recover(map, &newest, &memory, &recovery, error);
    if (found && recovery.surplus_bytes > 0)
        report_note("%s has %" PRIu64 " bytes past its last whole record; none was acknowledged, "
                    "and the daemon cuts them off at its start",
                    newest.file.path, recovery.surplus_bytes);
    memory_free(&memory);
    segment_free(&newest);
    return found;
}

static bool check_segment_headers(struct check *check, struct segment *segment, struct error *error)
{
    for (size_t i = 0; i < check->map.count; i++) {
        struct segment_name name = {check->map.bases[i], check->map.id};
        if (!segment_open(segment, check->map.directory, name, O_RDONLY, error))
            return false;
        if (!segment->header_is_intact)
            report_fault(check->findings,
                         "the journal is damaged at bytes 0 to %d of %s (the segment's header), "
                         "which held no update",
                         SEGMENT_HEADER_BYTES, segment->file.path);
    }
    return true;
}

static bool read_all(struct check *check, struct journal_reader *reader, struct error *error)
{
    struct reading *reading = &reader->reading;
    uint64_t sequence = 0;
    for (uint64_t position = 0;; position = reading->end) {
        if (!reader_read(reader, position, error) || !reader_check_whole(reader, error))
            return false;
        if (reading->type == READING_END)
            return true;
        if (position == 0)
            check->first_sequence = sequence = reading->sequence_before;
        if (reading->type == READING_UPDATE)
            count_update(check->findings, reading->header.payload_bytes);
        if (reading->type == READING_DAMAGE && reading->sequence > sequence)
            report_fault(check->findings,
                         "%s, which held the updates with sequence %" PRIu64 " to %" PRIu64,
                         reading->damage.text, sequence + 1, reading->sequence);
        else if (reading->type == READING_DAMAGE)
            report_fault(check->findings, "%s, which held no update", reading->damage.text);
        sequence = reading->sequence;
    }
}

static bool visit_cursor(const char *file, void *context, struct error *error)
{
    struct check *check = context;
    char sink[NAME_MAX_BYTES + 1];
    struct cursor cursor;
    if (!cursor_name_parse(file, sink))
        return true;
    if (!cursor_load(check->map.directory, sink, &cursor, error)) {
        if (error->kind != ERROR_DAMAGED)
            return false;
        report_fault(check->findings, "%s", error->text);
    } else if (cursor.journal != check->map.id) {
        report_fault(check->findings, "%s/%s belongs to another journal", check->map.directory,
                     file);
    } else if (cursor.position > 0 && cursor.sequence < check->first_sequence) {
        report_fault(check->findings,
                     "sink %s needs sequence %" PRIu64 " to %" PRIu64 ", which %s no longer has",
                     sink, cursor.sequence + 1, check->first_sequence, check->map.directory);
    }
    return true;
}

bool verify_journal(const char *path, struct findings *findings, struct error *error)
{
    struct check check = {.findings = findings};
    struct journal_reader reader;
    map_init(&check.map, path);
    reader_init(&reader, &check.map);
    bool finished =
        map_list_segments(&check.map, error) &&
        (check.map.count > 0 || failure(error, ERROR_INVALID, "%s is empty", path)) &&
        find_end(&check.map, error) && check_segment_headers(&check, &reader.segment, error) &&
        read_all(&check, &reader, error) && directory_list(path, visit_cursor, &check, error);
    reader_free(&reader);
    map_free(&check.map);
    return finished;
}
