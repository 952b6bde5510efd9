#pragma once

#define STEPRELAY_RELEASE "0.1.0"
