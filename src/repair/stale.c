#include "repair/stale.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/collection.h"
#include "reader/follower.h"
#include "reader/source.h"
#include "repair/verdict.h"

enum {
    MARGIN_GROWTH = 8
};

static bool search_lane(struct search *search, bool is_topic, uint32_t host, struct error *error)
{
    const struct restore *restore = &search->restore;
    struct lane_end *end = &search->whole;
    if (host != LANE_WHOLE) {
        search->hosts = array_make_room(search->hosts, search->host_count, sizeof *search->hosts);
        end = &search->hosts[search->host_count++];
    }
    *end = (struct lane_end){0};
    search->past.host = host;
    bool awaited = restore->hosts > 1 && host < restore->hosts;
    if (!(is_topic ? search_topic : search_directory)(search, awaited, end, error))
        return false;
    if (is_topic && host == 0)
        search->whole = *end;
    return end->run <= restore->run.number ||
           failure(error, ERROR_SUPERSEDED,
                   "run %" PRIu64 " has taken over %s from this run, %" PRIu64
                   "; stop this trainer, or connect again with start_step",
                   end->run, search->source->location, restore->run.number);
}

static bool some_run_has_host(const struct past *past, uint32_t host)
{
    for (size_t i = 0; i < past->run_count; i++)
        if (seen_run_uses(&past->runs[i], host))
            return true;
    return false;
}

/* The current run's lanes come first, since nothing more of earlier runs can land there. */
static bool look(struct search *search, bool is_topic, int64_t floor, struct error *error)
{
    uint32_t hosts = search->restore.hosts;
    bool has_top = !is_topic && hosts == 1;
    past_free(&search->past);
    search->past.floor = floor;
    search->host_count = 0;
    bool ok = !has_top || search_lane(search, is_topic, LANE_WHOLE, error);
    while (ok && !has_top && search->host_count < hosts)
        ok = search_lane(search, is_topic, search->host_count, error);
    past_fence(&search->past);
    if (ok && !is_topic && !has_top)
        ok = search_lane(search, is_topic, LANE_WHOLE, error);
    while (ok && (search->host_count == 0 || some_run_has_host(&search->past, search->host_count)))
        ok = search_lane(search, is_topic, search->host_count, error);
    past_finish(&search->past);
    return ok;
}

static bool look_until_steady(struct search *search, bool is_topic, int64_t floor,
                              struct error *error)
{
    uint64_t deadline = 0;
    while (!look(search, is_topic, floor, error)) {
        if (error->kind != ERROR_STALE)
            return false;
        if (deadline == 0) {
            deadline = search_deadline(search);
        } else if (clock_steady() >= deadline) {
            error->kind = ERROR_TIMEOUT;
            return false;
        }
        search_pause();
        if (!source_may_go_on(search->source, error))
            return false;
    }
    return true;
}

static bool find(struct search *search, bool is_topic, bool *predates_sink, struct error *error)
{
    int64_t floor = search->restore.run.start_step;
    /* A listing can race with a fold, and show a hole that is none. */
    bool may_have_raced = !is_topic;
    if (floor <= 0 && search->restore.run.start_run == 0)
        floor = NO_STEP;
    while (look_until_steady(search, is_topic, floor, error)) {
        int64_t needed;
        enum verdict verdict = verdict_of(search, &needed, predates_sink, error);
        if (verdict == VERDICT_COMPLETE)
            return true;
        if (verdict == VERDICT_LOWER_FLOOR)
            floor = needed;
        else if (verdict == VERDICT_WIDER_MARGIN)
            search->margin *= MARGIN_GROWTH;
        else if (may_have_raced)
            may_have_raced = false;
        else
            break;
    }
    return false;
}

bool stale_find(const struct source *source, const struct restore *restore,
                struct stale_keys *stale, struct error *error)
{
    *stale = (struct stale_keys){0};
    const struct lane_backend *backend = source_backend(source->location, error);
    if (!backend)
        return false;
    struct search search = {
        .source = source, .restore = *restore, .keys = key_set_create(), .margin = 1};
    bool found = find(&search, backend == &kafka_lane, &stale->predates_sink, error) &&
                 key_set_finish(search.keys, &stale->tables, error);
    past_free(&search.past);
    key_set_free(search.keys);
    free(search.hosts);
    if (!found && (error->kind == ERROR_GAP || error->kind == ERROR_DAMAGED)) {
        error->kind = ERROR_GAP;
        error_add_context(error, "%s cannot tell which keys changed after step %" PRId64,
                          source->location,
                          restore->run.start_step > 0 ? restore->run.start_step : 0);
        error_add_remedy(error, "push every row");
    }
    return found;
}
