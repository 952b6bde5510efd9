#include "reader/crew.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "reader/absent.h"
#include "reader/lookout.h"
#include "reader/scout.h"

/* A round of the lanes that takes this long is finished by threads, if enough lanes are left. */
#define SLOW_ROUND (2 * MILLISECOND)

enum {
    FEWEST_TOGETHER = 3
};

struct member {
    struct tap tap;
    bool at_end;
};

struct crew {
    struct weave weave;
    struct scout scout;
    struct lookout lookout;
    struct member *members;
    uint32_t count;
    bool ends_are_old; /* they were seen by a call that failed */
    bool has_ended;
    bool is_broken;
    struct error failure;
};

static uint64_t run_of(const struct crew *crew)
{
    return crew->weave.run.run.number;
}

static struct lane_start start_above(uint64_t run, int64_t floor)
{
    if (floor == NO_STEP)
        return start_after_run(run - 1);
    return (struct lane_start){.after_step = floor, .after_run = run, .unfiltered = true};
}

/* The milestone's own step is read again, to count what came after it. */
static int64_t floor_below(const struct milestone *milestone)
{
    return milestone->step > 0 ? milestone->step - 1 : NO_STEP;
}

struct lane_start crew_lane_start(uint64_t run, const struct milestone *milestone)
{
    return start_above(run, floor_below(milestone));
}

static void begin(struct crew *crew, struct manifest run, struct weave_start start)
{
    if (start.floor <= run.run.start_step)
        start.floor = NO_STEP;
    weave_free(&crew->weave);
    weave_init(&crew->weave, &run, &start);
    struct lane_start oldest = {.after_step = NO_STEP, .from_oldest = true};
    for (uint32_t host = 0; host < crew->count; host++) {
        crew->members[host].at_end = false;
        tap_move(&crew->members[host].tap,
                 start.from_oldest ? oldest : start_above(run.run.number, start.floor));
    }
}

/* In strides that grow, since the sparse step before a checkpoint may lie anywhere. */
static void begin_earlier(struct crew *crew)
{
    struct weave_start start = crew->weave.start;
    int64_t back = start.omit_through - start.floor;
    start.floor = back > start.floor / 16 ? NO_STEP : start.floor - 15 * back - 1;
    begin(crew, crew->weave.run, start);
}

struct crew *crew_open(const struct lane_backend *backend, const struct source *source,
                       const struct manifest *run, const struct lane_start *start,
                       struct error *error)
{
    if (!weave_check_placement(run, error))
        return NULL;
    struct crew *crew = alloc_zeroed(1, sizeof *crew);
    crew->count = run->placement.hosts;
    crew->members = alloc_zeroed(crew->count, sizeof *crew->members);
    lookout_init(&crew->lookout, source);
    for (uint32_t host = 0; host < crew->count; host++)
        crew->members[host].tap = tap_make(backend, &crew->lookout.source, host, *start);
    scout_init(&crew->scout, backend, source, run->run.number);

    struct weave_start from = {.floor = NO_STEP, .omit_through = NO_STEP};
    if (start->after.run == run->run.number &&
        milestone_of_sequence(start->after.sequence, &from.milestone)) {
        from.has_milestone = true;
        from.floor = floor_below(&from.milestone);
    } else if (start->after_run == run->run.number) {
        from.floor = from.omit_through = start->after_step;
    } else {
        from.from_oldest = start->from_oldest;
    }
    begin(crew, *run, from);
    return crew;
}

static bool is_open(const struct crew *crew, uint32_t host)
{
    return !crew->weave.tracks.hosts[host].is_closed && !crew->members[host].at_end;
}

static void take_in(struct crew *crew, uint32_t host)
{
    struct member *member = &crew->members[host];
    struct host_track *lane = &crew->weave.tracks.hosts[host];
    const struct held_update *ahead = member->tap.ahead;
    if (!ahead) {
        member->at_end = true;
        lane->is_closed = host >= crew->scout.hosts_kept;
    } else if (ahead->manifest.run.number == run_of(crew)) {
        crew->is_broken = !weave_add(&crew->weave, host, tap_take(&member->tap), &crew->failure);
    } else {
        lane->is_closed = ahead->manifest.run.number > run_of(crew);
        tap_drop(&member->tap);
    }
}

static bool fail_on(const struct crew *crew, uint32_t host, struct error *error)
{
    return failure_in(error, "host %" PRIu32 " of run %" PRIu64, host, run_of(crew));
}

static bool read_once(struct crew *crew, uint32_t host, uint64_t patience, uint64_t deadline,
                      struct error *error)
{
    if (!tap_look(&crew->members[host].tap, patience, deadline, error))
        return fail_on(crew, host, error);
    take_in(crew, host);
    return true;
}

static bool read_together(struct crew *crew, const uint32_t *hosts, size_t count, uint64_t deadline,
                          struct error *error)
{
    struct sighting *sightings = alloc_zeroed(count, sizeof *sightings);
    for (size_t i = 0; i < count; i++)
        sightings[i].tap = &crew->members[hosts[i]].tap;
    bool ok = lookout_look(&crew->lookout, sightings, count, deadline, error);
    for (size_t i = 0; i < count && !crew->is_broken; i++) {
        if (sightings[i].ok) {
            take_in(crew, hosts[i]);
        } else if (ok) {
            *error = sightings[i].error;
            ok = fail_on(crew, hosts[i], error);
        }
    }
    free(sightings);
    return ok;
}

static bool read_each(struct crew *crew, const uint32_t *hosts, size_t count, uint64_t deadline,
                      struct error *error)
{
    uint64_t began = clock_steady();
    for (size_t i = 0; i < count && !crew->is_broken; i++) {
        if (i > 0 && count - i >= FEWEST_TOGETHER && clock_steady() - began > SLOW_ROUND)
            return read_together(crew, hosts + i, count - i, deadline, error);
        if (!read_once(crew, hosts[i], 0, deadline, error))
            return false;
    }
    return true;
}

static bool is_due(struct crew *crew, uint32_t host)
{
    struct position position;
    if (tracks_rewind(&crew->weave.tracks, host, &position)) {
        tap_move(&crew->members[host].tap, start_after(position));
        crew->members[host].at_end = false;
    }
    return is_open(crew, host) && weave_wants(&crew->weave, host);
}

/* One update from each in turn, so that no lane is read far for a rank that is in another. All are
 * opened first, so that they connect at the same time. */
static bool read_wanted(struct crew *crew, uint64_t deadline, struct error *error)
{
    for (uint32_t host = 0; host < crew->count; host++)
        if (!tap_open(&crew->members[host].tap, error))
            return false;
    for (bool more = true; more && !crew->is_broken;) {
        more = false;
        for (uint32_t host = 0; host < crew->count;) {
            uint32_t due[LOOKOUT_MAX_TAPS];
            size_t count = 0;
            for (; host < crew->count && count < COUNT_OF(due); host++)
                if (is_due(crew, host))
                    due[count++] = host;
            if (!read_each(crew, due, count, deadline, error))
                return false;
            more |= count > 0;
        }
    }
    return true;
}

static void forget_ends(struct crew *crew)
{
    for (uint32_t host = 0; host < crew->count; host++)
        crew->members[host].at_end = false;
    crew->ends_are_old = false;
}

/* A later run shows in host 0's lane. While that host is only a little ahead, reading on costs
 * nothing. Beyond that, the scout reads the lane a second time and keeps none of it. */
static bool look_for_later_runs(struct crew *crew, uint64_t deadline, struct error *error)
{
    const struct tracks *tracks = &crew->weave.tracks;
    while (is_open(crew, 0) && !crew->is_broken && tracks_have_room(tracks, 0))
        if (!read_once(crew, 0, 0, deadline, error))
            return false;
    return scout_look(&crew->scout, !crew->members[0].at_end, deadline, error);
}

/* The run ends where it broke. A later run makes up for that only if it began before. */
static bool end_broken(struct crew *crew, uint64_t deadline, struct error *error)
{
    if (!scout_look(&crew->scout, true, deadline, error))
        return false;
    const struct run *later = &crew->scout.next_run;
    crew->has_ended = later->number != 0 && later->start_step < crew->weave.broken_step;
    if (crew->has_ended)
        return true;
    *error = crew->failure;
    if (later->number != 0)
        error_add_remedy(error,
                         "run %" PRIu64 " went on from step %" PRId64 ", so load that checkpoint "
                         "and begin with after_step",
                         later->number, later->start_step);
    return failure_in(error, "run %" PRIu64, run_of(crew));
}

static bool wait_on_one(struct crew *crew, uint64_t patience, uint64_t deadline,
                        struct error *error)
{
    forget_ends(crew);
    uint32_t host = 0;
    while (host + 1 < crew->count && (!is_open(crew, host) || !weave_wants(&crew->weave, host)))
        host++;
    return read_once(crew, host, min_u64(patience, LANE_TURN), deadline, error);
}

static bool weave_on(struct crew *crew, enum weave_result *result, struct held_update **held,
                     struct error *error)
{
    *result = weave_next(&crew->weave, held, &crew->failure);
    crew->has_ended = *result == WEAVE_ENDED;
    if (*result == WEAVE_BEGAN_LATE)
        begin_earlier(crew);
    if (*result != WEAVE_FAILED)
        return true;
    *error = crew->failure;
    crew->is_broken = error->kind == ERROR_RANKS;
    return crew->is_broken;
}

static bool find_next(struct crew *crew, uint64_t patience, uint64_t deadline,
                      struct held_update **held, struct error *error)
{
    uint64_t began = clock_steady();
    while (!*held && !crew->has_ended) {
        if (!read_wanted(crew, deadline, error))
            return false;
        if (crew->is_broken)
            return end_broken(crew, deadline, error);
        enum weave_result result;
        if (!weave_on(crew, &result, held, error))
            return false;
        if (result != WEAVE_WAITS)
            continue;

        uint32_t hosts_kept = crew->scout.hosts_kept;
        if (!look_for_later_runs(crew, deadline, error))
            return false;
        uint64_t left = patience - min_u64(patience, clock_steady() - began);
        if (crew->scout.hosts_kept < hosts_kept || crew->is_broken || crew->ends_are_old)
            forget_ends(crew);
        else if (left == 0)
            return true;
        else if (!wait_on_one(crew, left, deadline, error))
            return false;
    }
    return true;
}

/* After a time-out it goes on with the lanes that it had not come to. So a deadline that is too
 * short for all of them still lets the last ones be read. */
bool crew_next(struct crew *crew, uint64_t patience, uint64_t deadline, struct held_update **held,
               struct error *error)
{
    *held = NULL;
    bool ok = find_next(crew, patience, deadline, held, error);
    if (ok)
        forget_ends(crew);
    crew->ends_are_old = !ok;
    return ok;
}

bool crew_has_ended(const struct crew *crew)
{
    return crew->has_ended;
}

void crew_explain(const struct crew *crew, struct error *error)
{
    absent_explain(&crew->weave.tracks, run_of(crew), error);
}

void crew_close(struct crew *crew)
{
    if (!crew)
        return;
    for (uint32_t host = 0; host < crew->count; host++)
        tap_close(&crew->members[host].tap);
    scout_close(&crew->scout);
    weave_free(&crew->weave);
    free(crew->members);
    free(crew);
}
