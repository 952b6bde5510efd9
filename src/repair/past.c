#include "repair/past.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/collection.h"
#include "protocol/protocol.h"
#include "reader/lane.h"

static size_t place_of_run(const struct past *past, uint64_t number)
{
    size_t low = 0;
    for (size_t high = past->run_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (past->runs[middle].run.number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct seen_run *past_find_run(const struct past *past, uint64_t number)
{
    size_t at = place_of_run(past, number);
    return at < past->run_count && past->runs[at].run.number == number ? &past->runs[at] : NULL;
}

struct seen_run *past_note_run(struct past *past, const struct run *run, struct placement placement)
{
    struct seen_run *known = past_find_run(past, run->number);
    if (known)
        return known;
    size_t at = place_of_run(past, run->number);
    uint32_t rank_count =
        placement.hosts > 1 ? (uint32_t)min_u64(placement.world_size, PLACEMENT_MAX_RANKS) : 1;
    past->runs = array_make_room(past->runs, past->run_count, sizeof *past->runs);
    memmove(past->runs + at + 1, past->runs + at, (past->run_count++ - at) * sizeof *past->runs);
    struct seen_run *added = &past->runs[at];
    *added = (struct seen_run){
        .run = *run,
        .hosts = (uint32_t)min_u64(max_u64(placement.hosts, 1), PLACEMENT_MAX_HOSTS),
        .rank_count = rank_count,
        .ranks = alloc_zeroed(rank_count, sizeof *added->ranks),
        .last_other_step = NO_STEP,
        .last_joinable = INT64_MAX,
        .missing_from = NOTHING_MISSING,
    };
    if (run->number == 0)
        added->run.start_step = NO_STEP;
    added->reached_step = added->run.start_step;
    for (uint32_t i = 0; i < rank_count; i++)
        added->ranks[i].last_step = added->run.start_step;
    return added;
}

bool seen_run_uses(const struct seen_run *run, uint32_t host)
{
    return host == LANE_WHOLE ? run->hosts == 1 : run->hosts > 1 && host < run->hosts;
}

void past_note_loss(const struct past *past, struct seen_run *run, int64_t first_step,
                    int64_t last_step, const struct error *cause)
{
    if (last_step <= past->floor)
        return;
    int64_t from = first_step > past->floor ? first_step : past->floor + 1;
    if (from > last_step || from >= run->missing_from)
        return;
    run->missing_from = from;
    if (!run->cause)
        run->cause = alloc_zeroed(1, sizeof *run->cause);
    *run->cause = *cause;
}

/* Steps rise, so a hole holds only sparse steps between those on its two sides. */
static bool weigh_holes(const struct past *past, struct seen_run *run, struct seen_rank *rank,
                        int64_t next_step)
{
    int64_t known = rank->last_step > past->floor ? rank->last_step : past->floor;
    bool found = false;
    for (; rank->next_hole < past->hole_count; rank->next_hole++) {
        const struct past_hole *hole = &past->holes[rank->next_hole];
        if (run->run.number < hole->first_run || run->run.number > hole->last_run ||
            !seen_run_uses(run, hole->host) || (rank->is_seen && rank->host != hole->host) ||
            known >= next_step - 1)
            continue;
        run->has_unread |= hole->is_unread;
        if (hole->is_unread)
            continue;
        struct error cause;
        error_set(&cause, ERROR_GAP, "%s", hole->cause);
        past_note_loss(past, run, known + 1, next_step - 1, &cause);
        found = true;
    }
    return found;
}

void past_note_update(struct past *past, struct seen_run *run, const struct frame_name *name,
                      int64_t first_step, int64_t last_step)
{
    if (last_step > run->reached_step)
        run->reached_step = last_step;
    if (name->kind != KIND_SPARSE) {
        run->last_other_step = last_step;
        return;
    }
    struct seen_rank *rank = &run->ranks[name->rank < run->rank_count ? name->rank : 0];
    rank->is_seen = true;
    rank->host = run->hosts > 1 ? past->host : LANE_WHOLE;
    weigh_holes(past, run, rank, first_step);
    if (last_step > rank->last_step)
        rank->last_step = last_step;
    run->has_sparse = true;
    run->sparse_comes_last = run->last_other_step == last_step;
}

void past_note_hole(struct past *past, uint32_t host, uint64_t first_run, uint64_t last_run,
                    const struct error *cause)
{
    past->holes = array_make_room(past->holes, past->hole_count, sizeof *past->holes);
    past->holes[past->hole_count++] = (struct past_hole){host, first_run, last_run, !cause,
                                                         cause ? alloc_text(cause->text) : NULL};
}

void past_fence(struct past *past)
{
    for (struct seen_run *run = past->runs; run < past->runs + past->run_count; run++)
        for (const struct seen_rank *rank = run->ranks; rank < run->ranks + run->rank_count; rank++)
            if (rank->is_seen && rank->last_step < run->last_joinable)
                run->last_joinable = rank->last_step;
}

void past_finish(struct past *past)
{
    for (struct seen_run *run = past->runs; run < past->runs + past->run_count; run++)
        for (uint32_t i = 0; i < run->rank_count; i++)
            run->tail_is_missing |= weigh_holes(past, run, &run->ranks[i], INT64_MAX);
}

void past_free(struct past *past)
{
    for (size_t i = 0; i < past->run_count; i++) {
        free(past->runs[i].ranks);
        free(past->runs[i].cause);
    }
    for (size_t i = 0; i < past->hole_count; i++)
        free(past->holes[i].cause);
    free(past->runs);
    free(past->holes);
    *past = (struct past){0};
}
