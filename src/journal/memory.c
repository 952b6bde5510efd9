#include "journal/memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

void memory_init(struct memory *memory)
{
    *memory = (struct memory){.run.start_step = NO_STEP};
    rules_reset(&memory->rules, NO_STEP);
}

void memory_free(struct memory *memory)
{
    rules_free(&memory->rules);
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

void memory_begin_run(struct memory *memory, const struct run *run)
{
    if (run->number <= memory->run.number)
        return;
    if (memory->run.number != 0)
        note_past_run(memory, (struct past_run){memory->run, rules_newest_step(&memory->rules)});
    memory->run = *run;
    memory->client_count = 0;
    rules_reset(&memory->rules, run->start_step);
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

bool memory_add_piece(struct memory *memory, const struct piece *piece, const struct update *update,
                      struct error *error)
{
    if (!rules_check(&memory->rules, update, error))
        return false;
    rules_accept(&memory->rules, update);
    memory->pushed_at = piece->pushed_at;
    if (piece->client != 0)
        note_client(memory, (struct known_client){piece->client, piece->number});
    return true;
}

uint64_t memory_client_number(const struct memory *memory, uint64_t client)
{
    uint32_t place = place_of(memory, client);
    return place < memory->client_count ? memory->clients[place].number : 0;
}

bool memory_replay(struct memory *memory, const struct record_header *header, const uint8_t *body,
                   struct error *error)
{
    if (header->type == RECORD_MEMORY)
        return memory_decode(body, header->body_bytes, memory, error);
    if (header->type != RECORD_RUN && header->type != RECORD_PIECE)
        return true;
    struct record_content content;
    if (!record_content_decode(header, body, &content, error))
        return false;
    /* A piece names its run too, so a damaged run record loses nothing. */
    memory_begin_run(memory, &content.piece.run);
    bool added = header->type == RECORD_RUN ||
                 memory_add_piece(memory, &content.piece, &content.update, error);
    update_free(&content.update);
    return added;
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
