/* Whether damage that recovery passes over may hide a piece that still waits for other ranks. No
 * join record would ever list such a piece, so no sink would miss it. No I/O.
 *
 * It is told of each record and each unreadable stretch in turn. */
#pragma once

#include "journal/memory.h"
#include "journal/segment.h"

/* Starts as zeros. */
struct doubt {
    uint64_t from; /* positions of the damage that later records have not cleared */
    uint64_t to;   /* 0: there is none */
    bool is_one_record;
    uint64_t sequence;   /* of the last intact header */
    uint64_t twin_bytes; /* of the last record, if it is the first copy of the memory */
};

/* Bytes with no intact header, after which `sequence` is the newest. */
void doubt_note_stretch(struct doubt *doubt, const struct memory *memory, uint64_t from,
                        uint64_t to, uint64_t sequence);
/* `body` is NULL if it is damaged. */
void doubt_note_record(struct doubt *doubt, const struct record_header *header, uint64_t position,
                       const uint8_t *body);
/* After the last record: ends the run if one of its pieces may be lost. */
void doubt_settle(const struct doubt *doubt, struct segment_name segment, struct memory *memory);
