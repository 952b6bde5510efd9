#include "journal/memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/text.h"

void memory_init(struct memory *memory)
{
    *memory = (struct memory){
        .run.start_step = NO_STEP, .placement = UNSHARDED, .silent_start_step = NO_STEP};
    rules_reset(&memory->rules, NO_STEP);
}

void memory_free(struct memory *memory)
{
    rules_free(&memory->rules);
    assembly_free(&memory->assembly);
    free(memory->rank_steps);
    free(memory->clients);
    free(memory->past_runs);
    memory_init(memory);
}

static void note_past_run(struct memory *memory, struct past_run past)
{
    if (memory->past_run_count == MEMORY_MAX_PAST_RUNS)
        memmove(memory->past_runs, memory->past_runs + 1, --memory->past_run_count * sizeof past);
    memory->past_runs =
        alloc_checked(reallocarray(memory->past_runs, memory->past_run_count + 1, sizeof past));
    memory->past_runs[memory->past_run_count++] = past;
}

static const struct steps no_steps = {{NO_STEP, NO_STEP, NO_STEP}};

static void place_ranks(struct memory *memory, const struct placement *placement)
{
    memory->placement = *placement;
    assembly_reset(&memory->assembly, placement->world_size);
    free(memory->rank_steps);
    memory->rank_steps = alloc_zeroed(placement->world_size, sizeof *memory->rank_steps);
    for (uint32_t rank = 0; rank < placement->world_size; rank++)
        memory->rank_steps[rank] = no_steps;
}

static void note_silence(struct memory *memory)
{
    int64_t start_step = memory->run.start_step;
    int64_t *lowest = &memory->silent_start_step;
    if (memory->has_rows)
        *lowest = NO_STEP;
    else if (start_step != NO_STEP && (*lowest == NO_STEP || start_step < *lowest))
        *lowest = start_step;
    memory->has_rows = false;
}

void memory_begin_run(struct memory *memory, const struct run *run,
                      const struct placement *placement)
{
    if (run->number <= memory->run.number)
        return;
    if (memory->run.number != 0)
        note_past_run(memory, (struct past_run){memory->run, rules_newest_step(&memory->rules)});
    note_silence(memory);
    memory->run = *run;
    memory->client_count = 0;
    memory->end_cause[0] = '\0';
    rules_reset(&memory->rules, run->start_step);
    place_ranks(memory, placement);
}

void memory_end_run(struct memory *memory, const char *cause)
{
    if (!memory->end_cause[0])
        text_copy(memory->end_cause, sizeof memory->end_cause, cause);
    assembly_reset(&memory->assembly, memory->placement.world_size);
}

static uint32_t place_of(const struct memory *memory, uint64_t client)
{
    for (uint32_t place = memory->client_count; place-- > 0;)
        if (memory->clients[place].id == client)
            return place;
    return memory->client_count;
}

static void note_client(struct memory *memory, struct known_client client)
{
    uint32_t place = place_of(memory, client.id);
    if (place == MEMORY_MAX_CLIENTS)
        place = 0;
    if (place == memory->client_count) {
        memory->client_count++;
        memory->clients =
            alloc_checked(reallocarray(memory->clients, memory->client_count, sizeof client));
    }
    uint32_t last = memory->client_count - 1;
    memmove(memory->clients + place, memory->clients + place + 1, (last - place) * sizeof client);
    memory->clients[last] = client;
}

bool piece_waits(const struct placement *placement, const struct update *update)
{
    bool waits = placement->world_size > 1;
    for (uint32_t i = 0; i < update->entry_count; i++)
        waits |= update->entries[i].full_width > 0;
    return waits && placement->hosts == 1;
}

struct arrival piece_arrival(const struct placement *placement, const struct update *update)
{
    return (struct arrival){placement->rank, update->kind, update->step,
                            update_payload_bytes(update)};
}

static bool check_rules(struct memory *memory, uint32_t rank, const struct update *update,
                        struct error *error)
{
    if (rank >= memory->assembly.world_size)
        return failure(error, ERROR_DAMAGED, "a piece has a rank that its run lacks");
    return rules_check_after(&memory->rules, memory->rank_steps[rank].of[update->kind], update,
                             error);
}

bool memory_check_piece(struct memory *memory, const struct placement *placement,
                        const struct update *update, struct error *error)
{
    struct arrival arrival = piece_arrival(placement, update);
    return check_rules(memory, placement->rank, update, error) &&
           (!piece_waits(placement, update) || assembly_check(&memory->assembly, &arrival, error));
}

static void note_whole(struct memory *memory, enum update_kind kind, int64_t step, uint64_t bytes)
{
    memory->has_rows |= kind == KIND_SPARSE && bytes > 0;
    if (step > memory->rules.last_step[kind])
        memory->rules.last_step[kind] = step;
}

bool memory_add_piece(struct memory *memory, const struct piece *piece, const struct update *update,
                      uint64_t position, struct error *error)
{
    struct arrival arrival = piece_arrival(&piece->placement, update);
    if (!check_rules(memory, arrival.rank, update, error))
        return false;
    rules_accept_tables(&memory->rules);
    memory->rank_steps[arrival.rank].of[update->kind] = update->step;
    memory->pushed_at = piece->pushed_at;
    if (piece->client != 0)
        note_client(memory, (struct known_client){piece->client, piece->number});
    if (memory->end_cause[0])
        return true; /* it was on its way when the run ended */
    if (!piece_waits(&piece->placement, update))
        note_whole(memory, update->kind, update->step, arrival.bytes);
    else if (!assembly_add(&memory->assembly, &arrival, position, error))
        alloc_checked(NULL);
    return true;
}

void memory_note_join(struct memory *memory, enum update_kind kind, int64_t step)
{
    const struct assembled *update = assembly_find(&memory->assembly, kind, step);
    note_whole(memory, kind, step, update ? update->bytes : 0);
    assembly_remove(&memory->assembly, kind, step);
}

struct rules memory_rules_for(const struct memory *memory, uint32_t rank)
{
    struct rules rules = memory->rules;
    memcpy(rules.last_step, memory->rank_steps[rank].of, sizeof rules.last_step);
    return rules;
}

uint64_t memory_client_number(const struct memory *memory, uint64_t client)
{
    uint32_t place = place_of(memory, client);
    return place < memory->client_count ? memory->clients[place].number : 0;
}

/* Sequence numbers that no record accounts for went to join records that are now damaged. */
static void note_lost_joins(struct memory *memory, uint64_t through)
{
    const struct assembly *assembly = &memory->assembly;
    for (; memory->sequence < through && assembly->ready > 0; memory->sequence++)
        memory_note_join(memory, assembly->updates[0].kind, assembly->updates[0].step);
}

static bool replay_content(struct memory *memory, enum record_type type, uint64_t position,
                           const struct record_content *content, struct error *error)
{
    const struct piece *piece = &content->piece;
    const struct update *update = &content->update;
    /* Pieces and joins name their run too, so a damaged run record loses nothing. */
    memory_begin_run(memory, &piece->run, &piece->placement);
    if (type == RECORD_PIECE)
        return memory_add_piece(memory, piece, update, position, error);
    if (type == RECORD_JOIN) {
        memory_note_join(memory, update->kind, update->step);
    } else if (type == RECORD_END) {
        memory_end_run(memory, content->cause);
    } else if (type == RECORD_COPY && piece->placement.rank < memory->assembly.world_size) {
        struct arrival arrival = piece_arrival(&piece->placement, update);
        assembly_move(&memory->assembly, &arrival, position);
    }
    return true;
}

bool memory_replay(struct memory *memory, const struct record_header *header, uint64_t position,
                   const uint8_t *body, struct error *error)
{
    struct record_content content = {0};
    bool replayed = true;
    note_lost_joins(memory, record_sequence_before(header));
    if (header->type == RECORD_MEMORY)
        replayed = memory_decode(body, header->body_bytes, memory, error);
    else if (record_has_content(header))
        replayed = record_content_decode(header, body, &content, error) &&
                   replay_content(memory, header->type, position, &content, error);
    record_content_free(&content);
    memory->sequence = header->sequence;
    return replayed;
}

static bool has_pushed(const struct memory *memory, uint32_t rank)
{
    return memcmp(&memory->rank_steps[rank], &no_steps, sizeof no_steps) != 0;
}

static void encode_ranks(const struct memory *memory, struct bytes *out)
{
    uint32_t count = 0;
    placement_encode(&memory->placement, out);
    bytes_put_u8(out, memory->has_rows);
    bytes_put_i64(out, memory->silent_start_step);
    bytes_put_text(out, memory->end_cause);
    for (uint32_t rank = 0; rank < memory->assembly.world_size; rank++)
        count += has_pushed(memory, rank);
    bytes_put_u32(out, count);
    for (uint32_t rank = 0; rank < memory->assembly.world_size; rank++) {
        if (!has_pushed(memory, rank))
            continue;
        bytes_put_u32(out, rank);
        for (size_t kind = 0; kind < KIND_COUNT; kind++)
            bytes_put_i64(out, memory->rank_steps[rank].of[kind]);
    }
    assembly_encode(&memory->assembly, out);
}

static void decode_ranks(struct scanner *in, struct memory *memory)
{
    bool is_version_1 = in->left == 0;
    struct placement placement = is_version_1 ? UNSHARDED : placement_scan(in);
    place_ranks(memory, &placement);
    if (is_version_1) {
        memcpy(memory->rank_steps[0].of, memory->rules.last_step, sizeof(struct steps));
        memory->has_rows = memory->rules.last_step[KIND_SPARSE] != NO_STEP;
        memory->silent_start_step = NO_STEP;
        return;
    }
    memory->has_rows = scan_u8(in) != 0;
    memory->silent_start_step = scan_i64(in);
    scan_text(in, memory->end_cause, sizeof memory->end_cause);
    for (uint32_t left = scan_u32(in); left > 0 && !in->failed; left--) {
        uint32_t rank = scan_u32(in);
        in->failed |= rank >= placement.world_size;
        for (size_t kind = 0; kind < KIND_COUNT && !in->failed; kind++)
            memory->rank_steps[rank].of[kind] = scan_i64(in);
    }
    assembly_decode(in, &memory->assembly);
}

void memory_encode(const struct memory *memory, struct bytes *out)
{
    run_encode(&memory->run, out);
    rules_encode(&memory->rules, out);
    bytes_put_u32(out, memory->client_count);
    for (uint32_t i = 0; i < memory->client_count; i++) {
        bytes_put_u64(out, memory->clients[i].id);
        bytes_put_u64(out, memory->clients[i].number);
    }
    bytes_put_u64(out, memory->pushed_at);
    bytes_put_u32(out, memory->past_run_count);
    for (uint32_t i = 0; i < memory->past_run_count; i++) {
        run_encode(&memory->past_runs[i].run, out);
        bytes_put_i64(out, memory->past_runs[i].newest_step);
    }
    encode_ranks(memory, out);
}

bool memory_decode(const uint8_t *data, size_t size, struct memory *memory, struct error *error)
{
    struct scanner in = scanner_over(data, size);
    struct memory read = {.run = run_scan(&in)};
    bool whole = rules_decode(&in, &read.rules, error);
    uint32_t count = scan_u32(&in);
    for (uint32_t i = 0; i < count && i < MEMORY_MAX_CLIENTS; i++) {
        struct known_client client = {.id = scan_u64(&in)};
        client.number = scan_u64(&in);
        note_client(&read, client);
    }
    read.pushed_at = in.left > 0 ? scan_u64(&in) : 0;
    count = in.left > 0 ? scan_u32(&in) : 0;
    for (uint32_t i = 0; i < count && i < MEMORY_MAX_PAST_RUNS; i++) {
        struct past_run past = {.run = run_scan(&in)};
        past.newest_step = scan_i64(&in);
        note_past_run(&read, past);
    }
    decode_ranks(&in, &read);
    if (!whole || in.failed) {
        memory_free(&read);
        return failure(error, ERROR_DAMAGED, "a memory record is malformed");
    }
    memory_free(memory);
    *memory = read;
    return true;
}

void memory_copy(struct memory *to, const struct memory *from)
{
    struct bytes encoded = {0};
    struct error error;
    memory_encode(from, &encoded);
    if (encoded.failed || !memory_decode(encoded.data, encoded.size, to, &error))
        alloc_checked(NULL); /* only allocation can fail here */
    bytes_free(&encoded);
}
