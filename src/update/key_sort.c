#include "update/key_sort.h"

enum {
    KEY_DIGITS = 8,
    DIGITS = KEY_DIGITS + 4,
    RADIX = 256
};

static unsigned digit_of(uint64_t key, uint32_t table, unsigned digit)
{
    return (digit < KEY_DIGITS ? key >> 8 * digit : table >> 8 * (digit - KEY_DIGITS)) % RADIX;
}

static unsigned rank_of(const struct table_key *item, unsigned digit)
{
    return digit_of((uint64_t)item->key ^ UINT64_C(1) << 63, item->table, digit);
}

static void sort_by_digit(const struct table_key *from, struct table_key *to, size_t count,
                          unsigned digit)
{
    size_t places[RADIX] = {0};
    for (size_t i = 0; i < count; i++)
        places[rank_of(&from[i], digit)]++;
    for (size_t rank = 0, before = 0; rank < RADIX; rank++) {
        size_t here = places[rank];
        places[rank] = before;
        before += here;
    }
    for (size_t i = 0; i < count; i++)
        to[places[rank_of(&from[i], digit)]++] = from[i];
}

struct table_key *key_sort(struct table_key *keys, struct table_key *spare, size_t count)
{
    uint64_t varying_key_bits = 0;
    uint32_t varying_table_bits = 0;
    for (size_t i = 1; i < count; i++) {
        varying_key_bits |= (uint64_t)keys[i].key ^ (uint64_t)keys[0].key;
        varying_table_bits |= keys[i].table ^ keys[0].table;
    }
    for (unsigned digit = 0; digit < DIGITS; digit++) {
        if (digit_of(varying_key_bits, varying_table_bits, digit) == 0)
            continue;
        struct table_key *sorted = spare;
        sort_by_digit(keys, sorted, count, digit);
        spare = keys;
        keys = sorted;
    }
    return keys;
}
