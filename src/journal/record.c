#include "journal/record.h"

#include "base/checksum.h"
#include "update/descriptor.h"

enum {
    CHECKED_BYTES = RECORD_HEADER_BYTES - 8,
    FLAG_COMPLETES = 1
};

static uint64_t header_checksum(const uint8_t *data, uint64_t journal, uint64_t position)
{
    return checksum_of(data, CHECKED_BYTES, journal ^ position);
}

void record_header_encode(const struct record_header *header, uint64_t journal, uint64_t position,
                          uint8_t out[RECORD_HEADER_BYTES])
{
    store_le(out, RECORD_MAGIC, 4);
    store_le(out + 4, header->type, 4);
    store_le(out + 8, header->completes ? FLAG_COMPLETES : 0, 4);
    store_le(out + 12, header->body_bytes, 4);
    store_le(out + 16, header->payload_bytes, 8);
    store_le(out + 24, header->sequence, 8);
    store_le(out + 32, header->synced, 8);
    store_le(out + 40, header->body_checksum, 8);
    store_le(out + 48, header->payload_checksum, 8);
    store_le(out + CHECKED_BYTES, header_checksum(out, journal, position), 8);
}

struct record_header record_header_fields(const uint8_t data[RECORD_HEADER_BYTES])
{
    return (struct record_header){
        .type = (enum record_type)load_le(data + 4, 4),
        .completes = load_le(data + 8, 4) & FLAG_COMPLETES,
        .body_bytes = (uint32_t)load_le(data + 12, 4),
        .payload_bytes = load_le(data + 16, 8),
        .sequence = load_le(data + 24, 8),
        .synced = load_le(data + 32, 8),
        .body_checksum = load_le(data + 40, 8),
        .payload_checksum = load_le(data + 48, 8),
    };
}

bool record_header_decode(const uint8_t data[RECORD_HEADER_BYTES], uint64_t journal,
                          uint64_t position, struct record_header *header)
{
    *header = record_header_fields(data);
    return load_le(data, 4) == RECORD_MAGIC &&
           load_le(data + CHECKED_BYTES, 8) == header_checksum(data, journal, position) &&
           header->body_bytes <= RECORD_MAX_BODY_BYTES &&
           header->payload_bytes <= UPDATE_MAX_BYTES &&
           header->payload_bytes % RECORD_ALIGNMENT == 0 && header->synced <= position &&
           header->sequence >= header->completes;
}

uint64_t record_payload_offset(const struct record_header *header)
{
    return RECORD_HEADER_BYTES + round_up(header->body_bytes, RECORD_ALIGNMENT);
}

uint64_t record_bytes(const struct record_header *header)
{
    return record_payload_offset(header) + header->payload_bytes;
}

uint64_t record_sequence_before(const struct record_header *header)
{
    return header->sequence - header->completes;
}

void run_encode(const struct run *run, struct bytes *out)
{
    bytes_put_u64(out, run->number);
    bytes_put_i64(out, run->start_step);
    bytes_put_u64(out, run->start_run);
}

struct run run_scan(struct scanner *in)
{
    struct run run = {.number = scan_u64(in)};
    run.start_step = scan_i64(in);
    run.start_run = scan_u64(in);
    return run;
}

void piece_encode(const struct piece *piece, struct bytes *out)
{
    run_encode(&piece->run, out);
    bytes_put_u32(out, piece->placement.rank);
    bytes_put_u32(out, piece->placement.world_size);
    bytes_put_u32(out, piece->placement.host);
    bytes_put_u32(out, piece->placement.hosts);
    bytes_put_u64(out, piece->client);
    bytes_put_u64(out, piece->number);
    bytes_put_u64(out, piece->pushed_at);
}

static bool scan_piece(struct scanner *in, uint64_t payload_bytes, struct record_content *content)
{
    struct piece *piece = &content->piece;
    piece->placement.rank = scan_u32(in);
    piece->placement.world_size = scan_u32(in);
    piece->placement.host = scan_u32(in);
    piece->placement.hosts = scan_u32(in);
    piece->client = scan_u64(in);
    piece->number = scan_u64(in);
    piece->pushed_at = scan_u64(in);
    struct error malformed;
    return !in->failed && descriptor_decode(in->at, in->left, &content->update, &malformed) &&
           update_payload_bytes(&content->update) == payload_bytes;
}

bool record_content_decode(const struct record_header *header, const uint8_t *body,
                           struct record_content *content, struct error *error)
{
    struct scanner in = scanner_over(body, header->body_bytes);
    *content = (struct record_content){.piece.run = run_scan(&in)};
    if (!in.failed &&
        (header->type == RECORD_RUN || scan_piece(&in, header->payload_bytes, content)))
        return true;
    update_free(&content->update);
    return failure(error, ERROR_DAMAGED, "a record's body is malformed");
}
