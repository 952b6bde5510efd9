#include "directory/floors.h"

#include <stdlib.h>
#include <string.h>

#include "base/collection.h"

struct floor {
    char pattern[FRAME_NAME_BYTES]; /* a name without its step */
    int64_t step;
};

static bool split_name(const char *file, struct floor *out)
{
    size_t size = strlen(file);
    size_t before = strcspn(file, "0123456789");
    char *rest;
    if (size >= sizeof out->pattern)
        return false;
    out->step = strtoll(file + before, &rest, 10);
    size_t after = strlen(rest);
    if (after >= strlen(FLAG_SUFFIX) &&
        strcmp(rest + after - strlen(FLAG_SUFFIX), FLAG_SUFFIX) == 0)
        after -= strlen(FLAG_SUFFIX);
    memcpy(out->pattern, file, before);
    memcpy(out->pattern + before, rest, after);
    out->pattern[before + after] = '\0';
    return true;
}

static int by_pattern(const void *left, const void *right)
{
    return strcmp(((const struct floor *)left)->pattern, ((const struct floor *)right)->pattern);
}

void floors_add(struct floors *floors, const struct frame_name *name)
{
    char text[FRAME_NAME_BYTES];
    struct floor floor;
    frame_name_print(name, text);
    if (!split_name(text, &floor))
        return;
    floors->items = array_make_room(floors->items, floors->count, sizeof floor);
    size_t at = floors->count++;
    for (; at > 0 && by_pattern(&floors->items[at - 1], &floor) > 0; at--)
        floors->items[at] = floors->items[at - 1];
    floors->items[at] = floor;
}

bool floors_exclude(const struct floors *floors, const char *file)
{
    struct floor named;
    if (floors->count == 0 || !split_name(file, &named))
        return false;
    const struct floor *floor =
        bsearch(&named, floors->items, floors->count, sizeof named, by_pattern);
    return floor && named.step < floor->step;
}

void floors_free(struct floors *floors)
{
    free(floors->items);
    *floors = (struct floors){0};
}
