/* Pushes three steps to the stream `ctr`, at the socket that STEPRELAY_SOCKET names.
 *
 *   cc push.c $(pkg-config --cflags --libs steprelay) -o push */
#include <stdio.h>
#include <steprelay/steprelay.h>

static bool train(struct steprelay *relay, struct steprelay_error *error)
{
    const int64_t keys[2] = {17, 4711};
    float rows[2][4] = {{0}};
    float bias[4] = {0};
    const size_t bias_shape[] = {4};

    const struct steprelay_rows table = {
        .id = 0,
        .name = "user",
        .count = 2,
        .width = 4,
        .key_type = STEPRELAY_INT64,
        .value_type = STEPRELAY_FLOAT32,
        .keys = keys,
        .values = rows,
    };
    const struct steprelay_tensor tensor = {
        .id = 0,
        .name = "mlp/bias",
        .type = STEPRELAY_FLOAT32,
        .dimensions = 1,
        .shape = bias_shape,
        .values = bias,
    };
    for (int64_t step = 1; step <= 3; step++) {
        rows[0][0] += 0.5F;
        bias[0] -= 0.25F;
        if (!steprelay_push_sparse(relay, step, &table, 1, error) ||
            !steprelay_push_dense(relay, step, &tensor, 1, error))
            return false;
    }
    return steprelay_flush(relay, STEPRELAY_DELIVERED, NULL, 0, STEPRELAY_USUAL_TIMEOUT, error);
}

int main(void)
{
    struct steprelay_options options = STEPRELAY_OPTIONS_INIT;
    options.start_step = 0; /* training from scratch: a new run */
    struct steprelay_error error;
    struct steprelay *relay = steprelay_connect("ctr", &options, &error);
    bool trained = relay && train(relay, &error);
    if (!trained)
        fprintf(stderr, "%s\n", error.message);
    if (!steprelay_close(relay, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    return trained ? 0 : 1;
}
