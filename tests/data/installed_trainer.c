/* A user's program, which test_install.py builds against the installed library. */
#include <stdio.h>

#include <steprelay/steprelay.h>

int main(void)
{
    const int64_t keys[] = {7, 9};
    const float values[][2] = {{1, 2}, {3, 4}};
    const struct steprelay_rows rows = {.id = 3,
                                        .count = 2,
                                        .width = 2,
                                        .key_type = STEPRELAY_INT64,
                                        .value_type = STEPRELAY_FLOAT32,
                                        .keys = keys,
                                        .values = values};
    struct steprelay_error error;
    struct steprelay *relay = steprelay_connect("ctr", NULL, &error);
    if (!relay || !steprelay_push_sparse(relay, 5, &rows, 1, &error) ||
        !steprelay_flush(relay, STEPRELAY_DELIVERED, NULL, 0, STEPRELAY_USUAL_TIMEOUT, &error) ||
        !steprelay_close(relay, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    return 0;
}
