/* Allocation for the programs, never for the client library. Running out ends the process: the
 * journal makes a restart safe, which limping on might not be. */
#pragma once

#include <stddef.h>

/* Passes on the result of any allocating call, if it is not NULL. */
void *alloc_checked(void *memory) __attribute__((returns_nonnull));
void *alloc_zeroed(size_t count, size_t size) __attribute__((returns_nonnull));
char *alloc_text(const char *text) __attribute__((returns_nonnull));
