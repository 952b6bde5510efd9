#include "sink/kafka_producer.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "sink/kafka_record.h"
#include "sink/kafka_settings.h"
#include "sink/kafka_topic.h"

/* After so long without a write, another host may have taken the topic over. */
#define IDLE_TIME SECOND
/* Small frames keep to the start of the ring, so that the rest is never touched. */
#define MIN_RING_IN_USE (4 * MIB)
/* librdkafka holds its own copy of each header. */
#define MAX_HEADER_BYTES_UNDER_WAY MIB

static const char action[] = "write to";

struct slot {
    uint64_t start; /* in the ring */
    uint64_t end;
    uint64_t header_bytes;
    uint64_t batch_bytes;
    struct kafka_mark mark;
    bool indivisible;
    /* From the delivery report. After an error, reports can come in any order. */
    bool reported;
    rd_kafka_resp_err_t code;
    int64_t offset;
};

struct kafka_producer {
    struct kafka_client client;
    struct kafka_outcome *outcome;
    int64_t next_offset; /* that the oldest slot must get */
    uint64_t sent_at;    /* 0 before the first record */
    bool failed;
    struct error failure;

    uint8_t *ring;
    uint64_t ring_bytes;
    uint64_t largest_frame;
    uint64_t header_bytes;
    struct slot slots[KAFKA_MAX_UNDER_WAY];
    unsigned oldest;
    unsigned count;
};

static struct slot *slot_at(struct kafka_producer *producer, unsigned index)
{
    return &producer->slots[(producer->oldest + index) % KAFKA_MAX_UNDER_WAY];
}

static void on_report(rd_kafka_t *handle, const rd_kafka_message_t *report, void *context)
{
    (void)handle;
    (void)context;
    struct slot *slot = report->_private;
    slot->reported = true;
    slot->code = report->err;
    slot->offset = report->offset;
}

struct kafka_producer *kafka_producer_open(struct kafka_owner *owner, int64_t end,
                                           uint64_t max_batch_bytes, uint64_t ring_bytes,
                                           struct kafka_outcome *outcome, struct error *error)
{
    rd_kafka_conf_t *settings =
        kafka_settings_for_producer(&owner->config->kafka, max_batch_bytes, error);
    if (!settings)
        return NULL;
    rd_kafka_conf_set_dr_msg_cb(settings, on_report);
    struct kafka_producer *producer = alloc_zeroed(1, sizeof *producer);
    producer->outcome = outcome;
    producer->next_offset = end;
    producer->ring = alloc_checked(malloc(ring_bytes));
    producer->ring_bytes = ring_bytes;
    int32_t leader = 0;
    if (kafka_client_open(&producer->client, owner, RD_KAFKA_PRODUCER, settings, error) &&
        kafka_topic_find(&producer->client, &leader, error))
        return producer;
    kafka_producer_close(producer);
    return NULL;
}

void kafka_producer_close(struct kafka_producer *producer)
{
    if (!producer)
        return;
    /* First, since librdkafka may still be sending from the ring. */
    kafka_client_close(&producer->client);
    free(producer->ring);
    free(producer);
}

static bool has_landed(const struct slot *slot)
{
    return slot->reported && !slot->code && slot->offset >= 0;
}

static void note_landed(struct kafka_producer *producer, const struct slot *slot)
{
    producer->outcome->landed = slot->mark;
    producer->outcome->landed_end = slot->offset + 1;
}

static void confirm_landed(struct kafka_producer *producer)
{
    struct kafka_owner *owner = producer->client.owner;
    unsigned before = producer->count;
    for (; producer->count > 0; producer->count--) {
        const struct slot *slot = slot_at(producer, 0);
        if (!has_landed(slot) || slot->offset != producer->next_offset)
            break;
        note_landed(producer, slot);
        producer->next_offset++;
        if (slot->mark.whole) {
            producer->outcome->progress.confirmed++;
            producer->outcome->progress.bookmark = (uint64_t)producer->next_offset;
        }
        producer->header_bytes -= slot->header_bytes;
        producer->oldest = (producer->oldest + 1) % KAFKA_MAX_UNDER_WAY;
    }
    if (producer->count < before) {
        atomic_store(&owner->loud_lines, 0);
        owner->host->progressed(owner->host->context);
    }
}

static bool all_reported(struct kafka_producer *producer)
{
    for (unsigned i = 0; i < producer->count; i++)
        if (!slot_at(producer, i)->reported)
            return false;
    return true;
}

/* Sends nothing more, and waits for the request in flight. If that landed only after the tail had
 * been read again, it would be written twice. */
static void halt(struct kafka_producer *producer)
{
    struct kafka_client *client = &producer->client;
    struct error ignored;
    uint64_t since = clock_steady();
    do {
        /* In each turn, because a failed request goes back into the queue. */
        rd_kafka_purge(client->handle, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_NON_BLOCKING);
        rd_kafka_poll(client->handle, all_reported(producer) ? 0 : KAFKA_POLL_MS);
    } while (!all_reported(producer) && kafka_client_may_wait(client, since, action, &ignored));
    confirm_landed(producer);
    for (unsigned i = 0; i < producer->count && has_landed(slot_at(producer, i)); i++)
        note_landed(producer, slot_at(producer, i));
}

static bool is_too_large(rd_kafka_resp_err_t code)
{
    return code == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE ||
           code == RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE;
}

static void explain_too_large(struct kafka_producer *producer, struct error *error)
{
    const char *topic = rd_kafka_topic_name(producer->client.topic);
    const struct slot *first = slot_at(producer, 0);
    uint64_t bytes = 0;
    for (unsigned i = 0; i < producer->count && is_too_large(slot_at(producer, i)->code); i++)
        bytes += slot_at(producer, i)->batch_bytes;
    if (bytes == first->batch_bytes && first->indivisible) {
        error_set(error, ERROR_LIMIT,
                  "topic \"%s\" rejects a record of %" PRIu64 " bytes that cannot be split; raise "
                  "the topic's max.message.bytes to at least that",
                  topic, bytes);
        return;
    }
    producer->outcome->rejected_bytes = bytes;
    error_set(error, ERROR_STALE, "topic \"%s\" rejects a batch of %" PRIu64 " bytes", topic,
              bytes);
}

static bool is_purge(rd_kafka_resp_err_t code)
{
    return code == RD_KAFKA_RESP_ERR__PURGE_QUEUE || code == RD_KAFKA_RESP_ERR__PURGE_INFLIGHT;
}

/* The oldest record's fate is the cause; that of the others only follows from it. */
static void explain(struct kafka_producer *producer, rd_kafka_resp_err_t otherwise,
                    struct error *error)
{
    struct kafka_client *client = &producer->client;
    const char *topic = rd_kafka_topic_name(client->topic);
    const struct slot *slot = producer->count > 0 ? slot_at(producer, 0) : NULL;
    bool answered = slot && slot->reported && !is_purge(slot->code);
    char detail[KAFKA_CAUSE_BYTES] = "";
    rd_kafka_resp_err_t fatal = rd_kafka_fatal_error(client->handle, detail, sizeof detail);
    if (answered && is_too_large(slot->code))
        explain_too_large(producer, error);
    else if (answered && slot->code)
        kafka_explain_refusal(client, action, slot->code, NULL, error);
    else if (answered && slot->offset < 0)
        error_set(error, ERROR_STALE, "topic \"%s\" confirmed a record without an offset", topic);
    else if (answered)
        error_set(error, ERROR_STALE,
                  "a record landed at offset %" PRId64 " of topic \"%s\", not at %" PRId64
                  "; let only one sink write to the partition",
                  slot->offset, topic, producer->next_offset);
    else if (otherwise == RD_KAFKA_RESP_ERR__FATAL)
        kafka_explain_refusal(client, action, fatal, detail, error);
    else
        kafka_explain_refusal(client, action, otherwise, NULL, error);
}

static bool fail(struct kafka_producer *producer, rd_kafka_resp_err_t code, struct error *error)
{
    /* Before the halt, whose own events would hide the cause. */
    if (code == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
        kafka_explain_outage(&producer->client, action, &producer->failure);
    halt(producer);
    if (code != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
        explain(producer, code, &producer->failure);
    producer->failed = true;
    *error = producer->failure;
    return false;
}

static bool collect(struct kafka_producer *producer, int timeout_ms, struct error *error)
{
    struct kafka_client *client = &producer->client;
    if (producer->failed) {
        *error = producer->failure;
        return false;
    }
    rd_kafka_poll(client->handle, timeout_ms);
    confirm_landed(producer);
    if (producer->count == 0)
        return true;
    if (slot_at(producer, 0)->reported || rd_kafka_fatal_error(client->handle, NULL, 0))
        return fail(producer, RD_KAFKA_RESP_ERR__FATAL, error);
    /* Left to retry, the records could land hours later, on top of another host's. */
    if (client->down_since != 0)
        return fail(producer, RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN, error);
    return timeout_ms == 0 || kafka_client_may_go_on(client, error);
}

bool kafka_producer_settle(struct kafka_producer *producer, bool wait, struct error *error)
{
    bool ok = collect(producer, 0, error);
    while (ok && wait && producer->count > 0)
        ok = collect(producer, KAFKA_POLL_MS, error);
    return ok;
}

static bool find_room(struct kafka_producer *producer, uint64_t size, uint64_t *start)
{
    *start = 0;
    if (producer->count == 0)
        return true;
    if (producer->count == KAFKA_MAX_UNDER_WAY ||
        producer->header_bytes > MAX_HEADER_BYTES_UNDER_WAY)
        return false;
    uint64_t in_use = min_u64(producer->ring_bytes, MIN_RING_IN_USE + 3 * producer->largest_frame);
    uint64_t oldest_start = slot_at(producer, 0)->start;
    uint64_t newest_end = slot_at(producer, producer->count - 1)->end;
    bool wrapped = newest_end <= oldest_start;
    if (newest_end + size <= (wrapped ? oldest_start : in_use)) {
        *start = newest_end;
        return true;
    }
    return !wrapped && size <= oldest_start;
}

uint8_t *kafka_producer_reserve(struct kafka_producer *producer, uint64_t size, struct error *error)
{
    assert(size > 0 && size <= producer->ring_bytes);
    producer->largest_frame = max_u64(producer->largest_frame, size);
    uint64_t start = 0;
    bool ok = collect(producer, 0, error) && kafka_client_may_go_on(&producer->client, error);
    while (ok && !find_room(producer, size, &start))
        ok = collect(producer, KAFKA_POLL_MS, error);
    return ok ? producer->ring + start : NULL;
}

static bool check_end(struct kafka_producer *producer, struct error *error)
{
    struct kafka_client *client = &producer->client;
    if (!kafka_producer_settle(producer, true, error))
        return false;
    /* Brokers close idle connections, so this need not be an outage. */
    if (client->down_since != 0)
        return failure(error, ERROR_STALE, "the connection was lost while the sink was idle");
    int64_t end = 0;
    if (!kafka_client_offset(client, RD_KAFKA_OFFSET_END, &end, error))
        return false;
    if (end != producer->next_offset)
        return failure(error, ERROR_STALE,
                       "topic \"%s\" ends at offset %" PRId64 ", not at %" PRId64
                       "; let only one sink write to the partition",
                       rd_kafka_topic_name(client->topic), end, producer->next_offset);
    return true;
}

bool kafka_producer_send(struct kafka_producer *producer, const struct kafka_record *record,
                         struct error *error)
{
    struct kafka_client *client = &producer->client;
    bool in_doubt = producer->sent_at == 0 || clock_steady() - producer->sent_at > IDLE_TIME ||
                    client->cause || client->down_since != 0;
    if (in_doubt && !check_end(producer, error))
        return false;

    uint64_t start = (uint64_t)(record->frame - producer->ring);
    size_t key_bytes = strlen(record->key);
    size_t header_bytes = strlen(record->header);
    struct slot *slot = slot_at(producer, producer->count);
    *slot = (struct slot){
        .start = start,
        .end = start + record->frame_bytes,
        .header_bytes = header_bytes,
        .batch_bytes = kafka_batch_bytes(key_bytes, record->frame_bytes, header_bytes),
        .mark = record->mark,
        .indivisible = record->indivisible,
    };
    rd_kafka_resp_err_t code = rd_kafka_producev(
        client->handle, RD_KAFKA_V_RKT(client->topic), RD_KAFKA_V_PARTITION(client->partition),
        RD_KAFKA_V_KEY(record->key, key_bytes),
        RD_KAFKA_V_VALUE(producer->ring + start, record->frame_bytes),
        RD_KAFKA_V_HEADER(KAFKA_HEADER_NAME, record->header, (ssize_t)header_bytes),
        RD_KAFKA_V_OPAQUE(slot), RD_KAFKA_V_END);
    if (code)
        return fail(producer, code, error);
    producer->count++;
    producer->header_bytes += header_bytes;
    producer->sent_at = clock_steady();
    return true;
}
