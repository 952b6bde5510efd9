/* The gradebook's files, and its list of them. The calls block. */
#pragma once

#include "eval/evaluation.h"

struct page {
    struct step_key key;
    bool is_finished;
    uint64_t used_at; /* a finished one's time; else a count that says how recently it was used */
    uint64_t reports;
    /* Of an open one. */
    struct evaluation *sums; /* NULL unless it is in memory */
    uint64_t file_bytes;     /* 0 unless the file is known to be whole and synced */
    uint64_t appended_bytes;
};

/* Starts zeroed but for the first two. */
struct shelf {
    char *stream;
    char *directory;
    bool is_loaded;
    struct page *pages; /* adding or removing one moves the others */
    size_t count;
    uint64_t uses;
};

/* Also completes a finish that a crash cut short. */
bool shelf_load(struct shelf *shelf, struct error *error);
void shelf_unload(struct shelf *shelf);

struct page *shelf_find(const struct shelf *shelf, struct step_key key);
size_t shelf_count(const struct shelf *shelf, bool finished);
/* The one with the lowest or the highest `used_at`, or NULL. */
struct page *shelf_oldest(const struct shelf *shelf, bool finished);
struct page *shelf_newest_result(const struct shelf *shelf);

/* An open one, which has no file before shelf_store. */
struct page *shelf_add(struct shelf *shelf, struct step_key key);
bool shelf_remove(struct shelf *shelf, struct page *page, struct error *error);
bool shelf_assign_run(struct shelf *shelf, struct page *page, uint64_t run, struct error *error);

/* Brings `sums` into memory. A file that was deleted gives empty ones. */
bool shelf_fetch(struct shelf *shelf, struct page *page, struct error *error);
/* For sums that no longer match the file. */
void shelf_forget_sums(struct shelf *shelf, struct page *page);
/* Makes `sums` durable. `message`, unless it is empty, is all that they have gained since. */
bool shelf_store(struct shelf *shelf, struct page *page, struct scanner message,
                 struct error *error);

bool shelf_store_result(struct shelf *shelf, struct page *page, const struct result *result,
                        struct error *error);
bool shelf_read_result(const struct shelf *shelf, struct step_key key, struct result *result,
                       struct error *error);
