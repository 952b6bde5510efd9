/* The role of a connection that asks one question or gives one command. */
#pragma once

#include "daemon/connection.h"

bool operator_ask_status(struct connection *connection);
bool operator_steer(struct connection *connection, struct scanner body, struct error *error);
/* Whether the connection is an operator's that waits for its answer. */
bool operator_is_waiting(const struct connection *connection);
