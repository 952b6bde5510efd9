#include "eval/shelf.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/crash_point.h"
#include "base/log.h"
#include "eval/history.h"
#include "eval/record_file.h"

/* Reports after the sums, which a restart has to add up again. */
#define APPENDED_MAX_BYTES (4 * MIB)

enum {
    MAX_IN_MEMORY = 8
};

struct file_name {
    char text[64];
};

static struct file_name name_of(struct step_key key, bool finished)
{
    struct file_name name;
    text_format(name.text, sizeof name.text, "%" PRIu64 "-%" PRId64 ".%s", key.run, key.step,
                finished ? "result" : "open");
    return name;
}

struct page *shelf_find(const struct shelf *shelf, struct step_key key)
{
    for (size_t i = 0; i < shelf->count; i++)
        if (step_key_equal(shelf->pages[i].key, key))
            return &shelf->pages[i];
    return NULL;
}

size_t shelf_count(const struct shelf *shelf, bool finished)
{
    size_t count = 0;
    for (size_t i = 0; i < shelf->count; i++)
        count += shelf->pages[i].is_finished == finished;
    return count;
}

static struct page *find_extreme(const struct shelf *shelf, bool finished, bool newest)
{
    struct page *found = NULL;
    for (size_t i = 0; i < shelf->count; i++) {
        struct page *page = &shelf->pages[i];
        if (page->is_finished == finished && (!found || (page->used_at > found->used_at) == newest))
            found = page;
    }
    return found;
}

struct page *shelf_oldest(const struct shelf *shelf, bool finished)
{
    return find_extreme(shelf, finished, false);
}

struct page *shelf_newest_result(const struct shelf *shelf)
{
    return find_extreme(shelf, true, true);
}

struct page *shelf_add(struct shelf *shelf, struct step_key key)
{
    shelf->pages = alloc_checked(reallocarray(shelf->pages, shelf->count + 1, sizeof(struct page)));
    shelf->pages[shelf->count] = (struct page){.key = key};
    return &shelf->pages[shelf->count++];
}

static void drop_sums(struct page *page)
{
    evaluation_destroy(page->sums);
    page->sums = NULL;
}

static void drop_page(struct shelf *shelf, struct page *page)
{
    drop_sums(page);
    memmove(page, page + 1, (size_t)(shelf->pages + --shelf->count - page) * sizeof *page);
}

void shelf_forget_sums(struct shelf *shelf, struct page *page)
{
    if (page->reports == 0)
        drop_page(shelf, page);
    else
        drop_sums(page);
}

bool shelf_remove(struct shelf *shelf, struct page *page, struct error *error)
{
    if (!file_remove(shelf->directory, name_of(page->key, page->is_finished).text, error))
        return false;
    drop_page(shelf, page);
    return true;
}

bool shelf_assign_run(struct shelf *shelf, struct page *page, uint64_t run, struct error *error)
{
    struct file_name old = name_of(page->key, false);
    page->key.run = run;
    return file_rename(shelf->directory, old.text, shelf->directory, name_of(page->key, false).text,
                       error) &&
           directory_sync(shelf->directory, error);
}

static bool replay(struct scanner record, bool is_first, void *evaluation, struct error *error)
{
    if (is_first)
        return evaluation_scan(record, evaluation, error);
    struct report *report = alloc_zeroed(1, sizeof *report);
    bool added =
        report_decode(record, report, error) && evaluation_add(evaluation, report, -1, error);
    free(report);
    return added;
}

static void make_room_in_memory(struct shelf *shelf)
{
    struct page *oldest = NULL;
    size_t count = 0;
    for (size_t i = 0; i < shelf->count; i++) {
        struct page *page = &shelf->pages[i];
        count += page->sums != NULL;
        if (page->sums && (!oldest || page->used_at < oldest->used_at))
            oldest = page;
    }
    if (count >= MAX_IN_MEMORY)
        drop_sums(oldest);
}

bool shelf_fetch(struct shelf *shelf, struct page *page, struct error *error)
{
    page->used_at = ++shelf->uses;
    if (page->sums)
        return true;
    make_room_in_memory(shelf);
    page->sums = alloc_zeroed(1, sizeof *page->sums);
    if (!record_file_read(shelf->directory, name_of(page->key, false).text, replay, page->sums,
                          error)) {
        page->file_bytes = 0;
        if (error->os_code != ENOENT) {
            drop_sums(page);
            return false;
        }
    }
    page->reports = evaluation_reports(page->sums);
    return true;
}

bool shelf_store(struct shelf *shelf, struct page *page, struct scanner message,
                 struct error *error)
{
    struct file_name name = name_of(page->key, false);
    bool stored;
    page->appended_bytes += message.left;
    if (page->file_bytes > 0 && message.left > 0 && page->appended_bytes <= APPENDED_MAX_BYTES) {
        stored = record_file_append(shelf->directory, name.text, message, &page->file_bytes, error);
    } else {
        struct bytes sums = {0};
        evaluation_put(&sums, page->sums);
        page->appended_bytes = 0;
        stored = directory_make(shelf->directory, error) &&
                 record_file_create(shelf->directory, name.text, &sums, &page->file_bytes, error);
        bytes_free(&sums);
    }
    if (stored)
        page->reports = evaluation_reports(page->sums);
    return stored;
}

/* The open file goes last, and durably: while it is there, the history may lack the result. */
static bool complete_finish(struct shelf *shelf, const struct result *result, struct error *error)
{
    if (!history_append(shelf->directory, shelf->stream, result, error))
        return false;
    crash_point("eval.after_history");
    return file_remove(shelf->directory, name_of(result->key, false).text, error) &&
           directory_sync(shelf->directory, error);
}

bool shelf_store_result(struct shelf *shelf, struct page *page, const struct result *result,
                        struct error *error)
{
    struct bytes record = {0};
    uint64_t size;
    result_put(&record, result);
    bool stored =
        record_file_create(shelf->directory, name_of(page->key, true).text, &record, &size, error);
    bytes_free(&record);
    if (!stored)
        return false;
    crash_point("eval.after_result");
    drop_sums(page);
    page->is_finished = true;
    page->used_at = result->finished_at;
    return complete_finish(shelf, result, error);
}

static bool take_result(struct scanner record, bool is_first, void *result, struct error *error)
{
    return !is_first || result_scan(record, result, error);
}

bool shelf_read_result(const struct shelf *shelf, struct step_key key, struct result *result,
                       struct error *error)
{
    result->key = key;
    return record_file_read(shelf->directory, name_of(key, true).text, take_result, result, error);
}

static bool list_file(const char *name, void *context, struct error *error)
{
    (void)error;
    struct shelf *shelf = context;
    char *end;
    struct step_key key = {.run = strtoull(name, &end, 10)};
    key.step = *end ? strtoll(end + 1, NULL, 10) : 0;
    bool finished = strcmp(name, name_of(key, true).text) == 0;
    if (!finished && strcmp(name, name_of(key, false).text) != 0)
        return true;
    struct page *page = shelf_find(shelf, key);
    page = page ? page : shelf_add(shelf, key);
    page->is_finished |= finished;
    return true;
}

static bool load_page(struct shelf *shelf, struct page *page, struct result *result,
                      struct error *error)
{
    bool read = page->is_finished ? shelf_read_result(shelf, page->key, result, error)
                                  : shelf_fetch(shelf, page, error);
    if (!read) {
        /* A damaged file fails the calls for its own step, and no others. */
        if (error->kind != ERROR_SYSTEM)
            log_event(LEVEL_ERROR, "evaluation_damaged", LOG_TEXT("stream", shelf->stream),
                      LOG_INT("step", page->key.step), LOG_TEXT("error", error->text));
        return error->kind != ERROR_SYSTEM;
    }
    drop_sums(page);
    if (!page->is_finished)
        return true;
    bool cut_short;
    page->used_at = result->finished_at;
    return file_exists(shelf->directory, name_of(page->key, false).text, &cut_short, error) &&
           (!cut_short ||
            (directory_sync(shelf->directory, error) && complete_finish(shelf, result, error)));
}

bool shelf_load(struct shelf *shelf, struct error *error)
{
    struct result *result = alloc_zeroed(1, sizeof *result);
    shelf_unload(shelf);
    bool loaded =
        directory_list(shelf->directory, list_file, shelf, error) || error->os_code == ENOENT;
    for (size_t i = 0; loaded && i < shelf->count; i++)
        loaded = load_page(shelf, &shelf->pages[i], result, error);
    free(result);
    shelf->is_loaded = loaded;
    return loaded;
}

void shelf_unload(struct shelf *shelf)
{
    for (size_t i = 0; i < shelf->count; i++)
        drop_sums(&shelf->pages[i]);
    free(shelf->pages);
    shelf->pages = NULL;
    shelf->count = 0;
    shelf->is_loaded = false;
}
