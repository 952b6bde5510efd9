/* Prints the updates that a sink holds, and the sum of their float32 values.
 *
 *     cc follow.c $(pkg-config --cflags --libs steprelay-reader) -o follow
 *     ./follow kafka://localhost:9092/ctr-updates */
#include <inttypes.h>
#include <stdio.h>
#include <steprelay/reader.h>

static double sum_of(const struct steprelay_entry *entry)
{
    const float *values = entry->values;
    size_t count = entry->value_type == STEPRELAY_FLOAT32;
    double sum = 0;
    for (size_t i = 0; i < entry->dimensions; i++)
        count *= entry->shape[i];
    for (size_t i = 0; i < count; i++)
        sum += values[i];
    return sum;
}

int main(int count, char **words)
{
    struct steprelay_source source = STEPRELAY_SOURCE_INIT(count > 1 ? words[1] : NULL);
    struct steprelay_follow_options options = STEPRELAY_FOLLOW_OPTIONS_INIT;
    struct steprelay_error error;
    struct steprelay_update *update;
    options.wait = false;

    struct steprelay_reader *reader = steprelay_follow(&source, &options, &error);
    bool ok = reader != NULL;
    while (ok && (ok = steprelay_next(reader, &update, &error)) && update) {
        for (size_t i = 0; i < update->entry_count; i++)
            printf("step %" PRId64 ", id %" PRId64 ": %g\n", update->step, update->entries[i]->id,
                   sum_of(update->entries[i]));
        steprelay_release(update);
    }
    steprelay_unfollow(reader);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
