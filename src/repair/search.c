#include "repair/search.h"

#include <inttypes.h>
#include <time.h>

#include "base/clock.h"
#include "reader/source.h"

uint64_t search_deadline(const struct search *search)
{
    uint64_t now = clock_steady();
    return now + min_u64(search->restore.timeout, UINT64_MAX - now);
}

void search_pause(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 20 * 1000 * 1000}, NULL);
}

bool search_may_wait_for_host(const struct search *search, uint64_t deadline, struct error *error)
{
    if (clock_steady() < deadline)
        return source_may_go_on(search->source, error);
    return failure(error, ERROR_TIMEOUT,
                   "host %" PRIu32 " has not begun run %" PRIu64 " in %s, so its earlier updates "
                   "may yet arrive; connect that host's ranks, and see `steprelay status` there",
                   search->past.host, search->restore.run.number, search->source->location);
}

void search_meet_current_run(struct search *search, const struct run *run)
{
    if (run->number == search->restore.run.number && search->restore.run.start_run == 0)
        search->restore.run.start_run = run->start_run;
}

/* What cannot be joined is never applied, and may land between the looks of two ranks. */
bool search_wants_keys(const struct search *search, const struct seen_run *run, int64_t last_step)
{
    return last_step > search->past.floor && last_step <= run->last_joinable;
}

bool search_note_unreadable(struct search *search, struct seen_run *run, int64_t first_step,
                            int64_t last_step, const struct error *error)
{
    if (error->kind != ERROR_DAMAGED && error->kind != ERROR_FORMAT && error->kind != ERROR_INVALID)
        return false;
    past_note_loss(&search->past, run, first_step, last_step, error);
    return true;
}

bool search_describe_gap(const struct gap *gap, struct error *cause)
{
    if (gap->reason == GAP_NONE || gap->reason == GAP_SUPERSEDED)
        return false;
    error_set(cause, ERROR_GAP, "the sink lacks updates %" PRIu64 " to %" PRIu64 " (%s)",
              gap->first_sequence, gap->last_sequence, gap_reason_name(gap->reason));
    return true;
}
