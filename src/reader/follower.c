/* The runs of a sink are those in its leading lanes: that of runs on one host, and host 0's, which
 * in Kafka are one. A run on one host is passed on as it is, and a crew reads any other. */
#include "reader/follower.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "reader/crew.h"
#include "reader/scout.h"

struct follower {
    struct lane_start start; /* after_run is 0 until a lane has picked it */
    struct tap whole;
    struct tap first_host;
    struct tap second_host; /* only to tell that host 0 is the one that is missing */
    bool reads_first_host;
    bool has_run;
    uint64_t run; /* the newest that it has entered */
    struct crew *crew;
    /* A crew's first update waits here, while an earlier run on one host is read to its end. */
    struct held_update *waiting;
    bool drains_whole;
    struct position given;
};

const struct lane_backend *source_backend(const char *location, struct error *error)
{
    if (text_after(location, "kafka://"))
        return &kafka_lane;
    if (location[0] != '\0' && !strstr(location, "://"))
        return &directory_lane;
    error_set(error, ERROR_INVALID,
              "the source \"%s\" is neither a path nor kafka://host:port/topic; for an object "
              "store, mount it and give the path",
              location);
    return NULL;
}

struct follower *follower_open(const struct source *source, const struct lane_start *start,
                               struct error *error)
{
    const struct lane_backend *backend = source_backend(source->location, error);
    if (!backend)
        return NULL;
    struct follower *follower = alloc_zeroed(1, sizeof *follower);
    *follower = (struct follower){.start = *start, .given = start->after};
    follower->reads_first_host = backend_has_whole_lane(backend);
    follower->whole = tap_make(backend, source, LANE_WHOLE, *start);
    follower->first_host = tap_make(backend, source, 0, *start);
    follower->second_host = tap_make(
        backend, source, 1, (struct lane_start){.after_step = NO_STEP, .from_oldest = true});
    struct milestone milestone;
    if (start->after.run > 0 && milestone_of_sequence(start->after.sequence, &milestone))
        (follower->reads_first_host ? &follower->first_host : &follower->whole)->start =
            crew_lane_start(start->after.run, &milestone);
    if (tap_open(&follower->whole, error))
        return follower;
    free(follower);
    return NULL;
}

static bool seeks_step(const struct follower *follower)
{
    return !follower->has_run && follower->start.after_step != NO_STEP &&
           follower->start.after.run == 0;
}

static const struct manifest *picked_by(const struct follower *follower, const struct tap *tap)
{
    bool has = seeks_step(follower) && tap->lane && tap->lane->picked.run.number != 0;
    return has ? &tap->lane->picked : NULL;
}

/* The run that the lane has come to, or NULL. */
static const struct manifest *run_in(const struct follower *follower, const struct tap *tap)
{
    const struct manifest *picked = picked_by(follower, tap);
    return picked ? picked : tap->ahead ? &tap->ahead->manifest : NULL;
}

/* A lane that knows nothing of the checkpoint's step may take that for a gap. */
static bool is_gap_elsewhere(const struct follower *follower, const struct tap *failed,
                             const struct tap *other, const struct error *error)
{
    const struct manifest *its = picked_by(follower, failed);
    const struct manifest *others = picked_by(follower, other);
    return error->kind == ERROR_GAP && others &&
           others->run.start_step <= follower->start.after_step &&
           (!its || its->run.number > others->run.number);
}

/* A directory's lane in which no run has reached the checkpoint's step picks its newest run, and
 * tells how far that came. The checkpoint is then a later run's, if the other lane has one. */
static bool picks_in_vain(const struct follower *follower, const struct manifest *run)
{
    bool picked = run == picked_by(follower, &follower->whole) ||
                  run == picked_by(follower, &follower->first_host);
    return picked && follower->start.after_run == 0 && run->name.step < follower->start.after_step;
}

static bool comes_first(const struct follower *follower, const struct manifest *plain,
                        const struct manifest *spread)
{
    if (!plain || !spread)
        return plain != NULL;
    bool is_earlier = plain->run.number <= spread->run.number;
    return is_earlier != picks_in_vain(follower, is_earlier ? plain : spread);
}

/* The lane with the earliest run, or NULL. Each is looked at after the other's find, since one
 * relay may have written to both in turn. */
static bool choose(struct follower *follower, uint64_t deadline, struct tap **chosen,
                   struct error *error)
{
    struct tap *whole = &follower->whole;
    struct tap *host = &follower->first_host;
    bool looked = tap_look(whole, 0, deadline, error);
    const struct manifest *plain = run_in(follower, whole);
    *chosen = plain ? whole : NULL;
    if (!follower->reads_first_host ||
        (plain && follower->has_run && plain->run.number <= follower->run))
        return looked;
    if (!looked) {
        struct error ignored;
        *chosen = host;
        return seeks_step(follower) && tap_look(host, 0, deadline, &ignored) &&
               is_gap_elsewhere(follower, whole, host, error);
    }
    if (!tap_look(host, 0, deadline, error))
        return is_gap_elsewhere(follower, host, whole, error);
    const struct manifest *spread = run_in(follower, host);
    if (spread && spread->placement.hosts <= 1) {
        /* It is another sink, which happens to be named 0. */
        follower->reads_first_host = false;
        tap_close(host);
        return true;
    }
    if (spread && !plain && !tap_look(whole, 0, deadline, error))
        return false;
    plain = run_in(follower, whole);
    if (plain || spread)
        *chosen = comes_first(follower, plain, spread) ? whole : host;
    return true;
}

static bool refuse_share(const struct manifest *manifest, struct error *error)
{
    return failure(error, ERROR_INVALID,
                   "the source holds only host %" PRIu32 "'s share of run %" PRIu64
                   ", which has %" PRIu32 " hosts; give the directory above it, or the topic "
                   "without a partition",
                   manifest->placement.host, manifest->run.number, manifest->placement.hosts);
}

static bool enter_run(struct follower *follower, struct tap *tap, struct error *error)
{
    struct manifest run = *run_in(follower, tap);
    struct tap *other = tap == &follower->whole ? &follower->first_host : &follower->whole;
    bool is_spread = run.placement.hosts > 1;
    bool leads = tap == &follower->first_host || !backend_has_whole_lane(tap->backend);
    if (is_spread && (!leads || run.placement.host != 0))
        return refuse_share(&run, error);
    if (picked_by(follower, tap))
        follower->start.after_run = run.run.number;
    if (is_spread) {
        follower->crew = crew_open(tap->backend, tap->source, &run, &follower->start, error);
        if (!follower->crew)
            return false;
        tap_move(tap, start_after_run(run.run.number));
        follower->drains_whole = tap != &follower->whole && !seeks_step(follower);
    }
    if (seeks_step(follower))
        tap_move(other, start_after_run(run.run.number));
    tap_close(&follower->second_host);
    follower->has_run = true;
    follower->run = run.run.number;
    return true;
}

static bool next_across_hosts(struct follower *follower, uint64_t patience, uint64_t deadline,
                              struct held_update **held, bool *idle, struct error *error)
{
    uint64_t turn = follower->drains_whole ? min_u64(patience, LANE_TURN) : patience;
    if (!follower->waiting && !crew_next(follower->crew, turn, deadline, &follower->waiting, error))
        return false;
    if (follower->drains_whole) {
        struct tap *whole = &follower->whole;
        if (!tap_look(whole, 0, deadline, error))
            return false;
        if (whole->ahead && whole->ahead->manifest.run.number < follower->run) {
            if (whole->ahead->manifest.run.number >= follower->given.run)
                *held = tap_take(whole);
            tap_drop(whole);
            return true;
        }
        follower->drains_whole = !follower->waiting;
    }
    *held = follower->waiting;
    follower->waiting = NULL;
    if (crew_has_ended(follower->crew)) {
        crew_close(follower->crew);
        follower->crew = NULL;
    }
    *idle = follower->crew && !*held && turn == patience;
    return true;
}

/* Makes some progress, which need not give anything, or else is idle for all its patience. */
static bool advance(struct follower *follower, uint64_t patience, uint64_t deadline,
                    struct held_update **held, bool *idle, struct error *error)
{
    if (follower->crew)
        return next_across_hosts(follower, patience, deadline, held, idle, error);
    struct tap *tap;
    if (!choose(follower, deadline, &tap, error))
        return false;
    if (!tap) {
        uint64_t turn = follower->reads_first_host ? min_u64(patience, LANE_TURN) : patience;
        *idle = patience == 0;
        return *idle || tap_look(&follower->whole, turn, deadline, error) ||
               (error->kind == ERROR_GAP && follower->reads_first_host);
    }
    uint64_t run = run_in(follower, tap)->run.number;
    if (!follower->has_run || run > follower->run)
        return enter_run(follower, tap, error);
    if (run == follower->run && tap == &follower->whole && !tap->ahead->manifest.name.is_piece)
        *held = tap_take(tap);
    else
        tap_drop(tap);
    return true;
}

bool follower_next(struct follower *follower, uint64_t patience, uint64_t deadline,
                   struct held_update **held, struct error *error)
{
    uint64_t began = clock_steady();
    *held = NULL;
    for (bool idle = false; !idle;) {
        uint64_t left = patience - min_u64(patience, clock_steady() - began);
        if (!advance(follower, left, deadline, held, &idle, error))
            return false;
        if (!*held)
            continue;
        struct manifest *manifest = &(*held)->manifest;
        if (manifest->sequence > 0 && !update_is_empty(&(*held)->update)) {
            manifest->previous = follower->given;
            follower->given = manifest_position(manifest);
            follower->start.from_oldest = false;
            return true;
        }
        (*held)->release(*held);
        *held = NULL;
    }
    return true;
}

void follower_explain(struct follower *follower, struct error *error)
{
    struct tap *second = &follower->second_host;
    struct error ignored;
    if (follower->crew) {
        crew_explain(follower->crew, error);
    } else if (!follower->has_run && tap_look(second, 0, clock_steady() + SECOND, &ignored) &&
               second->ahead) {
        const struct manifest *found = &second->ahead->manifest;
        if (found->placement.hosts > 1 && found->run.number > follower->start.after.run &&
            follower->start.after_step == NO_STEP)
            error_add_remedy(error, "run %" PRIu64 " has not begun on host 0", found->run.number);
    }
}

bool follower_source_exists(struct follower *follower, uint64_t deadline, bool *exists,
                            struct error *error)
{
    struct tap *whole = &follower->whole;
    return tap_open(whole, error) && whole->backend->exists(whole->lane, deadline, exists, error);
}

void follower_close(struct follower *follower)
{
    if (!follower)
        return;
    if (follower->waiting)
        follower->waiting->release(follower->waiting);
    crew_close(follower->crew);
    tap_close(&follower->whole);
    tap_close(&follower->first_host);
    tap_close(&follower->second_host);
    free(follower);
}
