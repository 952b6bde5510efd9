/* Each test_NAME.c is a program of its own: it defines test_suite, and main.c runs that. */
#pragma once

#include <check.h>

Suite *test_suite(void);
