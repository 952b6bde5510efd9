#include "base/clock.h"

#include <time.h>

static uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec / 1000;
}

uint64_t clock_steady(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

uint64_t clock_wall(void)
{
    return read_clock(CLOCK_REALTIME);
}

uint64_t clock_wall_since(uint64_t then)
{
    uint64_t now = clock_wall();
    return now > then ? now - then : 0;
}

double clock_seconds(uint64_t duration)
{
    return (double)duration / (double)SECOND;
}
