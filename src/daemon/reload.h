/* Reading the config: at the start, and again on SIGHUP. */
#pragma once

#include "daemon/daemon.h"

/* config_load, and each backend's own checks. It blocks. */
struct config *config_load_checked(const char *file, struct error *error);
/* Reads the file off the loop. An invalid one leaves everything as it is. */
void reload_begin(struct daemon *daemon);
