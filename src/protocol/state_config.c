#include "protocol/state_config.h"

#include <inttypes.h>
#include <string.h>

#define DIGITS "0123456789"

enum {
    MAX_DEPTH = 30,
    MAX_DIGITS = 4300 /* Python reads no longer an int */
};

/* Each moves `*at` past what it names, or else returns false with `*at` on the fault. */

static bool skip_one_of(const char **at, const char *letters)
{
    bool found = **at && strchr(letters, **at);
    *at += found;
    return found;
}

static bool skip_word(const char **at, const char *word)
{
    bool found = strncmp(*at, word, strlen(word)) == 0;
    *at += found ? strlen(word) : 0;
    return found;
}

static void skip_space(const char **at)
{
    *at += strspn(*at, " \t\r\n");
}

static bool skip_mark(const char **at, const char *mark)
{
    skip_space(at);
    return skip_one_of(at, mark);
}

static bool skip_digits(const char **at)
{
    size_t count = strspn(*at, DIGITS);
    *at += count < MAX_DIGITS ? count : MAX_DIGITS;
    return count > 0;
}

static bool skip_number(const char **at)
{
    skip_one_of(at, "-");
    if ((!skip_one_of(at, "0") && !skip_digits(at)) || (skip_one_of(at, ".") && !skip_digits(at)))
        return false;
    if (!skip_one_of(at, "eE"))
        return true;
    skip_one_of(at, "+-");
    return skip_digits(at);
}

static bool skip_escape(const char **at)
{
    if (!skip_one_of(at, "u"))
        return skip_one_of(at, "\"\\/bfnrt");
    for (int i = 0; i < 4; i++)
        if (!skip_one_of(at, DIGITS "abcdefABCDEF"))
            return false;
    return true;
}

static bool skip_string(const char **at)
{
    if (!skip_mark(at, "\""))
        return false;
    while (**at != '"')
        if ((uint8_t) * *at < ' ' || (*(*at)++ == '\\' && !skip_escape(at)))
            return false;
    ++*at;
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): at most MAX_DEPTH deep */
static bool skip_value(const char **at, int depth)
{
    skip_space(at);
    if (**at == '"')
        return skip_string(at);
    bool is_object = **at == '{';
    if (!is_object && **at != '[')
        return skip_word(at, "true") || skip_word(at, "false") || skip_word(at, "null") ||
               skip_number(at);
    if (depth == MAX_DEPTH)
        return false;
    const char *closer = is_object ? "}" : "]";
    ++*at;
    if (skip_mark(at, closer))
        return true;
    do {
        if ((is_object && !(skip_string(at) && skip_mark(at, ":"))) || !skip_value(at, depth + 1))
            return false;
    } while (skip_mark(at, ","));
    return skip_mark(at, closer);
}

bool state_config_check(const struct update *update, struct error *error)
{
    if (update->kind != KIND_STATE)
        return true;
    const char *config = update->config ? update->config : "";
    const char *at = config;
    skip_space(&at);
    if (*at == '{' && skip_value(&at, 0)) {
        skip_space(&at);
        if (!*at)
            return true;
    }
    return failure(error, ERROR_INVALID,
                   "state step %" PRId64 ": the config is not a JSON object, from offset %td on; "
                   "give strict JSON without NaN, nested at most %d deep",
                   update->step, at - config, MAX_DEPTH);
}
