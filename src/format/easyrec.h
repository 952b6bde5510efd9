/* Alibaba EasyRec's incremental-save frame. docs/formats.md has the layout. */
#pragma once

#include "format/format.h"

enum {
    EASYREC_HEADER_BYTES = 12,
    EASYREC_ENTRY_BYTES = 8
};

extern const struct format easyrec_format;

/* What the header says of an entry: a table's rows, or a tensor's elements. */
uint64_t easyrec_count(const struct entry *entry);
/* As the format's check, for the update that zero_rows_convert will make of this one. */
bool easyrec_check_with_zero_rows(const struct update *update, struct error *error);
