/* Checks between sinks. Two patterns that meet only for certain names are left to the daemon,
 * which sees those names. */
#include <fnmatch.h>
#include <string.h>

#include "base/text.h"
#include "config/sections.h"

struct place {
    const struct stream_config *stream;
    const struct sink_config *sink;
};

/* Whether some stream of the pattern makes its sink `clash` with `other`. Such a stream's name is
 * what `other` has where the pattern's sink has {stream}. */
static bool pattern_clashes(const struct config *config, struct place pattern,
                            const struct sink_config *other,
                            bool (*clash)(const struct sink_config *, const struct sink_config *),
                            char name[NAME_MAX_BYTES + 1])
{
    const char *template = sink_target(pattern.sink);
    size_t start = (size_t)(strstr(template, STREAM_PLACEHOLDER) - template);
    if (pattern.sink->kind != other->kind || strncmp(template, sink_target(other), start) != 0)
        return false;
    const char *rest = sink_target(other) + start;
    char follower = template[start + strlen(STREAM_PLACEHOLDER)];
    for (size_t length = min_u64(strcspn(rest, "/"), NAME_MAX_BYTES); length > 0; length--) {
        if (rest[length] && rest[length] != follower && follower != '{')
            continue;
        struct error ignored;
        text_format(name, NAME_MAX_BYTES + 1, "%.*s", (int)length, rest);
        if (fnmatch(pattern.stream->name, name, 0) != 0 || !name_check("stream", name, &ignored))
            continue;
        struct sink_config *sink = sink_config_copy(pattern.sink);
        sink_config_fill_in(sink, name);
        bool clashes = clash(sink, other);
        sink_config_free(sink);
        if (clashes && config_find_stream(config, name) == pattern.stream)
            return true;
    }
    return false;
}

static bool lies_within(const struct sink_config *sink, const struct sink_config *folder)
{
    return sink->kind == SINK_DIRECTORY &&
           path_is_within(sink->directory.path, folder->directory.path);
}

static bool check_journal(const struct config *config, struct place place, struct error *error)
{
    struct sink_config journal = {.kind = SINK_DIRECTORY, .directory.path = config->journal.dir};
    char name[NAME_MAX_BYTES + 1];
    if (lies_within(place.sink, &journal))
        return failure(error, ERROR_INVALID,
                       "%s is within the journal's folder %s; give the sink a folder outside it",
                       sink_target(place.sink), config->journal.dir);
    if (stream_config_is_pattern(place.stream) &&
        pattern_clashes(config, place, &journal, lies_within, name))
        return failure(error, ERROR_INVALID,
                       "a stream named \"%s\" would write into the journal's folder %s; put "
                       "{stream} in a folder of its own",
                       name, config->journal.dir);
    return true;
}

static bool check_pair(const struct config *config, struct place place, struct place earlier,
                       struct error *error)
{
    bool is_pattern = stream_config_is_pattern(place.stream);
    char name[NAME_MAX_BYTES + 1];
    if (is_pattern != stream_config_is_pattern(earlier.stream)) {
        if (!pattern_clashes(config, is_pattern ? place : earlier,
                             is_pattern ? earlier.sink : place.sink, sink_config_collides, name))
            return true;
        return failure(error, ERROR_INVALID,
                       "for a stream named \"%s\" this has the same destination as "
                       "streams.%s.sinks.%s on line %d; give each sink its own",
                       name, earlier.stream->name, earlier.sink->name, earlier.sink->line);
    }
    /* Two patterns never take the same name, so they may share a template. */
    if ((is_pattern && place.stream != earlier.stream) ||
        !sink_config_collides(place.sink, earlier.sink))
        return true;
    return failure(error, ERROR_INVALID,
                   "%s is also the destination of streams.%s.sinks.%s on line %d; give each sink "
                   "its own",
                   sink_target(place.sink), earlier.stream->name, earlier.sink->name,
                   earlier.sink->line);
}

static bool check_earlier(const struct config *config, struct place place, struct error *error)
{
    for (const struct stream_config *stream = config->streams; stream <= place.stream; stream++)
        for (size_t i = 0; i < stream->sink_count && &stream->sinks[i] != place.sink; i++)
            if (!check_pair(config, place, (struct place){stream, &stream->sinks[i]}, error))
                return false;
    return true;
}

static bool check_best(const struct config *config, const struct stream_config *stream,
                       struct error *error)
{
    const char *path = stream->keep_best.path;
    if (path_is_within(path, config->journal.dir))
        return failure(error, ERROR_INVALID,
                       "%s is within the journal's folder %s; give a folder outside it", path,
                       config->journal.dir);
    for (size_t i = 0; i < config->stream_count; i++) {
        const struct stream_config *other = &config->streams[i];
        if (other != stream && stream_config_is_pattern(stream))
            continue; /* two patterns never take the same name */
        if (other < stream && other->keep_best.path && strcmp(other->keep_best.path, path) == 0)
            return failure(error, ERROR_INVALID,
                           "%s also holds the best checkpoints of stream %s; give each its own",
                           path, other->name);
        for (size_t j = 0; j < other->sink_count; j++)
            if (other->sinks[j].kind == SINK_DIRECTORY &&
                path_is_within(path, other->sinks[j].directory.path))
                return failure(error, ERROR_INVALID,
                               "%s is within the directory of streams.%s.sinks.%s, which holds "
                               "only updates; give a folder beside it",
                               path, other->name, other->sinks[j].name);
    }
    return true;
}

bool destinations_check(struct field streams, const struct config *config, struct error *error)
{
    for (size_t i = 0; i < config->stream_count; i++) {
        struct field stream = field_member(&streams, i);
        struct field sinks = field_child(&stream, "sinks");
        struct field best = field_child(&stream, "keep_best");
        if (best.node && !check_best(config, &config->streams[i], error))
            return field_failure_in(field_child(&best, "path"), error);
        for (size_t j = 0; j < config->streams[i].sink_count; j++) {
            struct place place = {&config->streams[i], &config->streams[i].sinks[j]};
            struct field sink = field_member(&sinks, j);
            if (!check_journal(config, place, error) || !check_earlier(config, place, error))
                return field_failure_in(field_child(&sink, sink_target_key(place.sink)), error);
        }
    }
    return true;
}
