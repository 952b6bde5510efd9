/* The functions of steprelay._native for evaluation and best checkpoints. */
#pragma once

#include "python/handle.h"

bool evaluation_add_functions(PyObject *module);
