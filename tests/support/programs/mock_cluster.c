/* librdkafka's mock cluster, for answers that a real broker cannot be made to give.
 *
 * It makes the topic that its argument names and prints its address. Then, for each line
 * "API_KEY ERROR_CODE DELAY_MS" on standard input, it arranges that answer to one more request of
 * that kind, and prints "ok". It ends with its input. */
#include <librdkafka/rdkafka.h>
#include <librdkafka/rdkafka_mock.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    BROKER_ID = 1,
    LINE_BYTES = 256
};

static void say(const char *line)
{
    if (puts(line) < 0 || fflush(stdout) != 0)
        abort();
}

int main(int argc, char **argv)
{
    char line[LINE_BYTES];
    if (argc != 2)
        return EXIT_FAILURE;
    rd_kafka_t *handle = rd_kafka_new(RD_KAFKA_PRODUCER, NULL, line, sizeof line);
    rd_kafka_mock_cluster_t *cluster = handle ? rd_kafka_mock_cluster_new(handle, 1) : NULL;
    if (!cluster || rd_kafka_mock_topic_create(cluster, argv[1], 1, 1))
        return EXIT_FAILURE;
    say(rd_kafka_mock_cluster_bootstraps(cluster));

    while (fgets(line, sizeof line, stdin)) {
        char *at = line;
        int16_t api_key = (int16_t)strtol(at, &at, 10);
        int code = (int)strtol(at, &at, 10);
        int delay_ms = (int)strtol(at, &at, 10);
        rd_kafka_mock_broker_push_request_error_rtts(cluster, BROKER_ID, api_key, 1, code,
                                                     delay_ms);
        say("ok");
    }
    rd_kafka_mock_cluster_destroy(cluster);
    rd_kafka_destroy(handle);
    return EXIT_SUCCESS;
}
