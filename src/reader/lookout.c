#include "reader/lookout.h"

#include <time.h>

#include "base/clock.h"
#include "base/thread.h"
#include "reader/source.h"

#define INTERRUPT_POLL (50 * MILLISECOND)

struct errand {
    struct sighting *sighting;
    uint64_t deadline;
    pthread_t thread;
    bool has_thread;
};

static _Thread_local bool is_on_errand;

static bool interrupted(void *context)
{
    struct lookout *lookout = context;
    struct error ignored;
    return is_on_errand ? lookout->is_interrupted : !source_may_go_on(lookout->original, &ignored);
}

void lookout_init(struct lookout *lookout, const struct source *source)
{
    *lookout = (struct lookout){.source = *source, .original = source};
    lookout->source.interrupted = interrupted;
    lookout->source.interrupt_context = lookout;
}

static void *run_errand(void *context)
{
    const struct errand *errand = context;
    struct sighting *sighting = errand->sighting;
    is_on_errand = true;
    sighting->ok = tap_look(sighting->tap, 0, errand->deadline, &sighting->error);
    return NULL;
}

/* By the wall clock, since ThreadSanitizer and older C libraries know no other timed join. */
static bool await_errand(const struct errand *errand)
{
    uint64_t until = clock_wall() + INTERRUPT_POLL;
    struct timespec time = {(time_t)(until / SECOND), (long)(until % SECOND * 1000)};
    return pthread_timedjoin_np(errand->thread, NULL, &time) == 0;
}

bool lookout_look(struct lookout *lookout, struct sighting *sightings, size_t count,
                  uint64_t deadline, struct error *error)
{
    struct errand errands[LOOKOUT_MAX_TAPS];
    for (size_t i = 0; i < count; i++) {
        struct errand *errand = &errands[i];
        *errand = (struct errand){.sighting = &sightings[i], .deadline = deadline};
        sightings[i].ok = false;
        errand->has_thread =
            thread_start(&errand->thread, "lookout", run_errand, errand, &sightings[i].error);
    }
    for (size_t i = 0; i < count; i++)
        while (errands[i].has_thread && !await_errand(&errands[i]))
            if (!lookout->is_interrupted && !source_may_go_on(lookout->original, error))
                lookout->is_interrupted = true;
    return !atomic_exchange(&lookout->is_interrupted, false);
}
