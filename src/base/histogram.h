/* Durations, counted in fixed buckets from 100 microseconds to 10 minutes. */
#pragma once

#include <stdint.h>

enum {
    HISTOGRAM_BOUNDS = 19
};

extern const uint64_t histogram_bounds[HISTOGRAM_BOUNDS];

struct histogram {
    uint64_t counts[HISTOGRAM_BOUNDS + 1]; /* the last is for all above the bounds */
    uint64_t sum;
};

void histogram_add(struct histogram *histogram, uint64_t duration);
