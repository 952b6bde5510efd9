/* The thread that compacts a sink's directory and expires its set-aside frames, so that delivery
 * never waits for either. It starts when there first is such work. The sink's thread makes all
 * calls. */
#pragma once

#include "config/config.h"

struct housekeeper;

/* Both outlive it. */
struct housekeeper *housekeeper_create(const char *stream, const struct sink_config *config);
/* Interrupts the thread and waits for it. */
void housekeeper_destroy(struct housekeeper *keeper);

/* There may be more to fold. */
void housekeeper_note_frames(struct housekeeper *keeper);
/* Set-aside frames may be due after this long. */
void housekeeper_note_set_aside(struct housekeeper *keeper, uint64_t due_in);
