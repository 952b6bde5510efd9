#include "sink/backend.h"

const struct sink_backend *sink_backend_for(enum sink_kind kind)
{
    static const struct sink_backend *const backends[SINK_KIND_COUNT] = {
        [SINK_DIRECTORY] = &directory_backend,
        [SINK_KAFKA] = &kafka_backend,
    };
    return backends[kind];
}
