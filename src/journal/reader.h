/* Reads the durable part of a journal, record by record. It keeps no index, so its memory does not
 * grow with the backlog. One thread uses a reader. */
#pragma once

#include "journal/map.h"

enum reading_type {
    READING_END, /* there is nothing more for now */
    READING_FILLER,
    READING_RUN,
    READING_UPDATE,
    READING_DAMAGE
};

/* Valid until the next call on its reader. */
struct reading {
    enum reading_type type;
    uint64_t start; /* later than was asked for, if those segments are gone */
    uint64_t end;
    uint64_t sequence_before; /* for damage, not known: 0 */
    uint64_t sequence;        /* the newest given out before `end` */
    struct record_header header;
    struct record_content content;
    struct error damage; /* names the file and the bytes */
};

struct journal_reader {
    struct journal_map *map;
    struct segment segment;
    struct reading reading;
    void *mapping;
    size_t mapping_bytes;
};

void reader_init(struct journal_reader *reader, struct journal_map *map);
void reader_free(struct journal_reader *reader);

/* Fills reader->reading from the record at `position`, without its payload. */
bool reader_read(struct journal_reader *reader, uint64_t position, struct error *error);
/* Checks the payload of the update just read, and attaches it. Or the reading becomes damage. */
bool reader_attach_payload(struct journal_reader *reader, struct error *error);
/* Checks all of the record just read, also what no sink needs. Or the reading becomes damage. */
bool reader_check_whole(struct journal_reader *reader, struct error *error);
/* Lets go of the payload and the file, so that an idle reader keeps no disk space in use. */
void reader_rest(struct journal_reader *reader);
