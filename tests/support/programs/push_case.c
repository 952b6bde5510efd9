/* Pushes one update through the C API as a new run, and waits until it is delivered.
 *
 *   push_case SOCKET STREAM shared|inline sparse STEP [ID ROWS WIDTH KEY_TYPE OFFSET KEYS
 * VALUES]... push_case SOCKET STREAM shared|inline dense STEP [ID SHAPE VALUES]...
 *
 * KEYS and VALUES are files of raw numbers. A SHAPE is like "6,4", and empty for a scalar. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <steprelay/steprelay.h>
#include <string.h>

enum {
    MAX_ENTRIES = 32,
    MAX_DIMENSIONS = 8,
    TABLE_ARGUMENTS = 7,
    TENSOR_ARGUMENTS = 3
};

static const void *load(const char *path)
{
    static char pool[1 << 22];
    static size_t used;
    const char *data = pool + used;
    FILE *file = fopen(path, "rb");
    if (!file)
        err(2, "%s", path);
    used += fread(pool + used, 1, sizeof pool - used, file);
    if (!feof(file) || fclose(file) != 0)
        errx(2, "cannot read all of %s", path);
    return data;
}

static bool push_sparse(struct steprelay *relay, int64_t step, char **next, size_t count,
                        struct steprelay_error *error)
{
    struct steprelay_rows tables[MAX_ENTRIES];
    for (size_t i = 0; i < count; i++, next += TABLE_ARGUMENTS)
        tables[i] = (struct steprelay_rows){
            .id = strtoll(next[0], NULL, 10),
            .count = strtoull(next[1], NULL, 10),
            .width = strtoull(next[2], NULL, 10),
            .key_type = strcmp(next[3], "int32") == 0 ? STEPRELAY_INT32 : STEPRELAY_INT64,
            .value_type = STEPRELAY_FLOAT32,
            .key_offset = strtoll(next[4], NULL, 10),
            .keys = load(next[5]),
            .values = load(next[6]),
        };
    return steprelay_push_sparse(relay, step, tables, count, error);
}

static bool push_dense(struct steprelay *relay, int64_t step, char **next, size_t count,
                       struct steprelay_error *error)
{
    struct steprelay_tensor tensors[MAX_ENTRIES];
    size_t shapes[MAX_ENTRIES][MAX_DIMENSIONS];
    for (size_t i = 0; i < count; i++, next += TENSOR_ARGUMENTS) {
        tensors[i] = (struct steprelay_tensor){
            .id = strtoll(next[0], NULL, 10),
            .type = STEPRELAY_FLOAT32,
            .shape = shapes[i],
            .values = load(next[2]),
        };
        for (char *at = next[1]; *at && tensors[i].dimensions < MAX_DIMENSIONS; at += *at == ',')
            shapes[i][tensors[i].dimensions++] = strtoull(at, &at, 10);
    }
    return steprelay_push_dense(relay, step, tensors, count, error);
}

int main(int argc, char **argv)
{
    if (argc < 6)
        errx(2, "too few arguments");
    bool sparse = strcmp(argv[4], "sparse") == 0;
    int64_t step = strtoll(argv[5], NULL, 10);
    size_t count = (size_t)(argc - 6) / (sparse ? TABLE_ARGUMENTS : TENSOR_ARGUMENTS);
    if (count > MAX_ENTRIES)
        errx(2, "too many entries");

    struct steprelay_options options = STEPRELAY_OPTIONS_INIT;
    options.socket = argv[1];
    options.inline_payloads = strcmp(argv[3], "inline") == 0;
    options.start_step = step - 1;
    options.buffer_bytes = 1 << 20;
    options.timeout = 120;
    struct steprelay_error error;
    struct steprelay *relay = steprelay_connect(argv[2], &options, &error);
    if (!relay || !(sparse ? push_sparse : push_dense)(relay, step, argv + 6, count, &error) ||
        !steprelay_flush(relay, STEPRELAY_DELIVERED, NULL, 0, STEPRELAY_USUAL_TIMEOUT, &error)) {
        steprelay_abandon(relay);
        errx(1, "%s", error.message);
    }
    if (!steprelay_close(relay, &error))
        errx(1, "%s", error.message);
    return 0;
}
