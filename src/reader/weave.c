#include "reader/weave.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checksum.h"
#include "protocol/protocol.h"

bool weave_check_placement(const struct manifest *run, struct error *error)
{
    const struct placement *placement = &run->placement;
    if (placement->world_size <= PLACEMENT_MAX_RANKS && placement->hosts <= PLACEMENT_MAX_HOSTS &&
        placement->hosts <= placement->world_size)
        return true;
    return failure(error, ERROR_DAMAGED,
                   "run %" PRIu64 " claims %" PRIu32 " ranks on %" PRIu32
                   " hosts, which no relay would take; begin after it",
                   run->run.number, placement->world_size, placement->hosts);
}

/* The updates that an earlier reader gave here are counted already. */
static void arrive_at(struct weave *weave, int64_t step)
{
    bool resumes = weave->start.has_milestone && weave->start.milestone.step == step;
    weave->at = resumes ? weave->start.milestone : (struct milestone){.step = step};
    memcpy(weave->to_skip, weave->at.since, sizeof weave->to_skip);
}

void weave_init(struct weave *weave, const struct manifest *run, const struct weave_start *start)
{
    *weave = (struct weave){.run = *run, .start = *start, .is_placed = start->floor == NO_STEP};
    tracks_init(&weave->tracks, &run->placement, start->floor);
    arrive_at(weave, start->floor);
    for (size_t kind = 0; kind < KIND_COUNT; kind++)
        weave->last[kind].step = NO_STEP;
}

void weave_free(struct weave *weave)
{
    tracks_free(&weave->tracks);
}

static bool check_belongs(const struct weave *weave, uint32_t host, const struct manifest *manifest,
                          struct error *error)
{
    const struct placement *ours = &weave->run.placement;
    const struct placement *its = &manifest->placement;
    if (its->world_size != ours->world_size || its->hosts != ours->hosts || its->host != host)
        return failure(error, ERROR_RANKS,
                       "rank %" PRIu32 " on host 0 has world size %" PRIu32 " and %" PRIu32
                       " hosts, but in host %" PRIu32 "'s place, rank %" PRIu32
                       " has world size %" PRIu32 " and is on host %" PRIu32 " of %" PRIu32
                       "; give every rank the same world_size and hosts",
                       ours->rank, ours->world_size, ours->hosts, host, its->rank, its->world_size,
                       its->host, its->hosts);
    int64_t start_step = weave->run.run.start_step;
    if (start_step != NO_STEP && manifest->run.start_step != NO_STEP &&
        manifest->run.start_step != start_step)
        return failure(error, ERROR_RANKS,
                       "host 0 restored step %" PRId64 ", but host %" PRIu32 " step %" PRId64
                       "; restore one checkpoint on every rank",
                       start_step, host, manifest->run.start_step);
    uint32_t home = weave->tracks.ranks[its->rank].host;
    if (manifest->sequence > 0 && home != LANE_WHOLE && home != host)
        return failure(error, ERROR_RANKS,
                       "hosts %" PRIu32 " and %" PRIu32 " both have a rank %" PRIu32
                       "; give each rank its number in the whole job, not on its host",
                       home < host ? home : host, home < host ? host : home, its->rank);
    return true;
}

static int64_t first_step_to_come(const struct weave *weave)
{
    int64_t passed =
        weave->at.step > weave->run.run.start_step ? weave->at.step : weave->run.run.start_step;
    return passed < INT64_MAX ? passed + 1 : passed;
}

bool weave_add(struct weave *weave, uint32_t host, struct held_update *held, struct error *error)
{
    const struct manifest *manifest = &held->manifest;
    struct host_track *lane = &weave->tracks.hosts[host];
    bool belongs = check_belongs(weave, host, manifest, error);
    if (weave->start.from_oldest && !lane->is_present && manifest->previous.sequence > 0 &&
        manifest->previous.run == manifest->run.number && weave->at.step == NO_STEP)
        weave->is_placed = false;
    lane->is_present = true;
    if (belongs && manifest->sequence > 0)
        tracks_add(&weave->tracks, host, held);
    else
        held->release(held);
    if (!belongs)
        weave->broken_step = first_step_to_come(weave);
    return belongs;
}

static const struct held_update *ready_whole(const struct weave *weave, uint32_t rank)
{
    const struct queued *head = weave->tracks.ranks[rank].wholes.head;
    bool ready =
        head && (head->barrier <= weave->at.step || head->barrier < weave->tracks.next_step);
    return ready ? head->held : NULL;
}

static bool has_ready_whole(const struct weave *weave, uint32_t host)
{
    for (uint32_t rank = 0; rank < weave->tracks.world_size; rank++)
        if (weave->tracks.ranks[rank].host == host && ready_whole(weave, rank))
            return true;
    return false;
}

static bool has_silent_host(const struct tracks *tracks)
{
    for (uint32_t host = 0; host < tracks->host_count; host++)
        if (tracks->hosts[host].rank_count == 0 && !tracks->hosts[host].is_closed)
            return true;
    return false;
}

bool weave_wants(const struct weave *weave, uint32_t host)
{
    const struct tracks *tracks = &weave->tracks;
    const struct host_track *lane = &tracks->hosts[host];
    /* Another rank's update of a lower step may lie behind one that is ready. */
    if (!tracks_have_room(tracks, host) && has_ready_whole(weave, host))
        return false;
    if (lane->dry_ranks > 0 || tracks->placed_ranks == tracks->world_size)
        return lane->dry_ranks > 0;
    /* A rank that has not shown itself may be in any lane, but is surely in a silent one. */
    return lane->rank_count == 0 || tracks_have_room(tracks, host) || !has_silent_host(tracks);
}

static uint64_t digest_of(const struct update *update)
{
    uint64_t digest = update->config ? checksum_of(update->config, strlen(update->config), 0) : 0;
    for (uint32_t i = 0; i < update->entry_count; i++) {
        const struct entry *entry = &update->entries[i];
        digest =
            checksum_of(entry->values, entry_values_bytes(entry), digest ^ (uint64_t)entry->id);
    }
    return digest;
}

static bool check_whole(const struct weave *weave, uint32_t rank, const struct update *update,
                        struct error *error)
{
    const struct last_whole *last = &weave->last[update->kind];
    const char *kind = kind_name(update->kind);
    if (update->step <= last->step)
        return failure(error, ERROR_RANKS,
                       "%s step %" PRId64 " from rank %" PRIu32 " follows another %s update, of "
                       "step %" PRId64 ", from rank %" PRIu32 "; push %s updates from one rank",
                       kind, update->step, rank, kind, last->step, last->rank, kind);
    if (weave->to_skip[update->kind] == 0 &&
        weave->at.since[update->kind] == milestone_most_since(update->kind))
        return failure(error, ERROR_RANKS,
                       "%s step %" PRId64 " follows %" PRIu32 " %s updates with no sparse step "
                       "between them, which is the limit across hosts; push a sparse step from "
                       "every rank, if need be with no entries",
                       kind, update->step, milestone_most_since(update->kind), kind);
    return true;
}

static enum weave_result next_whole(struct weave *weave, uint32_t rank, struct held_update **held,
                                    struct error *error)
{
    const struct update *update = &ready_whole(weave, rank)->update;
    enum update_kind kind = update->kind;
    bool wanted = update->step > weave->start.omit_through &&
                  !(weave->start.has_milestone && weave->at.step < weave->start.milestone.step);
    if (!weave->is_placed && wanted && weave->start.omit_through != NO_STEP)
        return WEAVE_BEGAN_LATE;

    struct last_whole last = {update->step, rank, weave->is_placed ? digest_of(update) : 0};
    /* Replicas of a model on several hosts may each push the same. */
    bool counts = weave->is_placed &&
                  (last.step != weave->last[kind].step || last.digest != weave->last[kind].digest);
    if (counts && !check_whole(weave, rank, update, error)) {
        weave->broken_step = update->step;
        return WEAVE_FAILED;
    }
    if (counts) {
        weave->last[kind] = last;
        wanted &= weave->to_skip[kind] == 0;
        if (weave->to_skip[kind] > 0)
            weave->to_skip[kind]--;
        else
            weave->at.since[kind]++;
    }
    struct held_update *whole = tracks_take_whole(&weave->tracks, rank);
    if (counts && wanted) {
        *held = whole;
        return WEAVE_GAVE;
    }
    whole->release(whole);
    return WEAVE_PASSED;
}

static bool heads_agree(const struct tracks *tracks)
{
    for (uint32_t rank = 0; rank < tracks->world_size; rank++)
        if (tracks->ranks[rank].pieces.head->held->update.step != tracks->next_step)
            return false;
    return true;
}

static struct held_update *join_heads(const struct tracks *tracks, struct error *error)
{
    if (tracks->next_step > JOINED_MAX_STEP) {
        error_set(error, ERROR_RANKS,
                  "sparse step %" PRId64 " is above %" PRId64
                  ", which is the limit across hosts; count steps from 0",
                  tracks->next_step, JOINED_MAX_STEP);
        return NULL;
    }
    struct held_update **pieces = alloc_zeroed(tracks->world_size, sizeof(struct held_update *));
    for (uint32_t rank = 0; rank < tracks->world_size; rank++)
        pieces[rank] = tracks->ranks[rank].pieces.head->held;
    struct held_update *joined = joined_make(pieces, tracks->world_size, error);
    free(pieces);
    return joined;
}

static enum weave_result next_step(struct weave *weave, struct held_update **held,
                                   struct error *error)
{
    struct tracks *tracks = &weave->tracks;
    const struct weave_start *start = &weave->start;
    int64_t step = tracks->next_step;
    bool partly_expired = start->from_oldest && !weave->is_placed && !heads_agree(tracks);
    bool given =
        step <= start->omit_through || (start->has_milestone && step <= start->milestone.step);
    if (!partly_expired && !given && !(*held = join_heads(tracks, error))) {
        weave->broken_step = step;
        return WEAVE_FAILED;
    }
    tracks_pass_step(tracks, !*held);
    if (*held)
        joined_trim(*held);
    weave->is_placed = !partly_expired;
    arrive_at(weave, step);
    return *held ? WEAVE_GAVE : WEAVE_PASSED;
}

static bool comes_before(const struct held_update *one, const struct held_update *other)
{
    if (one->update.step != other->update.step)
        return one->update.step < other->update.step;
    return one->manifest.pushed_at < other->manifest.pushed_at;
}

enum weave_result weave_next(struct weave *weave, struct held_update **held, struct error *error)
{
    const struct tracks *tracks = &weave->tracks;
    const struct held_update *first = NULL;
    for (uint32_t rank = 0; rank < tracks->world_size; rank++) {
        const struct held_update *whole = ready_whole(weave, rank);
        if (whole && (!first || comes_before(whole, first)))
            first = whole;
    }
    *held = NULL;
    if (!first && tracks->ranks_with_pieces < tracks->world_size) {
        for (uint32_t host = 0; host < tracks->host_count; host++)
            if (!tracks->hosts[host].is_closed && weave_wants(weave, host))
                return WEAVE_WAITS;
        return WEAVE_ENDED;
    }
    enum weave_result result = first
                                   ? next_whole(weave, first->manifest.placement.rank, held, error)
                                   : next_step(weave, held, error);
    if (*held) {
        (*held)->manifest.sequence = milestone_sequence(&weave->at);
        (*held)->manifest.name.is_piece = false;
    }
    return result;
}
