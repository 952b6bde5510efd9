/* Lanes in memory, which a test fills and lets grow at will. They take the place of the real ones
 * at link time, so this is no file of the common objects, and one test program includes it. */
#pragma once

#include <check.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "reader/follower.h"

enum {
    MOST_HOSTS = 3,
    TOP_LEVEL = MOST_HOSTS, /* of a directory */
    LOG_RECORDS = 4096
};

/* A piece is one row, whose key is the step. Each rank has one column, which holds its mark. */
struct record {
    struct manifest manifest;
    int64_t key;
    int32_t mark;
    bool is_huge; /* it claims a whole row of 64 MiB instead, which nobody reads */
};

struct log {
    struct record records[LOG_RECORDS];
    size_t count;
    size_t expired;
    size_t withheld; /* so many at the end have not landed */
};

static struct log logs[MOST_HOSTS + 1];
static size_t ends_left = SIZE_MAX; /* how many more times there is time to find a lane's end */
static size_t held_count;
static size_t huge_count;
static size_t most_huge;

struct fake_lane {
    struct lane lane;
    const struct log *log;
    struct lane_start start;
    size_t at;
    bool has_begun;
};

struct fake_update {
    struct held_update held;
    struct entry entry;
};

static void fake_release(struct held_update *held)
{
    held_count--;
    huge_count -= ((struct fake_update *)held)->entry.shape[1] > 1;
    free(held);
}

static struct held_update *fake_hold(const struct record *record)
{
    const struct manifest *manifest = &record->manifest;
    struct fake_update *fake = alloc_zeroed(1, sizeof *fake);
    fake->held = (struct held_update){.manifest = *manifest, .release = fake_release};
    held_count++;
    huge_count += record->is_huge;
    most_huge = max_u64(most_huge, huge_count);
    if (manifest->sequence == 0)
        return &fake->held;
    fake->held.update =
        (struct update){manifest->name.kind, manifest->name.step, 1, &fake->entry, NULL};
    fake->entry = (struct entry){.name = "",
                                 .value_type = TYPE_INT32,
                                 .dimensions = 2,
                                 .shape = {1, record->is_huge ? 16 * MIB : 1},
                                 .values = (const uint8_t *)&record->mark};
    if (manifest->name.kind == KIND_SPARSE) {
        fake->entry.key_type = TYPE_INT64;
        fake->entry.keys = (const uint8_t *)&record->key;
        if (manifest->name.is_piece && !record->is_huge) {
            fake->entry.first_column = manifest->placement.rank;
            fake->entry.full_width = manifest->placement.world_size;
        }
    }
    return &fake->held;
}

static bool is_left_out(const struct fake_lane *lane, const struct manifest *manifest)
{
    const struct lane_start *start = &lane->start;
    if (start->after_step == NO_STEP || start->after.run != 0)
        return !position_before(start->after, manifest_position(manifest));
    if (manifest->run.number != start->after_run)
        return manifest->run.number < start->after_run;
    return (manifest->sequence == 0 || manifest->name.step <= start->after_step) &&
           !(lane->has_begun && start->unfiltered);
}

/* The earliest run that reached the step, or else the newest. */
static void pick_run(struct fake_lane *lane, size_t end)
{
    struct lane_start *start = &lane->start;
    struct manifest *picked = &lane->lane.picked;
    if (start->after_step == NO_STEP || picked->run.number != 0)
        return;
    for (size_t i = 0;
         i < end && (picked->run.number == 0 || picked->name.step < start->after_step); i++) {
        const struct manifest *manifest = &lane->log->records[i].manifest;
        if (start->after_run == 0 || start->after_run == manifest->run.number)
            *picked = *manifest;
        if (picked->name.step < picked->run.start_step)
            picked->name.step = picked->run.start_step;
    }
    if (start->after_run == 0)
        start->after_run = picked->run.number;
}

static bool fake_next(struct lane *base, uint64_t patience, uint64_t deadline,
                      struct held_update **held, struct error *error)
{
    (void)patience;
    (void)deadline;
    struct fake_lane *lane = (struct fake_lane *)base;
    size_t end = lane->log->count - lane->log->withheld;
    *held = NULL;
    pick_run(lane, end);
    for (; !*held && lane->at < end; lane->at++) {
        const struct record *record = &lane->log->records[lane->at];
        if (is_left_out(lane, &record->manifest))
            continue;
        if (lane->at >= lane->log->expired)
            *held = fake_hold(record);
        else if (!lane->start.from_oldest)
            return failure(error, ERROR_GAP, "it has expired");
        lane->has_begun = true;
    }
    if (!*held && ends_left == 0)
        return failure(error, ERROR_TIMEOUT, "the deadline has passed");
    ends_left -= !*held;
    return true;
}

static struct lane *fake_open(const struct source *source, uint32_t host,
                              const struct lane_start *start, struct error *error)
{
    struct fake_lane *lane = alloc_zeroed(1, sizeof *lane);
    lane->lane.backend = source_backend(source->location, error);
    uint32_t whole = lane->lane.backend == &kafka_lane ? 0 : TOP_LEVEL;
    lane->log = &logs[host == LANE_WHOLE ? whole : host];
    lane->start = *start;
    return &lane->lane;
}

static void fake_close(struct lane *lane)
{
    free(lane);
}

const struct lane_backend directory_lane = {fake_open, fake_next, NULL, fake_close};
const struct lane_backend kafka_lane = {fake_open, fake_next, NULL, fake_close};
