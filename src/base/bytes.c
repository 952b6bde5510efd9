#include "base/bytes.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* Arrays are copied as they lie in memory, and every format stores them little-endian. */
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "steprelay needs a little-endian host");

void store_le(uint8_t *at, uint64_t value, size_t size)
{
    memcpy(at, &value, size);
}

uint64_t load_le(const uint8_t *at, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, at, size);
    return value;
}

uint8_t *bytes_extend(struct bytes *bytes, size_t size)
{
    if (bytes->failed)
        return NULL;
    if (!bytes->data || size > bytes->capacity - bytes->size) {
        size_t capacity = max_u64(max_u64(bytes->size + size, 2 * bytes->capacity), 128);
        uint8_t *grown = realloc(bytes->data, capacity);
        if (!grown) {
            bytes->failed = true;
            return NULL;
        }
        bytes->data = grown;
        bytes->capacity = capacity;
    }
    bytes->size += size;
    return bytes->data + bytes->size - size;
}

void bytes_put(struct bytes *bytes, const void *data, size_t size)
{
    uint8_t *at = bytes_extend(bytes, size);
    if (at && size > 0)
        memcpy(at, data, size);
}

void bytes_put_u8(struct bytes *bytes, uint8_t value)
{
    bytes_put(bytes, &value, sizeof value);
}

void bytes_put_u16(struct bytes *bytes, uint16_t value)
{
    bytes_put(bytes, &value, sizeof value);
}

void bytes_put_u32(struct bytes *bytes, uint32_t value)
{
    bytes_put(bytes, &value, sizeof value);
}

void bytes_put_u64(struct bytes *bytes, uint64_t value)
{
    bytes_put(bytes, &value, sizeof value);
}

void bytes_put_i64(struct bytes *bytes, int64_t value)
{
    bytes_put(bytes, &value, sizeof value);
}

void bytes_put_text(struct bytes *bytes, const char *text)
{
    size_t length = strnlen(text, UINT16_MAX);
    bytes_put_u16(bytes, (uint16_t)length);
    bytes_put(bytes, text, length);
}

void bytes_drop_front(struct bytes *bytes, size_t size)
{
    if (size == 0)
        return;
    bytes->size -= size;
    memmove(bytes->data, bytes->data + size, bytes->size);
}

void bytes_clear(struct bytes *bytes)
{
    bytes->size = 0;
    bytes->failed = false;
}

void bytes_free(struct bytes *bytes)
{
    free(bytes->data);
    *bytes = (struct bytes){0};
}

struct scanner scanner_over(const void *data, size_t size)
{
    return (struct scanner){.at = data, .left = size};
}

const uint8_t *scan_bytes(struct scanner *scanner, size_t size)
{
    if (scanner->failed || size > scanner->left) {
        scanner->failed = true;
        return NULL;
    }
    const uint8_t *at = scanner->at;
    scanner->at += size;
    scanner->left -= size;
    return at;
}

static uint64_t scan_le(struct scanner *scanner, size_t size)
{
    const uint8_t *at = scan_bytes(scanner, size);
    return at ? load_le(at, size) : 0;
}

uint8_t scan_u8(struct scanner *scanner)
{
    return (uint8_t)scan_le(scanner, 1);
}

uint16_t scan_u16(struct scanner *scanner)
{
    return (uint16_t)scan_le(scanner, 2);
}

uint32_t scan_u32(struct scanner *scanner)
{
    return (uint32_t)scan_le(scanner, 4);
}

uint64_t scan_u64(struct scanner *scanner)
{
    return scan_le(scanner, 8);
}

int64_t scan_i64(struct scanner *scanner)
{
    return (int64_t)scan_le(scanner, 8);
}

void scan_text(struct scanner *scanner, char *out, size_t size)
{
    size_t length = scan_u16(scanner);
    const uint8_t *at = scan_bytes(scanner, length);
    if (at && length < size && !memchr(at, 0, length)) {
        memcpy(out, at, length);
        out[length] = '\0';
        if (text_is_utf8(out))
            return;
    }
    scanner->failed = true;
    out[0] = '\0';
}
