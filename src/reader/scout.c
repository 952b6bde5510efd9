#include "reader/scout.h"

void scout_init(struct scout *scout, const struct lane_backend *backend,
                const struct source *source, uint64_t run)
{
    *scout = (struct scout){.first_host = tap_make(backend, source, 0, start_after_run(run)),
                            .whole = tap_make(backend, source, LANE_WHOLE, start_after_run(run)),
                            .hosts_kept = UINT32_MAX};
}

/* A run's first update comes after its trainer has asked what is stale. Only from then on may a
 * reader give up a lane: what that answer counted on has landed by then. */
static bool look_at(struct scout *scout, struct tap *tap, uint64_t deadline, struct error *error)
{
    while (tap_look(tap, 0, deadline, error)) {
        if (!tap->ahead)
            return true;
        struct manifest found = tap->ahead->manifest;
        tap_drop(tap);
        if (scout->next_run.number == 0 || found.run.number < scout->next_run.number)
            scout->next_run = found.run;
        if (found.sequence == 0)
            continue;
        uint32_t hosts = found.placement.hosts > 1 ? found.placement.hosts : 0;
        scout->hosts_kept = (uint32_t)min_u64(scout->hosts_kept, hosts);
        tap_move(tap, start_after_run(found.run.number));
    }
    return false;
}

bool scout_look(struct scout *scout, bool at_first_host, uint64_t deadline, struct error *error)
{
    if (!at_first_host)
        tap_close(&scout->first_host);
    else if (!look_at(scout, &scout->first_host, deadline, error))
        return false;
    return !backend_has_whole_lane(scout->whole.backend) ||
           look_at(scout, &scout->whole, deadline, error);
}

void scout_close(struct scout *scout)
{
    tap_close(&scout->first_host);
    tap_close(&scout->whole);
}
