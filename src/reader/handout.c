#include "reader/handout.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "reader/pool.h"

struct handed_entry {
    struct steprelay_entry entry;
    size_t shape[ENTRY_MAX_DIMENSIONS];
};

struct handout {
    struct steprelay_update update;
    struct held_update *held;
    uint8_t *copies;
    const struct steprelay_entry **pointers;
    struct handed_entry entries[];
};

/* Without `room` it only counts. */
struct copier {
    uint8_t *room;
    uint64_t used;
};

/* An easyrec frame has no padding, so keys after an odd number of values are not aligned. */
static void *aligned(struct copier *copier, const uint8_t *data, uint64_t size,
                     enum element_type type)
{
    static uint64_t nothing;
    if (size == 0)
        return &nothing;
    if ((uintptr_t)data % type_size(type) == 0)
        return (void *)data;
    uint64_t at = copier->used;
    copier->used += round_up(size, PAYLOAD_ALIGNMENT);
    return copier->room ? memcpy(copier->room + at, data, size) : NULL;
}

static void hand_entry(struct handed_entry *to, const struct entry *from, struct copier *copier)
{
    for (uint32_t i = 0; i < from->dimensions; i++)
        to->shape[i] = from->shape[i];
    to->entry = (struct steprelay_entry){
        .id = from->id,
        .name = from->name[0] ? from->name : NULL,
        .key_type = (enum steprelay_type)from->key_type,
        .value_type = (enum steprelay_type)from->value_type,
        .dimensions = from->dimensions,
        .shape = to->shape,
        .deleted_count = from->deleted_count,
    };
    to->entry.values = aligned(copier, from->values, entry_values_bytes(from), from->value_type);
    if (from->key_type == TYPE_NONE)
        return;
    to->entry.keys = aligned(copier, from->keys, entry_keys_bytes(from), from->key_type);
    to->entry.deleted = aligned(copier, from->deleted, entry_deleted_bytes(from), from->key_type);
}

static uint64_t hand_entries(struct handout *handout, const struct update *update)
{
    struct copier copier = {.room = handout->copies};
    for (uint32_t i = 0; i < update->entry_count; i++)
        hand_entry(&handout->entries[i], &update->entries[i], &copier);
    return copier.used;
}

struct steprelay_update *handout_create(struct held_update *held, struct error *error)
{
    const struct update *update = &held->update;
    const struct manifest *manifest = &held->manifest;
    struct handout *handout =
        alloc_zeroed(1, sizeof *handout + update->entry_count * sizeof *handout->entries);
    uint64_t misaligned = hand_entries(handout, update);
    if (misaligned > 0) {
        handout->copies = pool_take(misaligned, error);
        if (!handout->copies) {
            free(handout);
            return NULL;
        }
        hand_entries(handout, update);
    }
    handout->held = held;
    handout->pointers = alloc_zeroed(update->entry_count, sizeof(struct steprelay_entry *));
    for (uint32_t i = 0; i < update->entry_count; i++)
        handout->pointers[i] = &handout->entries[i].entry;
    handout->update = (struct steprelay_update){
        .kind = (enum steprelay_kind)update->kind,
        .step = update->step,
        .position = {manifest->run.number, manifest->sequence},
        .start_step = manifest->run.number ? manifest->run.start_step : NO_STEP,
        .start_run = manifest->run.start_run,
        .pushed_at = manifest->pushed_at,
        .config = update->config,
        .entry_count = update->entry_count,
        .entries = handout->pointers,
    };
    return &handout->update;
}

void steprelay_release(struct steprelay_update *update)
{
    struct handout *handout = (struct handout *)update;
    if (!handout)
        return;
    handout->held->release(handout->held);
    pool_give(handout->copies);
    free(handout->pointers);
    free(handout);
}
