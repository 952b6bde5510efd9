#include "journal/joint.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/alloc.h"

void joint_init(struct joint *joint, struct journal_map *map)
{
    *joint = (struct joint){.scratch.directory = map->directory};
    reader_init(&joint->reader, map);
}

static void forget_pieces(struct joint *joint)
{
    if (joint->join)
        join_free(joint->join);
    scratch_clear(&joint->scratch);
    for (uint32_t i = 0; i < joint->count; i++) {
        update_free(&joint->pieces[i]);
        payload_unmap(&joint->mappings[i]);
    }
    free(joint->pieces);
    free(joint->mappings);
    joint->join = NULL;
    joint->pieces = NULL;
    joint->mappings = NULL;
    joint->count = 0;
}

void joint_rest(struct joint *joint)
{
    forget_pieces(joint);
    reader_rest(&joint->reader);
}

void joint_free(struct joint *joint)
{
    forget_pieces(joint);
    reader_free(&joint->reader);
}

static bool is_listed_piece(const struct reading *reading, const struct record_content *record,
                            uint32_t index)
{
    const struct record_content *found = &reading->content;
    return reading->type == READING_PIECE && found->piece.run.number == record->piece.run.number &&
           found->update.kind == record->update.kind && found->update.step == record->update.step &&
           (found->update.kind != KIND_SPARSE || found->piece.placement.rank == index);
}

static bool load_piece(struct joint *joint, const struct record_content *record, uint32_t index,
                       bool keys_only, struct error *error)
{
    struct journal_reader *reader = &joint->reader;
    const struct reading *reading = &reader->reading;
    uint64_t position = record->join.pieces[index];
    if (!reader_read(reader, position, error))
        return false;
    bool is_there = reading->start == position;
    bool is_listed = is_there && is_listed_piece(reading, record, index);
    if (is_listed && !reader_take_piece(reader, keys_only, &joint->pieces[index],
                                        &joint->mappings[index], error))
        return false;
    if (is_there && reading->type == READING_DAMAGE) {
        *error = reading->damage;
        return false;
    }
    return is_listed ||
           failure(error, ERROR_DAMAGED, "the record at position %" PRIu64 " is missing from %s",
                   position, reader->map->directory);
}

bool joint_load(struct joint *joint, const struct record_content *record, bool keys_only,
                struct error *error)
{
    uint32_t entries = 0;
    forget_pieces(joint);
    joint->count = record->join.count;
    joint->pieces = alloc_zeroed(joint->count, sizeof *joint->pieces);
    joint->mappings = alloc_zeroed(joint->count, sizeof *joint->mappings);
    for (uint32_t i = 0; i < joint->count; i++) {
        if (!load_piece(joint, record, i, keys_only, error))
            return false;
        entries += joint->pieces[i].entry_count;
        if (entries > JOINT_MAX_ENTRIES)
            return failure(error, ERROR_RANKS,
                           "sparse step %" PRId64 ": ranks 0-%" PRIu32 " have %" PRIu32
                           " entries, and the limit for all ranks together is %d; send fewer",
                           record->update.step, i, entries, JOINT_MAX_ENTRIES);
    }
    return true;
}

const struct update *joint_join(struct joint *joint, struct error *error)
{
    if (joint->pieces[0].kind != KIND_SPARSE)
        return &joint->pieces[0];
    struct join_scratch scratch = scratch_for_join(&joint->scratch);
    joint->join = join_create(joint->pieces, joint->count, &scratch, error);
    return joint->join ? join_result(joint->join) : NULL;
}
