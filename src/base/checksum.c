#include "base/checksum.h"

#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h> /* picks AVX2 or AVX-512 at run time */
#endif

#include "base/alloc.h"

uint64_t checksum_of(const void *data, size_t size, uint64_t seed)
{
    return XXH3_64bits_withSeed(data, size, seed);
}

struct checksum *checksum_create(void)
{
    struct checksum *checksum = alloc_checked(XXH3_createState());
    checksum_reset(checksum);
    return checksum;
}

void checksum_reset(struct checksum *checksum)
{
    XXH3_64bits_reset((XXH3_state_t *)checksum);
}

void checksum_add(struct checksum *checksum, const void *data, size_t size)
{
    XXH3_64bits_update((XXH3_state_t *)checksum, data, size);
}

uint64_t checksum_value(const struct checksum *checksum)
{
    return XXH3_64bits_digest((const XXH3_state_t *)checksum);
}

void checksum_destroy(struct checksum *checksum)
{
    XXH3_freeState((XXH3_state_t *)checksum);
}
