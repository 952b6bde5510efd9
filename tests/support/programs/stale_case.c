/* Restores a step of the stream ctr through the C API, and prints the stale keys, which are int64.
 *
 *   stale_case SOCKET STEP [SOURCE] */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <steprelay/stale.h>

int main(int argc, char **argv)
{
    struct steprelay_options options = STEPRELAY_OPTIONS_INIT;
    struct steprelay_error error;
    if (argc < 3)
        errx(2, "usage: stale_case SOCKET STEP [SOURCE]");
    options.socket = argv[1];
    options.start_step = strtoll(argv[2], NULL, 10);
    options.buffer_bytes = 1 << 20;
    struct steprelay *relay = steprelay_connect("ctr", &options, &error);
    if (!relay)
        errx(1, "%s", error.message);

    struct steprelay_source source = STEPRELAY_SOURCE_INIT(argv[3]);
    struct steprelay_stale *stale = steprelay_stale_keys(relay, argc > 3 ? &source : NULL, &error);
    if (!stale && error.code != STEPRELAY_GAP)
        errx(1, "%s", error.message);
    if (!stale)
        puts("every row");
    for (size_t i = 0; stale && i < stale->table_count; i++) {
        printf("%" PRId64 ":", stale->tables[i].id);
        for (size_t j = 0; j < stale->tables[i].count; j++)
            printf(" %" PRId64, ((const int64_t *)stale->tables[i].keys)[j]);
        putchar('\n');
    }
    steprelay_stale_free(stale);
    return !steprelay_close(relay, &error);
}
