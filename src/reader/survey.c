#include "reader/survey.h"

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
    struct survey *survey = context;
    struct error ignored;
    return is_on_errand ? survey->is_interrupted : !source_may_go_on(survey->original, &ignored);
}

void survey_init(struct survey *survey, const struct source *source)
{
    *survey = (struct survey){.source = *source, .original = source};
    survey->source.interrupted = interrupted;
    survey->source.interrupt_context = survey;
}

static void *run_errand(void *context)
{
    const struct errand *errand = context;
    struct sighting *sighting = errand->sighting;
    is_on_errand = true;
    sighting->ok = tap_look(sighting->tap, 0, errand->deadline, &sighting->error);
    return NULL;
}

static bool await_errand(const struct errand *errand)
{
    uint64_t until = clock_steady() + INTERRUPT_POLL;
    struct timespec time = {(time_t)(until / SECOND), (long)(until % SECOND * 1000)};
    return pthread_clockjoin_np(errand->thread, NULL, CLOCK_MONOTONIC, &time) == 0;
}

bool survey_look(struct survey *survey, struct sighting *sightings, size_t count, uint64_t deadline,
                 struct error *error)
{
    struct errand errands[SURVEY_MAX_TAPS];
    for (size_t i = 0; i < count; i++) {
        struct errand *errand = &errands[i];
        *errand = (struct errand){.sighting = &sightings[i], .deadline = deadline};
        sightings[i].ok = false;
        errand->has_thread =
            thread_start(&errand->thread, "survey", run_errand, errand, &sightings[i].error);
    }
    for (size_t i = 0; i < count; i++)
        while (errands[i].has_thread && !await_errand(&errands[i]))
            if (!survey->is_interrupted && !source_may_go_on(survey->original, error))
                survey->is_interrupted = true;
    return !atomic_exchange(&survey->is_interrupted, false);
}
