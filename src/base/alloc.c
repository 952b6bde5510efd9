#include "base/alloc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *alloc_checked(void *memory)
{
    if (!memory) {
        fputs("steprelay: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *alloc_zeroed(size_t count, size_t size)
{
    return alloc_checked(calloc(count > 0 ? count : 1, size));
}

char *alloc_text(const char *text)
{
    return alloc_checked(strdup(text));
}
