#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/prefetch.h"
#include "suite.h"

enum {
    COUNT = 20000,
    FAILS_EVERY = 7
};

static atomic_size_t alive;
static atomic_size_t started;
static atomic_bool is_stuck;

static void *make(void *context, size_t index)
{
    started++;
    while (is_stuck && index == *(const size_t *)context)
        usleep(100);
    if (index % FAILS_EVERY == 0)
        return NULL;
    size_t *result = alloc_zeroed(1, sizeof *result);
    *result = index;
    alive++;
    return result;
}

static void drop(void *result)
{
    alive--;
    free(result);
}

static struct prefetch *start(size_t window, size_t awaited)
{
    static size_t first = 1;
    started = 0;
    struct prefetch *prefetch =
        prefetch_start((struct prefetch_plan){first, COUNT, window, make, drop, &first});
    ck_assert_ptr_nonnull(prefetch);
    while (started < awaited)
        usleep(100);
    return prefetch;
}

static bool take(struct prefetch *prefetch, size_t index)
{
    size_t *result = prefetch_take(prefetch, index);
    if (!result)
        return false;
    if (*result != index)
        ck_abort_msg("%zu came for %zu", *result, index);
    drop(result);
    return true;
}

START_TEST(each_result_is_given_once_or_dropped)
{
    size_t window = (size_t)1 << _i;
    struct prefetch *prefetch = start(window, 1);
    for (size_t index = 1; index < COUNT - 100; index += index % 97 == 0 ? 50 : 1) {
        (void)take(prefetch, index);
        if (take(prefetch, index) || alive > window + 1)
            ck_abort_msg("at %zu, with %zu alive", index, (size_t)alive);
    }
    prefetch_stop(prefetch);
    ck_assert_uint_eq(alive, 0);
}
END_TEST

START_TEST(a_stuck_thread_does_not_hold_up_the_taker)
{
    is_stuck = true;
    struct prefetch *prefetch = start(4, 1);
    ck_assert(!take(prefetch, 1));
    ck_assert_uint_eq(started, 4);
    ck_assert(take(prefetch, 2) && take(prefetch, 4));
    ck_assert(!take(prefetch, 3) && !take(prefetch, 5) && !take(prefetch, COUNT));
    is_stuck = false;
    prefetch_stop(prefetch);
    ck_assert_uint_eq(alive, 0);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("prefetch");
    TCase *cases = tcase_create("prefetch");
    tcase_add_loop_test(cases, each_result_is_given_once_or_dropped, 0, 6);
    tcase_add_test(cases, a_stuck_thread_does_not_hold_up_the_taker);
    suite_add_tcase(suite, cases);
    return suite;
}
