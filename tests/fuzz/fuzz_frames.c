/* The input's first byte tells a manifest from a frame. Before a frame come the widths and key
 * types that a user would give. What parses must encode to the same. */
#include <stdlib.h>
#include <string.h>

#include "format/easyrec.h"
#include "format/easyrec_encode.h"
#include "format/easyrec_parse.h"
#include "format/manifest.h"
#include "fuzz.h"

enum {
    IS_MANIFEST = 1,
    INFER_WIDTH = 2
};

static void flatten(const struct update *update, struct bytes *out)
{
    struct frame frame;
    struct error error;
    REQUIRE(easyrec_format.check(update, &error) && easyrec_encode(update, &frame, &error));
    for (size_t i = 0; i < frame.span_count; i++)
        bytes_put(out, frame.spans[i].data, frame.spans[i].size);
    frame_free(&frame);
}

static void require_same_frame(const struct update *update, struct scanner frame)
{
    struct bytes again = {0};
    bool drops_entries = false;
    for (uint32_t i = 0; i < update->entry_count; i++)
        drops_entries |= entry_is_empty(&update->entries[i]);
    flatten(update, &again);
    REQUIRE(drops_entries ||
            (again.size == frame.left && memcmp(again.data, frame.at, frame.left) == 0));
    bytes_free(&again);
}

static struct table_layout scan_layout(struct scanner *in)
{
    struct table_layout layout = {.id = scan_u8(in)};
    layout.width = scan_u32(in) & INT32_MAX;
    layout.key_type = (enum element_type)(scan_u8(in) % (TYPE_INT64 + 1));
    return layout;
}

static void take_frame(struct scanner in, bool infer_width)
{
    struct table_layout table = scan_layout(&in);
    struct frame_layout layout = {scan_layout(&in), &table, 1};
    struct update update;
    struct error error = {0};
    if (in.failed)
        return;
    if (!easyrec_parse_header(in.at, in.left, &layout, &update, &error)) {
        require_clear_error(&error);
        return;
    }
    if (infer_width)
        (void)easyrec_infer_width(&update, in.left);
    if (easyrec_attach(&update, in.at, in.left, &error)) {
        touch_arrays(&update);
        require_same_frame(&update, in);
    } else {
        require_clear_error(&error);
    }
    update_free(&update);
}

static void require_stable_text(const struct manifest *manifest, const struct update *content)
{
    struct manifest again;
    struct update content_again;
    struct error error;
    char *text = manifest_encode(manifest, content);
    uint64_t bound = manifest_base_bound(manifest);
    for (uint32_t i = 0; i < content->entry_count; i++)
        bound += manifest_entry_bound(&content->entries[i]);
    REQUIRE(strlen(text) <= bound);
    REQUIRE(manifest_decode(text, strlen(text), &again, &content_again, &error));
    char *text_again = manifest_encode(&again, &content_again);
    REQUIRE(strcmp(text, text_again) == 0);
    free(text);
    free(text_again);
    update_free(&content_again);
}

static void take_manifest(const char *text, size_t size)
{
    struct manifest manifest;
    struct update content;
    struct error error = {0};
    if (manifest_decode(text, size, &manifest, NULL, &error) &&
        manifest_decode(text, size, &manifest, &content, &error)) {
        require_stable_text(&manifest, &content);
        update_free(&content);
    } else {
        require_clear_error(&error);
    }
}

void fuzz_input(const uint8_t *data, size_t size)
{
    struct scanner in = scanner_over(data, size);
    uint8_t mode = scan_u8(&in);
    if (mode & IS_MANIFEST)
        take_manifest((const char *)in.at, in.left);
    else
        take_frame(in, mode & INFER_WIDTH);
}

static void seed_manifest(const struct manifest *manifest, const struct update *content)
{
    struct bytes seed = {0};
    char *text = manifest_encode(manifest, content);
    bytes_put_u8(&seed, IS_MANIFEST);
    bytes_put(&seed, text, strlen(text));
    seed_add_bytes(&seed);
    free(text);
}

void fuzz_make_seeds(void)
{
    static const uint8_t layouts[] = {7, 3, 0, 0, 0, TYPE_INT32, 0, 2, 0, 0, 0, TYPE_INT64};
    for (enum update_kind kind = KIND_DENSE; kind <= KIND_SPARSE; kind++) {
        struct update update = seed_update(kind, 11);
        struct bytes seed = {0};
        bytes_put_u8(&seed, INFER_WIDTH);
        bytes_put(&seed, layouts, sizeof layouts);
        flatten(&update, &seed);
        seed_add_bytes(&seed);
        struct manifest manifest = {
            .run = {9, 10, 8},
            .sequence = 4,
            .previous = {9, 1},
            .gap = {GAP_SKIPPED, 2, 3},
            .origin = {"trainer", 1},
            .name = {&easyrec_format, kind, 11},
            .part = {0, 2, 3},
        };
        seed_manifest(&manifest, &update);
        seed_manifest(&manifest, NULL);
    }
}
