#include "reader/kafka_chain.h"

#include <inttypes.h>

#include "base/text.h"

/* Above this, a sequence is no lane's own: the follower made it up. */
#define MAX_OWN_SEQUENCE (UINT64_C(1) << 52)

static bool is_none(struct position position)
{
    return position_equal(position, (struct position){0});
}

void kafka_chain_init(struct kafka_chain *chain, const struct lane_start *start, uint32_t host)
{
    *chain = (struct kafka_chain){
        .start = *start,
        .is_first_lane = host == LANE_WHOLE || host == 0,
        .last = start->after,
        .knows_run = start->after_run != 0,
        .run = start->after_run,
    };
    if (!is_none(start->after))
        chain->start = (struct lane_start){.after = start->after, .after_step = NO_STEP};
    for (int kind = 0; kind < KIND_COUNT; kind++)
        chain->foreign_steps[kind] = NO_STEP;
}

void kafka_chain_anchor(struct kafka_chain *chain, const struct manifest *manifest)
{
    chain->is_anchored = true;
    if (position_before(chain->last, manifest_position(manifest)))
        chain->last = manifest_position(manifest);
    if (chain->start.after_step != NO_STEP && chain->knows_run &&
        manifest->run.number == chain->run)
        chain->picked = *manifest;
}

static bool is_in_checkpoint(struct kafka_chain *chain, const struct manifest *manifest)
{
    int64_t checkpoint = chain->start.after_step;
    uint64_t run = manifest->run.number;
    if (checkpoint == NO_STEP)
        return false;
    int64_t step = manifest->sequence > 0 ? manifest->name.step : manifest->run.start_step;
    if (!chain->knows_run) {
        chain->knows_run = manifest->sequence > 0 ? step >= checkpoint : step > checkpoint;
        chain->run = run;
    }
    if (!chain->knows_run || run != chain->run)
        return !chain->knows_run || run < chain->run;
    chain->picked = *manifest;
    /* EasyRec's records name no run. A step that does not rise is all that shows a restart. */
    if (run == 0 && step <= chain->foreign_steps[manifest->name.kind])
        chain->start.unfiltered = true;
    return step <= checkpoint && !(chain->start.unfiltered && chain->has_given);
}

bool kafka_chain_add_remedy(struct error *error)
{
    error_add_remedy(error, "load a newer checkpoint and follow with after_step, or accept the "
                            "loss with from_oldest or a later position");
    return false;
}

static bool refuse(const struct manifest *manifest, const char *why, struct error *error)
{
    char name[FRAME_NAME_BYTES] = "the beginning";
    if (manifest->sequence > 0)
        frame_name_print(&manifest->name, name);
    error_set(error, ERROR_GAP,
              "updates are missing before %s of run %" PRIu64 " (sequence %" PRIu64 "): %s", name,
              manifest->run.number, manifest->sequence, why);
    return kafka_chain_add_remedy(error);
}

static bool begins_its_run(const struct manifest *manifest)
{
    return manifest->previous.run != manifest->run.number;
}

/* Then nothing that earlier runs wrote matters. */
static bool restores_the_checkpoint(const struct kafka_chain *chain,
                                    const struct manifest *manifest)
{
    const struct run *run = &manifest->run;
    return chain->start.after_step != NO_STEP && !chain->has_given && begins_its_run(manifest) &&
           run->start_step == chain->start.after_step &&
           (run->start_run == 0 || chain->start.after_run == 0 ||
            run->start_run == chain->start.after_run);
}

static bool check_sinks_gap(const struct kafka_chain *chain, const struct manifest *manifest,
                            struct error *error)
{
    const struct gap *gap = &manifest->gap;
    if (!gap_lies_ahead(gap, manifest->run.number, chain->last) ||
        (gap->reason == GAP_SUPERSEDED && restores_the_checkpoint(chain, manifest)))
        return true;
    char why[128];
    text_format(why, sizeof why, "the sink never got sequence %" PRIu64 " to %" PRIu64 " (%s)",
                gap->first_sequence, gap->last_sequence, gap_reason_name(gap->reason));
    return refuse(manifest, why, error);
}

/* For the oldest record of the topic, when nothing is known of those before it. */
static bool check_oldest(const struct kafka_chain *chain, const struct manifest *manifest,
                         const char *why, struct error *error)
{
    int64_t checkpoint = chain->start.after_step;
    bool is_picked = manifest->run.number == chain->run;
    if (checkpoint == NO_STEP)
        return is_none(manifest->previous) || refuse(manifest, why, error);
    if (!begins_its_run(manifest) || (!is_picked && manifest->previous.run >= chain->run))
        return refuse(manifest, why, error);
    /* A host that a later run added has no part in the earlier ones. */
    return manifest->run.start_step <= checkpoint || (!is_picked && !chain->is_first_lane) ||
           refuse(manifest, "that run began after the step that was asked for", error);
}

static bool check_nothing_missing(const struct kafka_chain *chain, const struct manifest *manifest,
                                  struct error *error)
{
    struct position last = chain->last;
    const char *why = chain->beginning_expired && !chain->is_anchored
                          ? "the topic's retention has removed them"
                          : "the topic lacks them, as after it was made anew";
    if (manifest->run.number == 0)
        return !is_none(last) || !chain->beginning_expired || refuse(manifest, why, error);
    if (!check_sinks_gap(chain, manifest, error))
        return false;
    if (manifest->part.first > 0)
        return refuse(manifest, "its first part is not in the topic", error);
    if (restores_the_checkpoint(chain, manifest))
        return true;
    if (is_none(last))
        return check_oldest(chain, manifest, why, error);
    /* A relay that found the topic empty knows of no update before its own. */
    bool was_in_this_lane = chain->has_given || (chain->is_first_lane && last.sequence > 0 &&
                                                 last.sequence < MAX_OWN_SEQUENCE);
    bool history_is_gone =
        is_none(manifest->previous) && !chain->is_anchored && last.run != 0 && was_in_this_lane;
    return !(position_before(last, manifest->previous) || history_is_gone) ||
           refuse(manifest, why, error);
}

bool kafka_chain_judge(struct kafka_chain *chain, const struct manifest *manifest, bool *is_needed,
                       struct error *error)
{
    *is_needed = false;
    if (!position_before(chain->last, manifest_position(manifest))) {
        chain->is_anchored = true;
        return true;
    }
    if (chain->start.from_oldest && chain->start.after_step == NO_STEP && !chain->has_given) {
        *is_needed = manifest->part.first == 0;
        return true;
    }
    *is_needed = !is_in_checkpoint(chain, manifest);
    if ((*is_needed || chain->has_given) && !check_nothing_missing(chain, manifest, error))
        return false;
    if (!*is_needed)
        kafka_chain_anchor(chain, manifest);
    return true;
}

void kafka_chain_give(struct kafka_chain *chain, const struct manifest *manifest)
{
    chain->last = manifest_position(manifest);
    chain->has_given = chain->is_anchored = true;
    if (manifest->run.number == 0)
        chain->foreign_steps[manifest->name.kind] = manifest->name.step;
}
