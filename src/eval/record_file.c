#include "eval/record_file.h"

#include <fcntl.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checksum.h"
#include "base/crash_point.h"

#define MAGIC "SREV"
#define TEMPORARY_NAME ".unfinished"
#define FILE_MAX_BYTES GIB

enum {
    MAGIC_BYTES = 4,
    VERSION = 1
};

bool replace_file(const char *directory, const char *name, const void *data, size_t size,
                  struct error *error)
{
    struct error ignored;
    if (!file_remove(directory, TEMPORARY_NAME, error))
        return false;
    if (!file_store(directory, TEMPORARY_NAME, data, size, error)) {
        (void)file_remove(directory, TEMPORARY_NAME, &ignored);
        return false;
    }
    crash_point("eval.before_rename");
    if (!file_rename(directory, TEMPORARY_NAME, directory, name, error))
        return false;
    crash_point("eval.after_rename");
    return directory_sync(directory, error);
}

static uint32_t check_of_size(uint32_t size)
{
    return (uint32_t)checksum_of("", 0, size);
}

static void put_record(struct bytes *out, struct scanner record)
{
    bytes_put_u32(out, (uint32_t)record.left);
    bytes_put_u32(out, check_of_size((uint32_t)record.left));
    bytes_put_u64(out, checksum_of(record.at, record.left, 0));
    bytes_put(out, record.at, record.left);
    if (out->failed)
        alloc_checked(NULL);
}

static bool scan_record(struct scanner *in, struct scanner *record)
{
    uint32_t size = scan_u32(in);
    if (scan_u32(in) != check_of_size(size))
        return false;
    uint64_t checksum = scan_u64(in);
    const uint8_t *data = scan_bytes(in, size);
    if (in->failed || checksum != checksum_of(data, size, 0))
        return false;
    *record = scanner_over(data, size);
    return true;
}

bool record_file_create(const char *directory, const char *name, const struct bytes *first,
                        uint64_t *size, struct error *error)
{
    struct bytes content = {.failed = first->failed};
    bytes_put(&content, MAGIC, MAGIC_BYTES);
    bytes_put_u32(&content, VERSION);
    put_record(&content, scanner_over(first->data, first->size));
    bool created = replace_file(directory, name, content.data, content.size, error);
    *size = content.size;
    bytes_free(&content);
    return created;
}

bool record_file_append(const char *directory, const char *name, struct scanner record,
                        uint64_t *size, struct error *error)
{
    struct bytes framed = {0};
    struct file file;
    struct error ignored;
    put_record(&framed, record);
    bool appended = file_open(&file, directory, name, O_WRONLY, error) &&
                    file_write(&file, framed.data, framed.size, *size, error);
    crash_point("eval.before_sync");
    appended = appended && file_sync(&file, error);
    if (appended)
        *size += framed.size;
    else if (file.fd >= 0)
        (void)file_truncate(&file, *size, &ignored);
    file_abandon(&file);
    bytes_free(&framed);
    return appended;
}

static bool holds_a_record(struct scanner in)
{
    for (struct scanner record; in.left > 0; scan_u8(&in)) {
        struct scanner from_here = in;
        if (scan_record(&from_here, &record))
            return true;
    }
    return false;
}

bool records_read(struct scanner content, record_visitor *visit, void *context, struct error *error)
{
    const uint8_t *magic = scan_bytes(&content, MAGIC_BYTES);
    uint32_t version = scan_u32(&content);
    if (content.failed || memcmp(magic, MAGIC, MAGIC_BYTES) != 0)
        return failure(error, ERROR_DAMAGED, "it is not the file of an evaluation");
    if (version != VERSION)
        return failure(error, ERROR_FORMAT,
                       "it has version %u, and this release reads version %d; upgrade the daemon",
                       version, VERSION);
    for (bool is_first = true; is_first || content.left > 0; is_first = false) {
        struct scanner rest = content;
        struct scanner record;
        if (!scan_record(&content, &record))
            return (!is_first && !holds_a_record(rest)) ||
                   failure(error, ERROR_DAMAGED, "a record fails its checksum");
        if (!visit(record, is_first, context, error))
            return false;
    }
    return true;
}

bool record_file_read(const char *directory, const char *name, record_visitor *visit, void *context,
                      struct error *error)
{
    struct bytes content = {0};
    bool read = file_load(directory, name, FILE_MAX_BYTES, &content, error);
    if (read && !records_read(scanner_over(content.data, content.size), visit, context, error)) {
        read = failure_in(error, "cannot use %s/%s", directory, name);
        if (error->kind != ERROR_FORMAT)
            error_add_remedy(error, "delete the file, and report that step again");
    }
    bytes_free(&content);
    return read;
}
