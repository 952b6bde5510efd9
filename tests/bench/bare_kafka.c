/* The limit that the Kafka sink is measured against: librdkafka alone, idempotent, with acks=all,
 * sending from the caller's memory. The benchmark calls it through ctypes. */
#include <librdkafka/rdkafka.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

enum {
    PATIENCE_MS = 120000
};

struct bare {
    rd_kafka_t *handle;
    rd_kafka_topic_t *topic;
    long unreported;
    long failed;
};

EXPORTED struct bare *bare_open(const char *brokers, const char *topic, const char *linger_ms);
EXPORTED long bare_produce(struct bare *bare, void *frame, size_t size, long count);
EXPORTED long bare_wait(struct bare *bare);
EXPORTED void bare_close(struct bare *bare);

static void on_report(rd_kafka_t *handle, const rd_kafka_message_t *report, void *context)
{
    struct bare *bare = context;
    (void)handle;
    bare->unreported--;
    bare->failed += report->err != RD_KAFKA_RESP_ERR_NO_ERROR;
}

struct bare *bare_open(const char *brokers, const char *topic, const char *linger_ms)
{
    const char *const settings[][2] = {
        {"bootstrap.servers", brokers},
        {"enable.idempotence", "true"},
        {"acks", "all"},
        {"linger.ms", linger_ms},
        {"socket.nagle.disable", "true"},
        {"message.max.bytes", "100000000"},
    };
    struct bare *bare = calloc(1, sizeof *bare);
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    if (!bare)
        abort();
    for (size_t i = 0; i < sizeof settings / sizeof settings[0]; i++)
        if (rd_kafka_conf_set(conf, settings[i][0], settings[i][1], NULL, 0) != RD_KAFKA_CONF_OK)
            abort();
    rd_kafka_conf_set_opaque(conf, bare);
    rd_kafka_conf_set_dr_msg_cb(conf, on_report);
    bare->handle = rd_kafka_new(RD_KAFKA_PRODUCER, conf, NULL, 0);
    if (!bare->handle)
        abort();
    bare->topic = rd_kafka_topic_new(bare->handle, topic, NULL);
    return bare;
}

/* Both return how many records have failed so far. */
long bare_produce(struct bare *bare, void *frame, size_t size, long count)
{
    while (count > 0) {
        if (rd_kafka_produce(bare->topic, 0, 0, frame, size, NULL, 0, NULL) == 0) {
            bare->unreported++;
            count--;
        } else if (rd_kafka_last_error() != RD_KAFKA_RESP_ERR__QUEUE_FULL ||
                   rd_kafka_poll(bare->handle, PATIENCE_MS) == 0) {
            return bare->failed + count;
        }
    }
    return bare->failed;
}

long bare_wait(struct bare *bare)
{
    rd_kafka_flush(bare->handle, PATIENCE_MS);
    return bare->failed + bare->unreported;
}

void bare_close(struct bare *bare)
{
    rd_kafka_topic_destroy(bare->topic);
    rd_kafka_destroy(bare->handle);
    free(bare);
}
