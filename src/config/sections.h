/* The parts of loading. What they fill is freed with the config, also after a failure. */
#pragma once

#include "config/config.h"
#include "config/field.h"

#define QUOTA_MIN_BYTES (64 * KIB)

bool streams_read(struct field streams, struct config *config, struct error *error);
bool kafka_section_read(const struct field *sink, struct kafka_config *kafka, struct error *error);
/* No two sinks may write to one place, and none into the journal. */
bool destinations_check(struct field streams, const struct config *config, struct error *error);

/* Reads to the end, or until `content` holds more than `max_bytes`. It sets errno on failure. */
bool read_bounded(const char *path, int flags, size_t max_bytes, struct bytes *content);

/* The path or the topic, and its key. */
const char *sink_target(const struct sink_config *sink);
const char *sink_target_key(const struct sink_config *sink);
/* Replaces {stream} in an allocated text, which may be NULL. */
void placeholder_fill_in(char **template, const char *stream);
void sink_config_fill_in(struct sink_config *sink, const char *stream);
void stream_config_clear(struct stream_config *stream);
/* Whether `path` is `folder` or lies below it. */
bool path_is_within(const char *path, const char *folder);
