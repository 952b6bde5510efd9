#include <string.h>

#include "base/text.h"
#include "samples.h"
#include "suite.h"

static struct error error;

START_TEST(only_well_formed_utf8_passes)
{
    static const char *const bad[] = {"\xff",
                                      "a\x80",
                                      "\xc3",
                                      "\xc0\xaf",
                                      "\xe2\x82",
                                      "\xed\xa0\x80",
                                      "\xf4\x90\x80\x80",
                                      "\xf8\x88\x80\x80\x80"};
    char long_text[2002] = "";
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        ck_assert_msg(!text_is_utf8(bad[i]), "case %zu", i);
    ck_assert(text_is_utf8("") && text_is_utf8("aé€😀"));
    for (size_t at = 0; at < 2000; at += 2)
        text_copy(long_text + at, sizeof long_text - at, "é");
    ck_assert(text_is_utf8(long_text));
    long_text[2000] = '\x80';
    ck_assert(!text_is_utf8(long_text));
}
END_TEST

START_TEST(text_is_cut_between_characters)
{
    static const char text[] = "aé€😀z😀€é";
    char out[sizeof text];
    for (size_t size = 1; size <= sizeof text; size++) {
        ck_assert_int_eq(text_copy(out, size, text), size == sizeof text);
        ck_assert(text_is_utf8(out) && text_after(text, out));
        ck_assert_uint_ge(strlen(out) + 5, size);
    }
}
END_TEST

START_TEST(an_error_stays_utf8_however_it_grows)
{
    error_set(&error, ERROR_INVALID, "%s", "%n");
    ck_assert_str_eq(error.text, "%n");
    for (int i = 0; i < 300; i++) {
        error_add_context(&error, "😀");
        error_add_remedy(&error, "€");
        ck_assert(text_is_utf8(error.text));
    }
}
END_TEST

START_TEST(names_are_plain_in_paths_topics_and_labels)
{
    static const char *const bad[] = {"",    ".",   "..", ".a", "-a",       "a/b", "a b", "a\n",
                                      "a\"", "a\\", "%s", "*",  "{stream}", "é",   "\xff"};
    char longest[NAME_MAX_BYTES + 2] = "";
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        ck_assert_msg(!name_check("sink", bad[i], &error), "%s", bad[i]);
        expect_error(&error, ERROR_INVALID, "sink name");
        ck_assert(text_is_utf8(error.text));
    }
    ck_assert(name_check("sink", "_Ctr-v1.2", &error));
    ck_assert(name_check("sink", memset(longest, 'a', NAME_MAX_BYTES), &error));
    ck_assert(!name_check("sink", memset(longest, 'a', NAME_MAX_BYTES + 1), &error));
}
END_TEST

static bool scans(const char *encoded, size_t size)
{
    char out[4];
    struct scanner in = scanner_over(encoded, size);
    scan_text(&in, out, sizeof out);
    return !in.failed;
}

START_TEST(text_from_the_wire_must_fit_and_hold_no_nul)
{
    ck_assert(scans("\3\0xyz", 5));
    ck_assert(!scans("\3\0xyz", 4));
    ck_assert(!scans("\4\0wxyz", 6));
    ck_assert(!scans("\3\0x\0z", 5));
    ck_assert(!scans("\3\0x\377z", 5));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("text");
    TCase *tests = tcase_create("text");
    tcase_add_test(tests, only_well_formed_utf8_passes);
    tcase_add_test(tests, text_is_cut_between_characters);
    tcase_add_test(tests, an_error_stays_utf8_however_it_grows);
    tcase_add_test(tests, names_are_plain_in_paths_topics_and_labels);
    tcase_add_test(tests, text_from_the_wire_must_fit_and_hold_no_nul);
    suite_add_tcase(suite, tests);
    return suite;
}
