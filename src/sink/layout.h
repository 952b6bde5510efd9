#pragma once

#include "directory/layout.h"
