/* Makes numbered results on a second thread, ahead of the one thread that takes them in order.
 *
 * It only saves time. The taker never waits for a result: what is not ready, or could not be made,
 * it makes by itself in the usual way, and so it also meets every error. */
#pragma once

#include <stddef.h>

struct prefetch_plan {
    size_t first;
    size_t end;
    size_t window; /* the most results that are kept, at least 1 */
    /* Both are called on either thread. `make` may give NULL, which is not passed to `drop`. */
    void *(*make)(void *context, size_t index);
    void (*drop)(void *result);
    void *context;
};

struct prefetch;

/* NULL if there is no thread to be had. The other calls take that too. */
struct prefetch *prefetch_start(struct prefetch_plan plan);
/* The result, now the caller's, or NULL. Those before it are dropped, and not made again. */
void *prefetch_take(struct prefetch *prefetch, size_t index);
/* Waits for a `make` that is under way. */
void prefetch_stop(struct prefetch *prefetch);
