/* The repair after a restore, in libsteprelay-reader. A trainer that restored a checkpoint has lost
 * what it learnt after it, and replicas have not. These calls give the keys whose current rows it
 * must push again, or delete if it has none. The manual's page on restoring has the rules. */
#ifndef STEPRELAY_STALE_H
#define STEPRELAY_STALE_H

#include <steprelay/reader.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

struct steprelay_stale_table {
    int64_t id;
    enum steprelay_type key_type; /* as it was last pushed, or int64 if a key does not fit that */
    void *keys;                   /* distinct and rising; the caller may write to them */
    size_t count;                 /* at least 1 */
};

struct steprelay_stale {
    size_t table_count;
    struct steprelay_stale_table *tables; /* by rising id */
    /* The sink's history begins at the checkpoint. Replicas that start empty need every row, which
     * an earlier run may not have finished sending. */
    bool predates_sink;
};

/* The current run, as steprelay_describe gives it. Set `size` to the struct's. */
struct steprelay_restore {
    size_t size;
    uint64_t run;
    int64_t start_step;
    uint64_t start_run;
    int64_t silent_start_step;
    size_t hosts;
    double timeout; /* in seconds, for each wait */
};

/* The two halves of steprelay_stale_keys that need no connection: whether a location is a sink's
 * destination, however it is spelt, and the search of a sink to which all has been delivered. */
STEPRELAY_API bool steprelay_same_destination(const char *location, const char *destination);
STEPRELAY_API struct steprelay_stale *steprelay_find_stale(const struct steprelay_source *source,
                                                           const struct steprelay_restore *restore,
                                                           struct steprelay_error *error);
/* Takes NULL too. */
STEPRELAY_API void steprelay_stale_free(struct steprelay_stale *stale);

/* Waits until earlier runs' backlog is in the sink, and searches it. The source's location may also
 * be a sink's name. If it or `source` is NULL, it is the stream's first sink. NULL on failure;
 * after STEPRELAY_GAP, push every row. It is inline so that neither library needs the other. */
static inline struct steprelay_stale *steprelay_stale_keys(struct steprelay *relay,
                                                           const struct steprelay_source *source,
                                                           struct steprelay_error *error)
{
    struct steprelay_source chosen = STEPRELAY_SOURCE_INIT(NULL);
    struct steprelay_info info;
    char name[256] = "";
    const char *names[] = {name};
    size_t matches = 0;
    if (source)
        chosen = *source;
    const char *given = chosen.location;
    steprelay_describe(relay, &info);
    for (size_t i = 0; i < info.sink_count; i++) {
        struct steprelay_sink sink = steprelay_sink_at(relay, i);
        if (given ? strcmp(given, sink.name) == 0 ||
                        steprelay_same_destination(given, sink.destination)
                  : i == 0) {
            strncpy(name, sink.name, sizeof name - 1);
            matches++;
        }
    }
    if (!steprelay_flush(relay, STEPRELAY_DELIVERED, names, matches == 1, info.timeout, error))
        return NULL;
    /* A flush may connect anew, which ends the life of a sink's text. */
    for (size_t i = 0; steprelay_sink_at(relay, i).name; i++)
        if (strcmp(given ? given : name, steprelay_sink_at(relay, i).name) == 0)
            chosen.location = steprelay_sink_at(relay, i).destination;
    struct steprelay_restore restore = {
        sizeof restore,         info.run,   info.start_step, info.start_run,
        info.silent_start_step, info.hosts, info.timeout};
    return steprelay_find_stale(&chosen, &restore, error);
}

#ifdef __cplusplus
}
#endif

#endif
