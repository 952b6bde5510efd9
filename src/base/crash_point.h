/* Names a moment between two steps that a crash could separate. Only a build with
 * STEPRELAY_CRASH_POINTS has the function, which the fault tests supply. */
#pragma once

#ifdef STEPRELAY_CRASH_POINTS
void crash_point(const char *name);
#else
#define crash_point(name) ((void)0)
#endif
