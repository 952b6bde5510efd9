/* The distinct keys of several tables. Its memory follows their number, not how often they came. */
#pragma once

#include "update/key_sort.h"

struct key_table {
    int64_t id;
    /* Of its newest entry, which is what a trainer pushes; int64 if some key does not fit that. */
    enum element_type key_type;
    void *keys; /* rising, in the machine's byte order */
    size_t count;
};

/* By rising id. None is empty. */
struct key_tables {
    struct key_table *items;
    size_t count;
};

struct key_set;

struct key_set *key_set_create(void);
/* The keys of its rows and of its deletes, which are in memory. `run` tells which is newest. */
bool key_set_add(struct key_set *set, const struct update *update, uint64_t run,
                 struct error *error);
/* Only key_set_free may follow. Free the tables also after a failure. */
bool key_set_finish(struct key_set *set, struct key_tables *tables, struct error *error);
void key_set_free(struct key_set *set);
void key_tables_free(struct key_tables *tables);
