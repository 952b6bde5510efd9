/* Little-endian fields in and out of memory. A failure sticks, so check once at the end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Starts zeroed, grows as needed and owns `data`. */
struct bytes {
    uint8_t *data;
    size_t size;
    size_t capacity;
    bool failed; /* memory ran out */
};

/* Adds `size` bytes for the caller to fill. NULL on failure. */
uint8_t *bytes_extend(struct bytes *bytes, size_t size);
void bytes_put(struct bytes *bytes, const void *data, size_t size);
void bytes_put_u8(struct bytes *bytes, uint8_t value);
void bytes_put_u16(struct bytes *bytes, uint16_t value);
void bytes_put_u32(struct bytes *bytes, uint32_t value);
void bytes_put_u64(struct bytes *bytes, uint64_t value);
void bytes_put_i64(struct bytes *bytes, int64_t value);
/* A u16 length, then the text without its terminator. */
void bytes_put_text(struct bytes *bytes, const char *text);
void bytes_drop_front(struct bytes *bytes, size_t size);
void bytes_clear(struct bytes *bytes);
void bytes_free(struct bytes *bytes);

/* Borrows the memory that it reads. Past the end it gives zeros and sets `failed`. */
struct scanner {
    const uint8_t *at;
    size_t left;
    bool failed;
};

struct scanner scanner_over(const void *data, size_t size);
/* NULL past the end. */
const uint8_t *scan_bytes(struct scanner *scanner, size_t size);
uint8_t scan_u8(struct scanner *scanner);
uint16_t scan_u16(struct scanner *scanner);
uint32_t scan_u32(struct scanner *scanner);
uint64_t scan_u64(struct scanner *scanner);
int64_t scan_i64(struct scanner *scanner);
/* Also fails on text that does not fit `out`, holds a NUL or is not UTF-8. */
void scan_text(struct scanner *scanner, char *out, size_t size);

void store_le(uint8_t *at, uint64_t value, size_t size);
uint64_t load_le(const uint8_t *at, size_t size);

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t round_up(uint64_t value, uint64_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
