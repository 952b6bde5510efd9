#include "client/gather.h"

#include <inttypes.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/bytes.h"

/* A payload this large would push the trainer's own data out of the cache. */
#define STREAMING_BYTES MIB

/* An array as runs of contiguous bytes, with the axes that step from run to run. */
struct layout {
    size_t run_bytes;
    uint32_t dimensions;
    const uint64_t *shape;
    const ptrdiff_t *strides;
};

/* Writes past the cache. The trainer never reads the buffer, and an ordinary store would first
 * fetch each line that it is about to overwrite. */
static void copy_streaming(uint8_t *out, const uint8_t *in, size_t size)
{
    size_t done = 0;
#ifdef __SSE2__
    enum {
        LINE = 64
    };
    done = min_u64(-(uintptr_t)out % LINE, size);
    memcpy(out, in, done);
    for (; size - done >= LINE; done += LINE) {
        const __m128i *from = (const void *)(in + done);
        __m128i *to = (void *)(out + done);
        _mm_stream_si128(to, _mm_loadu_si128(from));
        _mm_stream_si128(to + 1, _mm_loadu_si128(from + 1));
        _mm_stream_si128(to + 2, _mm_loadu_si128(from + 2));
        _mm_stream_si128(to + 3, _mm_loadu_si128(from + 3));
    }
    _mm_sfence(); /* before the daemon hears of it */
#endif
    memcpy(out + done, in + done, size - done);
}

static inline void copy_runs(uint8_t *out, const uint8_t *in, uint64_t count, ptrdiff_t stride,
                             size_t run_bytes)
{
    for (uint64_t i = 0; i < count; i++)
        memcpy(out + i * run_bytes, in + (ptrdiff_t)i * stride, run_bytes);
}

static void copy_last_axis(uint8_t *out, const uint8_t *in, const struct layout *layout)
{
    uint64_t count = layout->shape[layout->dimensions - 1];
    ptrdiff_t stride = layout->strides[layout->dimensions - 1];
    /* With a constant size, memcpy becomes a single move. */
    switch (layout->run_bytes) {
    case 2:
        copy_runs(out, in, count, stride, 2);
        break;
    case 4:
        copy_runs(out, in, count, stride, 4);
        break;
    case 8:
        copy_runs(out, in, count, stride, 8);
        break;
    default:
        copy_runs(out, in, count, stride, layout->run_bytes);
    }
}

static void copy_array(uint8_t *out, uint64_t size, const uint8_t *in, struct layout layout,
                       bool streaming)
{
    if (size == 0)
        return;
    while (layout.strides && layout.dimensions > 0) {
        uint32_t last = layout.dimensions - 1;
        if (layout.shape[last] > 1 && layout.strides[last] != (ptrdiff_t)layout.run_bytes)
            break;
        layout.run_bytes *= layout.shape[last];
        layout.dimensions--;
    }
    if (!layout.strides || layout.dimensions == 0) {
        if (streaming && size >= 4 * KIB)
            copy_streaming(out, in, size);
        else
            memcpy(out, in, size);
        return;
    }

    uint32_t last = layout.dimensions - 1;
    uint64_t line_bytes = layout.run_bytes * layout.shape[last];
    uint64_t index[ENTRY_MAX_DIMENSIONS] = {0};
    for (uint64_t done = 0; done < size; done += line_bytes) {
        copy_last_axis(out + done, in, &layout);
        for (uint32_t axis = last; axis-- > 0;) {
            if (++index[axis] < layout.shape[axis]) {
                in += layout.strides[axis];
                break;
            }
            index[axis] = 0;
            in -= layout.strides[axis] * (ptrdiff_t)(layout.shape[axis] - 1);
        }
    }
}

static bool copy_shifted_keys(uint8_t *out, const struct entry *entry, const struct source *source,
                              struct error *error)
{
    size_t size = type_size(entry->key_type);
    ptrdiff_t stride = source->key_strides ? source->key_strides[0] : (ptrdiff_t)size;
    for (uint64_t row = 0; row < entry->shape[0]; row++) {
        const uint8_t *in = (const uint8_t *)source->keys + (ptrdiff_t)row * stride;
        int64_t key;
        bool overflow;
        if (size == sizeof key) {
            int64_t sum;
            memcpy(&key, in, sizeof key);
            overflow = __builtin_add_overflow(key, source->key_offset, &sum);
            memcpy(out + row * size, &sum, sizeof sum);
        } else {
            int32_t narrow;
            memcpy(&narrow, in, sizeof narrow);
            key = narrow;
            overflow = __builtin_add_overflow(key, source->key_offset, &narrow);
            memcpy(out + row * size, &narrow, sizeof narrow);
        }
        if (overflow)
            return failure(error, ERROR_INVALID,
                           "key %" PRId64 " plus key_offset %" PRId64 " overflows %s; correct the "
                           "offset%s",
                           key, source->key_offset, type_name(entry->key_type),
                           size == sizeof key ? "" : ", or use int64 keys");
    }
    return true;
}

uint8_t *gather_pad(uint8_t *array, uint64_t size)
{
    uint64_t padded = round_up(size, PAYLOAD_ALIGNMENT);
    memset(array + size, 0, padded - size);
    return array + padded;
}

bool gather_payload(const struct update *update, const struct source *sources, uint8_t *payload,
                    struct error *error)
{
    bool streaming = update_payload_bytes(update) >= STREAMING_BYTES;
    for (uint32_t i = 0; i < update->entry_count; i++) {
        const struct entry *entry = &update->entries[i];
        const struct source *source = &sources[i];

        uint64_t size = entry_keys_bytes(entry);
        struct layout keys = {type_size(entry->key_type), 1, entry->shape, source->key_strides};
        if (source->key_offset == 0) {
            copy_array(payload, size, source->keys, keys, streaming);
        } else if (!copy_shifted_keys(payload, entry, source, error)) {
            entry_add_context(update, entry, error);
            return false;
        }
        payload = gather_pad(payload, size);

        size = entry_values_bytes(entry);
        struct layout values = {type_size(entry->value_type), entry->dimensions, entry->shape,
                                source->value_strides};
        copy_array(payload, size, source->values, values, streaming);
        payload = gather_pad(payload, size);
    }
    return true;
}
