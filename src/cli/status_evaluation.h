#pragma once

#include <json-c/json.h>

/* The latest results, the open evaluations and the best checkpoints, if the stream has any. */
void status_evaluation_print(const char *name, struct json_object *stream);
