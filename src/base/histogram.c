#include "base/histogram.h"

#include "base/clock.h"

const uint64_t histogram_bounds[HISTOGRAM_BOUNDS] = {
    100,    250,    500,    1000,    2500,    5000,     10000,    25000,     50000,     100000,
    250000, 500000, SECOND, 2500000, 5000000, 10000000, 30000000, 120000000, 600000000,
};

void histogram_add(struct histogram *histogram, uint64_t duration)
{
    unsigned bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && duration > histogram_bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += duration;
}
