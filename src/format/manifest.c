#include "format/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/json.h"
#include "base/text.h"

enum {
    NUMBER_BOUND = 21,     /* twenty digits and a comma */
    ESCAPED_BYTE_BOUND = 6 /* \u0000 */
};

static void add_hex(json_object *object, const char *key, uint64_t value)
{
    char digits[17];
    text_format(digits, sizeof digits, "%016" PRIx64, value);
    json_add_text(object, key, digits);
}

static void put_entry(struct bytes *out, const struct entry *entry)
{
    json_object *item = json_create();
    json_add_integer(item, "id", entry->id);
    if (entry->name[0])
        json_add_text(item, "name", entry->name);
    if (entry->key_type != TYPE_NONE)
        json_add_text(item, "keys", type_name(entry->key_type));
    json_add_text(item, "values", type_name(entry->value_type));
    json_object *shape = json_add_array(item, "shape");
    for (uint32_t axis = 0; axis < entry->dimensions; axis++)
        json_object_array_add(shape, alloc_checked(json_object_new_uint64(entry->shape[axis])));
    const char *text = json_text(item);
    bytes_put(out, text, strlen(text));
    json_object_put(item);
}

static void add_history(json_object *root, const struct manifest *manifest)
{
    json_add_count(root, "run", manifest->run.number);
    json_add_optional(root, "start_step", manifest->run.start_step);
    if (manifest->run.start_run != 0)
        json_add_count(root, "start_run", manifest->run.start_run);
    if (manifest->previous.run == 0) {
        json_add_null(root, "previous");
    } else {
        json_object *previous = json_add_object(root, "previous");
        json_add_count(previous, "run", manifest->previous.run);
        json_add_count(previous, "sequence", manifest->previous.sequence);
    }
    json_object *origin = json_add_object(root, "origin");
    json_add_text(origin, "host", manifest->origin.host);
    add_hex(origin, "journal", manifest->origin.journal);
}

static void add_frame(json_object *root, const struct manifest *manifest)
{
    json_add_count(root, "sequence", manifest->sequence);
    if (manifest->gap.reason != GAP_NONE)
        gap_add_to_json(root, "gap", &manifest->gap);
    json_add_text(root, "kind", kind_name(manifest->name.kind));
    json_add_integer(root, "step", manifest->name.step);
    json_add_text(root, "format", manifest->name.format->name);
    json_add_count(root, "pushed_at_us", manifest->pushed_at);
    json_object *part = json_add_object(root, "part");
    json_add_count(part, "first", manifest->part.first);
    json_add_count(part, "end", manifest->part.end);
    json_add_count(part, "total", manifest->part.total);
    json_add_count(root, "bytes", manifest->frame_bytes);
    add_hex(root, "xxh3", manifest->frame_checksum);
}

void gap_add_to_json(json_object *object, const char *key, const struct gap *gap)
{
    json_object *member = json_add_object(object, key);
    json_add_text(member, "reason", gap_reason_name(gap->reason));
    json_add_count(member, "first_sequence", gap->first_sequence);
    json_add_count(member, "last_sequence", gap->last_sequence);
}

/* One at a time, into the empty array that ends `out`: a tree of all takes 3 KiB for each. */
static void put_entries(struct bytes *out, const struct update *content)
{
    static const char end[] = "]}";
    bool is_first = true;
    out->size -= strlen(end);
    for (uint32_t i = 0; i < content->entry_count; i++) {
        if (entry_is_empty(&content->entries[i]))
            continue;
        bytes_put(out, ",", !is_first);
        put_entry(out, &content->entries[i]);
        is_first = false;
    }
    bytes_put(out, end, strlen(end));
}

char *manifest_encode(const struct manifest *manifest, const struct update *content)
{
    json_object *root = json_create();
    struct bytes out = {0};
    json_add_count(root, "version", MANIFEST_VERSION);
    add_history(root, manifest);
    if (content) {
        add_frame(root, manifest);
        json_add_array(root, "entries");
    }
    const char *text = json_text(root);
    bytes_put(&out, text, strlen(text));
    json_object_put(root);
    if (content && !out.failed)
        put_entries(&out, content);
    bytes_put_u8(&out, 0);
    return alloc_checked(out.failed ? NULL : out.data);
}

uint64_t manifest_base_bound(const struct manifest *manifest)
{
    /* The keys and names take under 400 bytes, and there are 15 numbers. */
    return 400 + 15 * NUMBER_BOUND + ESCAPED_BYTE_BOUND * strlen(manifest->origin.host);
}

uint64_t manifest_entry_bound(const struct entry *entry)
{
    return 72 + NUMBER_BOUND * (1 + (uint64_t)entry->dimensions) +
           ESCAPED_BYTE_BOUND * strlen(entry->name);
}

/* The first field that is missing or wrong sticks, so a decoder checks once at the end. */
struct reading {
    const char *bad_key;
};

static void reject(struct reading *reading, const char *key)
{
    if (!reading->bad_key)
        reading->bad_key = key;
}

static json_object *member(struct reading *reading, json_object *object, const char *key,
                           json_type type)
{
    json_object *value = json_object_object_get(object, key);
    if (json_object_is_type(value, type))
        return value;
    reject(reading, key);
    return NULL;
}

static bool has(json_object *object, const char *key)
{
    return json_object_object_get(object, key) != NULL;
}

static uint64_t count_from(struct reading *reading, json_object *value, const char *key)
{
    if (json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= 0)
        return (uint64_t)json_object_get_int64(value);
    reject(reading, key);
    return 0;
}

static uint64_t read_count(struct reading *reading, json_object *object, const char *key)
{
    return count_from(reading, json_object_object_get(object, key), key);
}

static const char *read_text(struct reading *reading, json_object *object, const char *key)
{
    json_object *value = member(reading, object, key, json_type_string);
    return value ? json_object_get_string(value) : "";
}

static uint64_t read_hex(struct reading *reading, json_object *object, const char *key)
{
    const char *digits = read_text(reading, object, key);
    if (strlen(digits) != 16 || strspn(digits, "0123456789abcdef") != 16)
        reject(reading, key);
    return strtoull(digits, NULL, 16);
}

static void read_history(struct reading *reading, json_object *root, struct manifest *manifest)
{
    manifest->run.number = read_count(reading, root, "run");
    if (manifest->run.number == 0 || manifest->run.number >= RUN_MAX)
        reject(reading, "run");
    manifest->run.start_step =
        has(root, "start_step") ? (int64_t)read_count(reading, root, "start_step") : NO_STEP;
    if (has(root, "start_run"))
        manifest->run.start_run = read_count(reading, root, "start_run");
    if (has(root, "previous")) {
        json_object *previous = member(reading, root, "previous", json_type_object);
        manifest->previous.run = read_count(reading, previous, "run");
        manifest->previous.sequence = read_count(reading, previous, "sequence");
    }
    json_object *origin = member(reading, root, "origin", json_type_object);
    text_copy(manifest->origin.host, sizeof manifest->origin.host,
              read_text(reading, origin, "host"));
    if (!text_is_utf8(manifest->origin.host))
        text_copy(manifest->origin.host, sizeof manifest->origin.host, "(not UTF-8)");
    manifest->origin.journal = read_hex(reading, origin, "journal");
}

static void read_gap(struct reading *reading, json_object *object, struct gap *gap)
{
    const char *reason = read_text(reading, object, "reason");
    gap->reason = GAP_LOST; /* a reason from a later release is a gap all the same */
    for (unsigned known = GAP_NONE + 1; known < GAP_REASON_COUNT; known++)
        if (strcmp(reason, gap_reason_name(known)) == 0)
            gap->reason = known;
    gap->first_sequence = read_count(reading, object, "first_sequence");
    gap->last_sequence = read_count(reading, object, "last_sequence");
}

static void read_frame(struct reading *reading, json_object *root, struct manifest *manifest)
{
    manifest->sequence = read_count(reading, root, "sequence");
    if (has(root, "gap"))
        read_gap(reading, member(reading, root, "gap", json_type_object), &manifest->gap);
    if (!kind_find(read_text(reading, root, "kind"), &manifest->name.kind))
        reject(reading, "kind");
    manifest->name.step = (int64_t)read_count(reading, root, "step");
    manifest->name.format = format_find(read_text(reading, root, "format"));
    if (!manifest->name.format)
        reject(reading, "format");
    manifest->pushed_at = read_count(reading, root, "pushed_at_us");
    json_object *part = member(reading, root, "part", json_type_object);
    manifest->part.first = read_count(reading, part, "first");
    manifest->part.end = read_count(reading, part, "end");
    manifest->part.total = read_count(reading, part, "total");
    if (manifest->part.first > manifest->part.end || manifest->part.end > manifest->part.total)
        reject(reading, "part");
    manifest->frame_bytes = read_count(reading, root, "bytes");
    manifest->frame_checksum = read_hex(reading, root, "xxh3");
}

static void read_entry(struct reading *reading, json_object *object, struct entry *entry)
{
    entry->id = (int64_t)read_count(reading, object, "id");
    entry->name = has(object, "name") ? read_text(reading, object, "name") : "";
    if (has(object, "keys"))
        entry->key_type = type_find(read_text(reading, object, "keys"));
    entry->value_type = type_find(read_text(reading, object, "values"));
    json_object *shape = member(reading, object, "shape", json_type_array);
    if (!shape || json_object_array_length(shape) > ENTRY_MAX_DIMENSIONS) {
        reject(reading, "shape");
        return;
    }
    entry->dimensions = (uint32_t)json_object_array_length(shape);
    for (uint32_t axis = 0; axis < entry->dimensions; axis++)
        entry->shape[axis] = count_from(reading, json_object_array_get_idx(shape, axis), "shape");
}

/* The names follow the entries in one block, and take less room than the text did. */
static void read_content(struct reading *reading, json_object *root, size_t text_size,
                         struct update *content)
{
    json_object *entries = member(reading, root, "entries", json_type_array);
    if (!entries || json_object_array_length(entries) > UPDATE_MAX_ENTRIES) {
        reject(reading, "entries");
        return;
    }
    content->entry_count = (uint32_t)json_object_array_length(entries);
    content->entries = alloc_zeroed(1, content->entry_count * sizeof(struct entry) + text_size);
    char *names = (char *)(content->entries + content->entry_count);
    for (uint32_t i = 0; i < content->entry_count && !reading->bad_key; i++) {
        struct entry *entry = &content->entries[i];
        read_entry(reading, json_object_array_get_idx(entries, i), entry);
        size_t size = strlen(entry->name) + 1;
        entry->name = memcpy(names, entry->name, size);
        names += size;
    }
    struct error wrong;
    if (!reading->bad_key && !update_check(content, &wrong))
        reject(reading, "entries");
}

static bool read_manifest(json_object *root, size_t text_size, struct manifest *manifest,
                          struct update *content, struct error *error)
{
    struct reading reading = {0};
    uint64_t version = read_count(&reading, root, "version");
    if (version > MANIFEST_VERSION)
        return failure(error, ERROR_FORMAT,
                       "the manifest has version %" PRIu64
                       ", and this release reads up to %d; upgrade steprelay",
                       version, MANIFEST_VERSION);
    read_history(&reading, root, manifest);
    if (has(root, "sequence") || content)
        read_frame(&reading, root, manifest);
    if (content) {
        content->kind = manifest->name.kind;
        content->step = manifest->name.step;
        read_content(&reading, root, text_size, content);
    }
    return !reading.bad_key ||
           failure(error, ERROR_DAMAGED, "the manifest's \"%s\" is missing or wrong",
                   reading.bad_key);
}

bool manifest_decode(const char *text, size_t size, struct manifest *manifest,
                     struct update *content, struct error *error)
{
    *manifest = (struct manifest){.placement = UNSHARDED};
    if (content)
        *content = (struct update){0};
    if (size == 0 || size > MANIFEST_MAX_BYTES)
        return failure(error, ERROR_DAMAGED, "the manifest has %zu bytes", size);
    json_tokener *tokener = alloc_checked(json_tokener_new());
    json_object *root = json_tokener_parse_ex(tokener, text, (int)size);
    json_tokener_free(tokener);
    bool read = json_object_is_type(root, json_type_object)
                    ? read_manifest(root, size, manifest, content, error)
                    : failure(error, ERROR_DAMAGED, "the manifest is not a JSON object");
    json_object_put(root);
    if (!read && content)
        update_free(content);
    return read;
}
