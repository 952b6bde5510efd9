/* The two checks behind `steprelay verify`. They print what they find, and change nothing. */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct findings {
    uint64_t updates;
    uint64_t bytes;
    uint64_t faults;
};

/* Both fail only if they cannot go on. `path` is one stream's journal, or a sink's directory. */
bool verify_journal(const char *path, struct findings *findings, struct error *error);
bool verify_directory(const char *path, struct findings *findings, struct error *error);

void report_fault(struct findings *findings, const char *format, ...) PRINTF_LIKE(2);
void report_note(const char *format, ...) PRINTF_LIKE(1);
void count_update(struct findings *findings, uint64_t bytes);
