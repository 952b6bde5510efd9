/* Records are only nearly in order. A dead writer's last request can land after its successor's
 * records, and within a run each kind and each rank counts its own steps. So bisection finds some
 * place where the wanted records begin, and the search then walks back from there until it has
 * passed a margin without any. */
#include "reader/kafka_search.h"

#include <stdlib.h>

#include "base/alloc.h"

/* More than one late request holds, and for steps, than the kinds are usually apart. */
#define POSITION_MARGIN ((struct margin){.min_records = 2, .bytes = 4 * MIB})
#define STEP_MARGIN ((struct margin){.min_records = 6, .bytes = 64 * MIB})

enum {
    MAX_MARGIN_RECORDS = 256,
    MAX_WINDOW = 32,
    MEMO_SLOTS = 4093, /* a prime, so that bisection's strides spread */
    RANK_SLOTS = 4096
};

struct margin {
    uint64_t min_records;
    uint64_t bytes;
};

/* The first record at or after an offset. */
struct probe {
    bool is_known;
    bool is_end;
    int64_t asked;
    int64_t offset; /* of the record; at the end, as asked */
    struct manifest manifest;
};

struct kafka_search {
    struct partition *partition;
    struct partition_extent extent;
    uint64_t deadline;
    struct probe memo[MEMO_SLOTS];
};

/* What lies after a position, or with a step, that run from the step on and all later runs. */
struct goal {
    struct position after;
    int64_t step;
};

/* The records passed since the last wanted one. */
struct passed {
    uint64_t records;
    uint64_t bytes;
    uint32_t ranks_due; /* an even share of the world, in a run across hosts */
    uint32_t rank_count;
    bool ranks[RANK_SLOTS];
    bool left_the_run;
};

struct kafka_search *kafka_search_create(struct partition *partition,
                                         struct partition_extent extent)
{
    struct kafka_search *search = alloc_zeroed(1, sizeof *search);
    search->partition = partition;
    search->extent = extent;
    return search;
}

void kafka_search_free(struct kafka_search *search)
{
    free(search);
}

/* A damaged manifest is passed over: if its update is needed, the chain shows it. */
static const struct probe *probe_at(struct kafka_search *search, int64_t offset,
                                    struct error *error)
{
    struct probe *probe = &search->memo[offset % MEMO_SLOTS];
    if (probe->is_known && probe->asked == offset)
        return probe;
    const struct partition_record *record = NULL;
    for (int64_t at = offset; at < search->extent.end; at++) {
        if (partition_read(search->partition, at, 0, search->deadline, &record, error))
            break;
        if (error->kind != ERROR_DAMAGED)
            return NULL;
    }
    *probe = (struct probe){.is_known = true, .is_end = !record, .asked = offset};
    probe->offset = record ? record->offset : offset;
    if (record)
        probe->manifest = record->manifest;
    return probe;
}

static bool is_wanted(const struct goal *goal, const struct probe *probe)
{
    const struct manifest *manifest = &probe->manifest;
    if (probe->is_end)
        return true;
    if (goal->step == NO_STEP)
        return position_before(goal->after, manifest_position(manifest));
    if (manifest->run.number != goal->after.run)
        return manifest->run.number > goal->after.run;
    return manifest->sequence > 0 ? manifest->name.step >= goal->step
                                  : manifest->run.start_step > goal->step;
}

static bool bisect(struct kafka_search *search, const struct goal *goal, int64_t low,
                   int64_t *boundary, struct error *error)
{
    int64_t high = search->extent.end;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        const struct probe *probe = probe_at(search, middle, error);
        if (!probe)
            return false;
        if (is_wanted(goal, probe))
            high = middle;
        else
            low = middle + 1;
    }
    *boundary = low;
    return true;
}

static void pass(struct passed *passed, const struct goal *goal, const struct manifest *manifest)
{
    const struct placement *placement = &manifest->placement;
    passed->records++;
    passed->bytes += manifest->frame_bytes;
    passed->left_the_run = manifest->run.number < goal->after.run;
    if (goal->step == NO_STEP || passed->left_the_run || placement->hosts <= 1)
        return;
    passed->ranks_due = (placement->world_size + placement->hosts - 1) / placement->hosts;
    if (manifest->sequence == 0 || manifest->name.kind != KIND_SPARSE)
        return;
    passed->rank_count += !passed->ranks[placement->rank % RANK_SLOTS];
    passed->ranks[placement->rank % RANK_SLOTS] = true;
}

static bool is_enough(const struct passed *passed, const struct goal *goal)
{
    struct margin margin = goal->step == NO_STEP ? POSITION_MARGIN : STEP_MARGIN;
    return (passed->left_the_run || passed->rank_count >= passed->ranks_due) &&
           passed->records >= margin.min_records &&
           (passed->bytes >= margin.bytes || passed->records >= MAX_MARGIN_RECORDS);
}

/* Records come fast only forwards, so it goes back by growing windows. */
static bool walk_back(struct kafka_search *search, const struct goal *goal, int64_t low,
                      struct search_result *result, struct error *error)
{
    struct passed passed = {0};
    int64_t at = result->offset;
    for (int64_t window = 2; at > low && !is_enough(&passed, goal);) {
        int64_t from = at - low > window ? at - window : low;
        for (int64_t offset = from; offset < at; offset++)
            if (!probe_at(search, offset, error))
                return false;
        while (at > from) {
            const struct probe *probe = probe_at(search, --at, error);
            if (!probe)
                return false;
            if (is_wanted(goal, probe)) {
                *result = (struct search_result){.offset = at};
                passed = (struct passed){0};
                continue;
            }
            pass(&passed, goal, &probe->manifest);
            if (position_before(manifest_position(&result->before),
                                manifest_position(&probe->manifest)))
                result->before = probe->manifest;
        }
        window += window < MAX_WINDOW ? window : 0;
    }
    return true;
}

static bool find(struct kafka_search *search, const struct goal *goal, int64_t low,
                 struct search_result *result, struct error *error)
{
    *result = (struct search_result){0};
    if (!bisect(search, goal, low, &result->offset, error) ||
        !walk_back(search, goal, low, result, error))
        return false;
    const struct probe *first = probe_at(search, result->offset, error);
    if (first)
        result->offset = first->offset;
    return first != NULL;
}

/* Tries the runs in turn, until one has reached the step. */
static bool find_earliest(struct kafka_search *search, int64_t step, struct search_result *result,
                          struct error *error)
{
    *result = (struct search_result){.offset = search->extent.begin};
    for (;;) {
        const struct probe *first = probe_at(search, result->offset, error);
        if (!first)
            return false;
        struct goal goal = {{first->manifest.run.number, 0}, step};
        if (is_wanted(&goal, first))
            return true;
        if (!find(search, &goal, result->offset, result, error))
            return false;
    }
}

bool kafka_search_run(struct kafka_search *search, const struct lane_start *start,
                      uint64_t deadline, struct search_result *result, struct error *error)
{
    struct goal goal = {start->after, NO_STEP};
    search->deadline = deadline;
    if (start->after.run == 0 && start->after_run == 0)
        return find_earliest(search, start->after_step, result, error);
    if (start->after.run == 0)
        goal = (struct goal){{start->after_run, 0}, start->after_step};
    return find(search, &goal, search->extent.begin, result, error);
}
