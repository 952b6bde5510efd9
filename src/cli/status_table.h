/* The daemon's report for people: a row for each stream and sink, and the errors below them. */
#pragma once

#include <json-c/json.h>

void status_table_print(struct json_object *report);
