/* The journal's records, as bytes. docs/formats.md has the layout. No I/O.
 *
 * A position counts bytes from the start of the journal, through all its segments, and is never
 * used twice. It seeds each header's checksum, so what a reused file still holds from its earlier
 * life cannot pass for a record. */
#pragma once

#include "base/bytes.h"
#include "update/run.h"
#include "update/update.h"

enum {
    RECORD_HEADER_BYTES = 64,
    RECORD_ALIGNMENT = 8,
    RECORD_MAGIC = 0x31725253 /* "SRr1" */
};

#define RECORD_MAX_BODY_BYTES (4 * MIB)

enum record_type {
    RECORD_MEMORY = 1, /* what the stream remembers; it opens each segment */
    RECORD_RUN = 2,
    RECORD_PIECE = 3,
    RECORD_MARK = 4 /* no body: it follows a sync, so that its header can vouch for that */
};

struct record_header {
    enum record_type type;
    bool completes;    /* an update, which then has `sequence` */
    uint64_t sequence; /* the newest given out, this record included */
    uint64_t synced;   /* all before this position was on disk when the record was written */
    uint32_t body_bytes;
    uint64_t payload_bytes;
    uint64_t body_checksum; /* with its padding */
    uint64_t payload_checksum;
};

void record_header_encode(const struct record_header *header, uint64_t journal, uint64_t position,
                          uint8_t out[RECORD_HEADER_BYTES]);
/* False unless these bytes were written as a header at this position of this journal. */
bool record_header_decode(const uint8_t data[RECORD_HEADER_BYTES], uint64_t journal,
                          uint64_t position, struct record_header *header);
/* Without any check, for a header that never left memory. */
struct record_header record_header_fields(const uint8_t data[RECORD_HEADER_BYTES]);
uint64_t record_payload_offset(const struct record_header *header);
uint64_t record_bytes(const struct record_header *header);
uint64_t record_sequence_before(const struct record_header *header);

/* The body of a run record is `run`. A piece's is all of this, then its descriptor. */
struct piece {
    struct run run;
    struct placement placement;
    uint64_t client;
    uint64_t number; /* the client's own count */
    uint64_t pushed_at;
};

void run_encode(const struct run *run, struct bytes *out);
struct run run_scan(struct scanner *in);
void piece_encode(const struct piece *piece, struct bytes *out);

/* A run or piece record, decoded. */
struct record_content {
    struct piece piece; /* of a run record, only `run` */
    struct update update;
};

/* On success `content->update` is the caller's to update_free. Fails with ERROR_DAMAGED. */
bool record_content_decode(const struct record_header *header, const uint8_t *body,
                           struct record_content *content, struct error *error);
