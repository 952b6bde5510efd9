/* Pushes optimizer state through the C API, at a step for each config: state_case SOCKET CONFIG...
 * An empty one stands for NULL. */
#include <stdio.h>
#include <stdlib.h>
#include <steprelay/steprelay.h>

int main(int argc, char **argv)
{
    static const float values[] = {0, 1, 2, 3, 4, 5};
    static const size_t shape[] = {2, 3};
    static const int64_t iterations = 7;
    const struct steprelay_tensor moment = {
        .name = "m", .type = STEPRELAY_FLOAT32, .dimensions = 2, .shape = shape, .values = values};
    const struct steprelay_tensor weights[] = {
        moment, {.type = STEPRELAY_INT64, .values = &iterations}, moment};
    struct steprelay_options options = STEPRELAY_OPTIONS_INIT;
    struct steprelay_error error;
    if (argc < 2)
        return EXIT_FAILURE;
    options.socket = argv[1];
    options.buffer_bytes = 1 << 20;
    struct steprelay *relay = steprelay_connect("ctr", &options, &error);
    if (!relay)
        return EXIT_FAILURE;
    for (int i = 2; i < argc; i++) {
        const char *config = argv[i][0] ? argv[i] : NULL;
        bool done =
            steprelay_push_state(relay, i - 1, config, weights, 3, &error) &&
            steprelay_flush(relay, STEPRELAY_DELIVERED, NULL, 0, STEPRELAY_USUAL_TIMEOUT, &error);
        puts(done ? "delivered" : error.message);
    }
    return steprelay_close(relay, &error) ? EXIT_SUCCESS : EXIT_FAILURE;
}
