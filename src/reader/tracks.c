#include "reader/tracks.h"

#include <stdlib.h>

#include "base/alloc.h"

static int64_t max_step(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

void tracks_init(struct tracks *tracks, const struct placement *placement, int64_t floor)
{
    *tracks = (struct tracks){.world_size = placement->world_size,
                              .host_count = placement->hosts,
                              .floor = floor,
                              .next_step = NO_STEP};
    tracks->ranks = alloc_zeroed(tracks->world_size, sizeof *tracks->ranks);
    tracks->hosts = alloc_zeroed(tracks->host_count, sizeof *tracks->hosts);
    for (uint32_t rank = 0; rank < tracks->world_size; rank++)
        tracks->ranks[rank] =
            (struct rank_track){.host = LANE_WHOLE, .barrier = NO_STEP, .barrier_at_mark = NO_STEP};
    for (uint32_t host = 0; host < tracks->host_count; host++)
        tracks->hosts[host].seen = (struct lane_progress){.newest_step = NO_STEP};
}

static uint64_t cost_of(const struct held_update *held)
{
    const struct update *update = &held->update;
    return KIB + update_payload_bytes(update) +
           update->entry_count * (sizeof(struct entry) + ENTRY_MAX_NAME_BYTES) +
           (update->config ? STATE_MAX_CONFIG_BYTES : 0);
}

/* It may leave the track dry of what its lane has already passed. */
static struct held_update *pop(struct tracks *tracks, struct track *track, struct host_track *host)
{
    struct queued *head = track->head;
    if (track->count-- > TRACK_FREE_UPDATES) {
        const struct queued *now_free = head;
        for (unsigned i = 0; i < TRACK_FREE_UPDATES; i++)
            now_free = now_free->next;
        tracks->spare_bytes -= cost_of(now_free->held);
    }
    struct held_update *held = head->held;
    track->head = head->next;
    free(head);
    host->must_rewind |= track->dropping && !track->head;
    return held;
}

static void empty(struct track *track)
{
    while (track->head) {
        struct queued *head = track->head;
        track->head = head->next;
        head->held->release(head->held);
        free(head);
    }
}

void tracks_free(struct tracks *tracks)
{
    for (uint32_t rank = 0; rank < tracks->world_size; rank++) {
        empty(&tracks->ranks[rank].pieces);
        empty(&tracks->ranks[rank].wholes);
    }
    free(tracks->ranks);
    free(tracks->hosts);
    *tracks = (struct tracks){0};
}

bool tracks_have_room(const struct tracks *tracks, uint32_t host)
{
    return tracks->spare_bytes < TRACKS_SPARE_BYTES / 2 &&
           tracks->hosts[host].mark.position.run == 0;
}

static void set_mark(struct tracks *tracks, uint32_t host)
{
    tracks->hosts[host].mark = tracks->hosts[host].seen;
    for (uint32_t rank = 0; rank < tracks->world_size; rank++)
        if (tracks->ranks[rank].host == host)
            tracks->ranks[rank].barrier_at_mark = tracks->ranks[rank].barrier;
}

static bool push(struct tracks *tracks, uint32_t host, struct track *track, struct queued item)
{
    uint64_t sequence = item.held->manifest.sequence;
    if (sequence <= track->kept || track->dropping)
        return false;
    uint64_t cost = track->count < TRACK_FREE_UPDATES ? 0 : cost_of(item.held);
    if (tracks->spare_bytes + cost > TRACKS_SPARE_BYTES) {
        if (tracks->hosts[host].mark.position.run == 0)
            set_mark(tracks, host);
        track->dropping = true;
        return false;
    }
    struct queued *queued = alloc_zeroed(1, sizeof *queued);
    *queued = item;
    *(track->head ? &track->tail->next : &track->head) = queued;
    track->tail = queued;
    track->count++;
    track->kept = sequence;
    tracks->spare_bytes += cost;
    return true;
}

static void lower_next_step(struct tracks *tracks, int64_t step)
{
    if (tracks->next_step == NO_STEP || step < tracks->next_step)
        tracks->next_step = step;
}

static bool add_piece(struct tracks *tracks, struct rank_track *rank, struct held_update *held)
{
    struct host_track *lane = &tracks->hosts[rank->host];
    int64_t step = held->update.step;
    bool kept = step > tracks->floor &&
                push(tracks, rank->host, &rank->pieces, (struct queued){.held = held});
    if (kept && rank->pieces.count == 1) {
        lane->dry_ranks--;
        tracks->ranks_with_pieces++;
        lower_next_step(tracks, step);
    }
    rank->barrier = max_step(rank->barrier, step);
    lane->seen.newest_step = max_step(lane->seen.newest_step, step);
    return kept;
}

/* It follows all that its own rank pushed before, and its host's pieces up to its own step. Only
 * the lane's content decides that, so every reader puts it in the same place. */
static bool add_whole(struct tracks *tracks, struct rank_track *rank, struct held_update *held)
{
    int64_t begun = tracks->hosts[rank->host].seen.newest_step;
    int64_t barrier =
        max_step(rank->barrier, held->update.step < begun ? held->update.step : begun);
    bool kept = push(tracks, rank->host, &rank->wholes, (struct queued){held, barrier, NULL});
    rank->barrier = barrier;
    return kept;
}

void tracks_add(struct tracks *tracks, uint32_t host, struct held_update *held)
{
    struct host_track *lane = &tracks->hosts[host];
    struct rank_track *rank = &tracks->ranks[held->manifest.placement.rank];
    if (rank->host == LANE_WHOLE) {
        rank->host = host;
        tracks->placed_ranks++;
        lane->rank_count++;
        lane->dry_ranks++;
    }
    bool kept = held->update.kind == KIND_SPARSE ? add_piece(tracks, rank, held)
                                                 : add_whole(tracks, rank, held);
    lane->seen.position = manifest_position(&held->manifest);
    if (!kept)
        held->release(held);
}

struct held_update *tracks_take_whole(struct tracks *tracks, uint32_t rank)
{
    return pop(tracks, &tracks->ranks[rank].wholes, &tracks->hosts[tracks->ranks[rank].host]);
}

void tracks_pass_step(struct tracks *tracks, bool release)
{
    int64_t step = tracks->next_step;
    tracks->next_step = NO_STEP;
    for (uint32_t i = 0; i < tracks->world_size; i++) {
        struct track *track = &tracks->ranks[i].pieces;
        if (track->head && track->head->held->update.step == step) {
            struct host_track *lane = &tracks->hosts[tracks->ranks[i].host];
            struct held_update *held = pop(tracks, track, lane);
            if (release)
                held->release(held);
            lane->dry_ranks += !track->head;
            tracks->ranks_with_pieces -= !track->head;
        }
        if (track->head)
            lower_next_step(tracks, track->head->held->update.step);
    }
}

bool tracks_rewind(struct tracks *tracks, uint32_t host, struct position *position)
{
    struct host_track *lane = &tracks->hosts[host];
    if (!lane->must_rewind)
        return false;
    lane->seen = lane->mark;
    lane->mark = (struct lane_progress){0};
    lane->must_rewind = lane->is_closed = false;
    for (uint32_t i = 0; i < tracks->world_size; i++) {
        struct rank_track *rank = &tracks->ranks[i];
        if (rank->host == host) {
            rank->barrier = rank->barrier_at_mark;
            rank->pieces.dropping = rank->wholes.dropping = false;
        }
    }
    *position = lane->seen.position;
    return true;
}
