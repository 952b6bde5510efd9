/* JSON text that is too large to hold as one json-c tree, which takes up to 3 KiB for an object.
 * It is written and read one member at a time. No I/O, any thread. */
#pragma once

#include "base/bytes.h"
#include "base/json.h"

void json_put_raw(struct bytes *out, const char *text);
void json_put_number(struct bytes *out, uint64_t number);
void json_put_string(struct bytes *out, const char *text);

/* Goes through untrusted text. A failure sticks. */
struct json_walk {
    json_tokener *tokener;
    const char *at;
    const char *end;
    json_object *key;
    bool is_first;
    bool failed;
};

void json_walk_begin(struct json_walk *walk, const char *text, size_t size);
/* Whether all of the text was walked, and was well formed. */
bool json_walk_end(struct json_walk *walk);

/* Goes into the object or array that comes next: `opener` is '{' or '['. */
void json_walk_enter(struct json_walk *walk, char opener);
/* Goes into the object that comes next, and gives its members before `mark`, such as `,"key":`, for
 * the caller to put. That takes one call of json-c, which is dear. Without the mark it gives none.
 */
json_object *json_walk_enter_at(struct json_walk *walk, const char *mark);
/* Both come before each value, and leave the object or array at its end. The key is NULL there,
 * and else valid until the next key. */
const char *json_walk_key(struct json_walk *walk);
bool json_walk_element(struct json_walk *walk);
/* The next value, for the caller to put. Only a string may be longer than 16 KiB. */
json_object *json_walk_value(struct json_walk *walk);
/* Passes over the next array, and checks only that it is not cut short. */
void json_walk_skip_array(struct json_walk *walk);

/* Takes fields from parsed values. The first that is missing or wrong sticks, so a decoder checks
 * once at the end. */
struct json_fields {
    const char *bad_key;
};

void json_reject(struct json_fields *fields, const char *key);
bool json_has(json_object *object, const char *key);
json_object *json_get(struct json_fields *fields, json_object *object, const char *key,
                      json_type type);
const char *json_get_text(struct json_fields *fields, json_object *object, const char *key);
uint64_t json_get_count(struct json_fields *fields, json_object *object, const char *key);
uint32_t json_get_u32(struct json_fields *fields, json_object *object, const char *key);
/* An array of at most `room` counts. Returns how many it has. */
uint32_t json_get_counts(struct json_fields *fields, json_object *object, const char *key,
                         uint64_t *counts, uint32_t room);
