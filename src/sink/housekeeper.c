#include "sink/housekeeper.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/thread.h"
#include "compact/compact.h"
#include "compact/expire.h"

#define SHORTEST_REST (200 * MILLISECOND)
#define LONGEST_REST (600 * SECOND)
#define FIRST_RETRY SECOND
/* A fold that was put off is made once no frame has come for a second for each of these. */
#define BYTES_PER_QUIET_SECOND (64 * MIB)

enum {
    REST_PER_WORK = 3 /* compaction takes at most a quarter of the time */
};

struct chore {
    atomic_uint_fast64_t due_at; /* steady clock, or NO_DEADLINE */
    uint64_t not_before;
    uint64_t retry_delay; /* 0 unless the last try failed */
};

struct housekeeper {
    const char *stream;
    const struct sink_config *config;
    pthread_t thread;
    bool started;
    struct bell bell;
    atomic_bool stopping;
    struct chore folding;
    struct chore expiring;
    atomic_uint_fast64_t delivered_at;
    uint64_t quiet_needed; /* 0 unless a fold was put off */
    /* Doubles with each such fold, so that a stream with long pauses gets only a few. */
    uint64_t quiet_unit;
};

struct housekeeper *housekeeper_create(const char *stream, const struct sink_config *config)
{
    struct housekeeper *keeper = alloc_zeroed(1, sizeof *keeper);
    keeper->stream = stream;
    keeper->config = config;
    keeper->folding.due_at = keeper->expiring.due_at = NO_DEADLINE;
    keeper->quiet_unit = SECOND;
    bell_init(&keeper->bell);
    return keeper;
}

void housekeeper_destroy(struct housekeeper *keeper)
{
    keeper->stopping = true;
    bell_ring(&keeper->bell);
    if (keeper->started)
        pthread_join(keeper->thread, NULL);
    bell_destroy(&keeper->bell);
    free(keeper);
}

static bool is_stopping(void *context)
{
    return ((struct housekeeper *)context)->stopping;
}

/* Returns whether that is sooner than before. */
static bool schedule(struct chore *chore, uint64_t due_in)
{
    uint64_t now = clock_steady();
    uint64_t time = now + min_u64(due_in, NO_DEADLINE - now);
    uint_fast64_t known = chore->due_at;
    while (time < known)
        if (atomic_compare_exchange_weak(&chore->due_at, &known, time))
            return true;
    return false;
}

static void log_failure(const struct housekeeper *keeper, const struct error *error)
{
    log_event(LEVEL_WARNING, "compaction_failed", LOG_TEXT("stream", keeper->stream),
              LOG_TEXT("sink", keeper->config->name), LOG_TEXT("error", error->text));
}

static uint64_t time_until_quiet(const struct housekeeper *keeper)
{
    uint64_t quiet_at = keeper->delivered_at + keeper->quiet_needed;
    return quiet_at - min_u64(clock_steady(), quiet_at);
}

static void await_quiet(struct housekeeper *keeper, uint64_t put_off_bytes)
{
    keeper->quiet_needed = 0;
    if (put_off_bytes == 0)
        return;
    keeper->quiet_needed = keeper->quiet_unit * (1 + put_off_bytes / BYTES_PER_QUIET_SECOND);
    (void)schedule(&keeper->folding, time_until_quiet(keeper));
}

static bool fold(struct housekeeper *keeper, struct error *error)
{
    bool is_quiet = keeper->quiet_needed > 0 && time_until_quiet(keeper) == 0;
    struct compact_request request = {.keep_last = keeper->config->directory.keep_last,
                                      .is_thorough = is_quiet,
                                      .interrupter = {is_stopping, keeper}};
    struct compact_result result;
    uint64_t began = clock_steady();
    bool folded = compact_directory(keeper->config->directory.path, &request, &result, error);
    uint64_t took = clock_steady() - began;
    keeper->folding.not_before = clock_steady() + max_u64(SHORTEST_REST, REST_PER_WORK * took);
    if (is_quiet && result.folds > 0)
        keeper->quiet_unit *= 2;
    await_quiet(keeper, result.put_off_bytes);
    if (folded && result.was_busy)
        (void)schedule(&keeper->folding, 0);
    if (folded && result.folds > 0)
        log_event(LEVEL_INFO, "compacted", LOG_TEXT("stream", keeper->stream),
                  LOG_TEXT("sink", keeper->config->name),
                  LOG_INT("through_step", result.through_step), LOG_INT("frames", result.frames),
                  LOG_INT("folds", result.folds), LOG_INT("bytes", result.fold_bytes),
                  LOG_SECONDS("duration", took));
    return folded;
}

static bool expire(struct housekeeper *keeper, struct error *error)
{
    const struct directory_config *directory = &keeper->config->directory;
    struct expiry expiry;
    if (!expire_set_aside(directory->path, directory->set_aside_life,
                          &(struct interrupter){is_stopping, keeper}, &expiry, error))
        return false;
    (void)schedule(&keeper->expiring, expiry.next_in);
    if (expiry.frames > 0)
        log_event(LEVEL_INFO, "set_aside_expired", LOG_TEXT("stream", keeper->stream),
                  LOG_TEXT("sink", keeper->config->name), LOG_INT("frames", expiry.frames));
    return true;
}

static uint64_t next_time(struct chore *chore)
{
    return max_u64(chore->due_at, chore->not_before);
}

static void do_if_due(struct housekeeper *keeper, struct chore *chore,
                      bool (*work)(struct housekeeper *keeper, struct error *error))
{
    struct error error;
    if (clock_steady() < next_time(chore))
        return;
    chore->due_at = NO_DEADLINE;
    if (work(keeper, &error) || keeper->stopping) {
        chore->retry_delay = 0;
        return;
    }
    log_failure(keeper, &error);
    chore->retry_delay = min_u64(max_u64(4 * chore->retry_delay, FIRST_RETRY), LONGEST_REST);
    chore->not_before = max_u64(chore->not_before, clock_steady() + chore->retry_delay);
    (void)schedule(chore, 0);
}

static void *run(void *argument)
{
    struct housekeeper *keeper = argument;
    while (!keeper->stopping) {
        do_if_due(keeper, &keeper->expiring, expire);
        do_if_due(keeper, &keeper->folding, fold);
        bell_wait(&keeper->bell,
                  min_u64(next_time(&keeper->expiring), next_time(&keeper->folding)));
    }
    return NULL;
}

static void hand_over(struct housekeeper *keeper, struct chore *chore, uint64_t due_in)
{
    struct error error;
    if (!schedule(chore, due_in))
        return;
    bell_ring(&keeper->bell);
    if (keeper->started)
        return;
    keeper->started = thread_start(&keeper->thread, "housekeeper", run, keeper, &error);
    if (!keeper->started) {
        chore->due_at = NO_DEADLINE;
        log_failure(keeper, &error);
    }
}

void housekeeper_note_frames(struct housekeeper *keeper)
{
    keeper->delivered_at = clock_steady();
    if (keeper->config->directory.keep_last > 0)
        hand_over(keeper, &keeper->folding, 0);
}

void housekeeper_note_set_aside(struct housekeeper *keeper, uint64_t due_in)
{
    if (keeper->config->directory.set_aside_life > 0)
        hand_over(keeper, &keeper->expiring, due_in);
}
