/* Alibaba EasyRec's incremental-save frame. docs/formats.md has the layout. */
#pragma once

#include "format/format.h"

enum {
    EASYREC_HEADER_BYTES = 12,
    EASYREC_ENTRY_BYTES = 8
};

extern const struct format easyrec_format;
