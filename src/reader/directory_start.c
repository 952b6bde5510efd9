#include "reader/directory_start.h"

void directory_start_init(struct directory_start *start, const struct lane_start *asked)
{
    *start = (struct directory_start){
        .asked = *asked, .knows_run = asked->after_run != 0, .run = asked->after_run};
    if (asked->after.run != 0 || asked->after.sequence != 0)
        start->asked = (struct lane_start){.after = asked->after, .after_step = NO_STEP};
    if (asked->after_step != NO_STEP)
        start->asked.from_oldest = false;
}

/* If none has reached the step, the checkpoint is ahead of the directory, in its newest run. */
static void find_run(struct directory_start *start, const struct catalogue *catalogue)
{
    int64_t step = start->asked.after_step;
    start->knows_run = catalogue->foreign_step != NO_STEP || catalogue->run_count > 0;
    if (catalogue->foreign_step >= step)
        return;
    for (size_t i = 0; i < catalogue->run_count; i++) {
        start->run = catalogue->runs[i].announcement.run.number;
        if (catalogue->runs[i].reached_step >= step)
            return;
    }
}

void directory_start_pick(struct directory_start *start, const struct catalogue *catalogue,
                          struct manifest *picked)
{
    if (start->asked.after_step == NO_STEP)
        return;
    if (!start->knows_run)
        find_run(start, catalogue);
    const struct catalogue_run *run = catalogue_find_run(catalogue, start->run);
    if (!run)
        return;
    *picked = run->announcement;
    picked->name.step = run->reached_step; /* a lane beside this one may have reached the step */
}

bool directory_start_needs(const struct directory_start *start, const struct link *link)
{
    if (start->asked.from_oldest)
        return start->has_begun || link->type != LINK_GONE;
    if (start->asked.after_step == NO_STEP || (start->asked.unfiltered && start->has_begun))
        return true;
    if (link->position.run != start->run)
        return link->position.run > start->run;
    return link->type == LINK_RUN || link->name.step > start->asked.after_step;
}

/* A kind's steps rise strictly, so whatever came before step N + 1 is in the checkpoint of N. */
static bool each_kind_goes_on(const struct directory_start *start, const struct links *chain,
                              size_t index)
{
    unsigned seen = 0;
    for (size_t i = index; i < chain->count && chain->items[i].position.run == start->run; i++) {
        const struct link *link = &chain->items[i];
        unsigned kind = link->name.format ? 1U << link->name.kind : 0;
        bool is_first = i == index || (kind & ~seen) != 0;
        if (link->name.is_piece || (is_first && link->first_step - 1 > start->asked.after_step))
            return false;
        seen |= kind;
    }
    return true;
}

bool directory_start_forgives(const struct directory_start *start, const struct links *chain,
                              size_t index)
{
    const struct link *link = &chain->items[index];
    int64_t step = start->asked.after_step;
    if (start->has_begun || start->asked.from_oldest)
        return !start->has_begun;
    if (step == NO_STEP)
        return false;
    if (link->position.run != start->run)
        return link->position.run < start->run || link->previous.run < start->run;
    if (link->type == LINK_RUN)
        return link->first_step <= step || start->asked.after_run != 0;
    return (link->is_fold ? link->name.step : link->first_step) <= step ||
           each_kind_goes_on(start, chain, index);
}

bool directory_start_forgives_gap(const struct directory_start *start, const struct links *chain,
                                  size_t index)
{
    const struct link *link = &chain->items[index];
    if (start->asked.after_step != NO_STEP && link->position.run > start->run)
        return false;
    /* A superseded backlog is always that of earlier runs. */
    return (start->asked.after_step != NO_STEP && link->gap.reason == GAP_SUPERSEDED) ||
           directory_start_forgives(start, chain, index);
}
