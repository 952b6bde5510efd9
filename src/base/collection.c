#include "base/collection.h"

#include <search.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/alloc.h"

void *array_make_room(void *items, size_t count, size_t item_size)
{
    if ((count & (count - 1)) != 0)
        return items;
    return alloc_checked(reallocarray(items, count > 0 ? 2 * count : 1, item_size));
}

int compare_leading_i64(const void *a, const void *b)
{
    int64_t left = *(const int64_t *)a;
    int64_t right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

void *lookup_find(const struct lookup *lookup, const void *wanted)
{
    void **found = tfind(wanted, &lookup->root, lookup->compare);
    return found ? *found : NULL;
}

void lookup_add(struct lookup *lookup, void *item)
{
    alloc_checked(tsearch(item, &lookup->root, lookup->compare));
}

static void leave_alone(void *item)
{
    (void)item;
}

void lookup_free(struct lookup *lookup, void (*release)(void *item))
{
    tdestroy(lookup->root, release ? release : leave_alone);
    lookup->root = NULL;
}
