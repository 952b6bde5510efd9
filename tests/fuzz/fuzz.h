/* What the libFuzzer targets share. Each runs in a scratch folder, where it first writes its seeds
 * to corpus/. */
#pragma once

#include "base/bytes.h"
#include "update/update.h"

/* Each target defines these two. */
void fuzz_make_seeds(void);
void fuzz_input(const uint8_t *data, size_t size);

void seed_add(const void *data, size_t size);
/* Also empties it. */
void seed_add_bytes(struct bytes *seed);
/* Small, valid and with their arrays attached. `kind` is dense or sparse. */
struct update seed_update(enum update_kind kind, int64_t step);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *condition, const char *file, int line);
/* Every error must be fit for a log, a status report and a REFUSED message. */
void require_clear_error(const struct error *error);
/* Reads every byte of the arrays, for the sanitizer to see. */
void touch_arrays(const struct update *update);
