/* The folder of a stream's best checkpoints. One thread at a time may use it, and the calls block.
 *
 * The folder is the only state, and is read anew for each offer. Replacing the ranking is the one
 * commit. It lists a checkpoint's folder as a discard before the copy begins, and a displaced one
 * before that is deleted. So whoever comes after a crash knows what to delete, and nothing else is
 * ever touched. */
#pragma once

#include "eval/ranking.h"
#include "eval/replica.h"

struct keeper;

struct keeper *keeper_create(const char *stream);
void keeper_destroy(struct keeper *keeper);
/* Copies `config`. Not during an offer. */
void keeper_configure(struct keeper *keeper, const struct keep_best_config *config);
/* The ranking as it was last read or written, in its short form. The caller frees it. */
json_object *keeper_describe(const struct keeper *keeper);

/* Completes what a crash cut short, and follows a new metric or mode. It creates no folder, and
 * displaces no checkpoint. */
bool keeper_tidy(struct keeper *keeper, struct error *error);

/* `answer` comes with the run and the metrics, and gets a verdict. After VERDICT_SEND, give each
 * part until the verdict is another or a call fails, or else abandon the offer. */
bool keeper_begin(struct keeper *keeper, const struct offer *offer, struct answer *answer,
                  struct error *error);
bool keeper_take(struct keeper *keeper, const struct part *part, int fd, struct copy_watch *watch,
                 struct answer *answer, struct error *error);
void keeper_abandon(struct keeper *keeper);
