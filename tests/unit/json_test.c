#include "base/floats.h"
#include "base/random.h"
#include "check.h"
#include "format/json.h"

#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static tki_env state, *const env = &state;

static tki_json parse(const char *text) {
    tki_env_init(env, (tk_allocator){0});
    return tki_json_parse(env, "a.json", text, (int64_t)strlen(text));
}

static bool same_bits(double a, double b) {
    uint64_t bits[2];
    memcpy(&bits[0], &a, 8);
    memcpy(&bits[1], &b, 8);
    return bits[0] == bits[1];
}

static void check_spelling(double number, const char *want) {
    tki_text text = {0};
    tki_env_init(env, (tk_allocator){0});
    tki_text_number(env, &text, number);
    CHECKF(!strcmp(text.bytes, want), "%s, not %s", text.bytes, want);
    tki_text_close(env, &text);
}

static const char config[] = "\xEF\xBB\xBF{\r\n"
                             "  \"nested\": {\"n_layer\": [1, {\"]\": \"}\\\",\\\\\"}], \"\": {}},\r\n"
                             "  \"n_l\\u0061yer\" : 12, \"eps\": 1e-05, \"tied\": true, \"off\": false,\r\n"
                             "  \"inner\": null, \"name\": \"gpt2\", \"ids\": [ 3 , -4,5.0,6e1 ], \"none\": [ ]\r\n"
                             "}";

TEST(a_config_is_read_by_key) {
    tki_json root = parse(config);
    CHECK(tki_json_integer(tki_json_get(root, "n_layer")) == 12);
    CHECK(tki_json_double(tki_json_get(root, "eps")) == 1e-5);
    CHECK(tki_json_bool(tki_json_get(root, "tied")) && !tki_json_bool(tki_json_get(root, "off")));
    CHECK(tki_json_get(root, "inner").kind == TKI_JSON_NULL && tki_json_get(root, "n_lay").kind == TKI_JSON_ABSENT);
    CHECK(!tki_json_given(tki_json_get(tki_json_get(root, "inner"), "deeper")));
    tki_json name = tki_json_get(root, "name"), id = tki_json_first(tki_json_get(root, "ids"));
    CHECK(tki_json_is(name, "gpt2") && !tki_json_is(name, "gpt") && !tki_json_is(name, "gpt22"));
    const int64_t ids[] = {3, -4, 5, 60};
    for (int i = 0; i < 4; i++) CHECK(tki_json_take_integer(&id) == ids[i]);
    CHECK(!id.kind && !tki_json_first(tki_json_get(root, "none")).kind);
    int members = 0;
    for (tki_json member = tki_json_first(root); member.kind; tki_json_next(&member)) members++;
    CHECK(members == 9 && !env->failed);
}

TEST(wrong_values_are_named_with_their_place) {
    tki_json root = parse(config);
    tki_json_integer(tki_json_get(root, "eps"));
    CHECK_ERROR(env, "a.json, line 3, column 31: expected a whole number in \"eps\", found 1e-05");
    tki_json_integer(tki_json_get(root, "width"));
    CHECK_ERROR(env, "a.json, line 1, column 1: \"width\" is missing");
    tki_json_double(tki_json_get(root, "name"));
    CHECK_ERROR(env, "expected a number in \"name\", found a string");
    tki_json_bool(tki_json_get(root, "inner"));
    CHECK_ERROR(env, "expected true or false in \"inner\", found null");
    CHECK(!tki_json_first(tki_json_get(root, "tied")).kind);
    CHECK_ERROR(env, "expected an array in \"tied\", found a boolean");
    tki_json_get(parse("[]"), "key");
    CHECK_ERROR(env, "expected an object, found an array");
    tki_json_get(parse("{\"\xC3\xA9\":1,\"\\u00e9\":2}"), "\xC3\xA9");
    CHECK_ERROR(env, "column 8", "is there twice");
    CHECK(tki_json_integer(parse("-999999999999999999")) == -999999999999999999LL);
    tki_json_integer(parse("18446744073709551617"));
    CHECK_ERROR(env, "expected a smaller number, found 18446744073709551617");
    tki_json_double(parse("1e99999999999999999999999"));
    CHECK_ERROR(env, "a number that fits a double");
    CHECK(!tki_json_string(parse("\"a\\u0000b\"")));
    CHECK_ERROR(env, "holds a NUL");
}

TEST(invalid_json_is_refused) {
    const char *const cases[][2] = {
        {"", "column 1: invalid JSON: expected a value, found nothing more"},
        {"[1,]", "column 4: invalid JSON: expected a value, found ']'"},
        {"{\n\"a\":1,\n}", "line 3, column 1: invalid JSON: expected a key in double quotes, found '}'"},
        {"{'a':1}", "a key in double quotes"},
        {"{\"a\" 1}", "expected ':'"},
        {"[1 2]", "expected ',' or ']'"},
        {"[0, 01, 2]", "column 6: invalid JSON: expected ',' or ']'"},
        {"[1,,2]", "expected a value"},
        {"[1}", "expected ',' or ']'"},
        {"{\"a\":01}", "expected ',' or '}'"},
        {"{} {}", "expected nothing after the value"},
        {"-", "expected a digit"},
        {"1e+", "expected a digit"},
        {".", "expected a digit"},
        {"+1", "expected a value"},
        {"nan", "expected a value"},
        {"TRUE", "expected a value"},
        {"\"a\tb\"", "closing quote, found byte 0x09"},
        {"\"\\x\"", "expected an escape"},
        {"\"\\u12g4\"", "expected an escape"},
        {"\"caf\xE9\"", "expected UTF-8, found byte 0xE9"},
        {"\"\xC0\x80\"", "expected UTF-8"},
        {"\"\xED\xA0\x80\"", "expected UTF-8"},
        {"\"\xF4\x90\x80\x80\"", "expected UTF-8"},
        {"\xFF\xFE{", "a.json: is UTF-16"},
        {"version https://git-lfs.github.com/spec/v1\n", "a.json: is a Git LFS pointer"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        CHECKF(!parse(cases[i][0]).kind, "accepted: %s", cases[i][0]);
        CHECK_ERROR(env, cases[i][1]);
    }
    tki_json_parse(env, "a.json", "{\0}\0", 4);
    CHECK_ERROR(env, "is UTF-16");
}

TEST(json_nesting_is_limited) {
    char text[2 * TKI_JSON_MOST_DEPTH + 3] = "";
    memset(text, '[', TKI_JSON_MOST_DEPTH + 1);
    memset(text + TKI_JSON_MOST_DEPTH + 1, ']', TKI_JSON_MOST_DEPTH);
    CHECK(parse(text + 1).kind == TKI_JSON_ARRAY);
    parse(text);
    CHECK_ERROR(env, "column 129", "at most 128 levels");
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void visit(tki_json value) {
    if (value.kind == TKI_JSON_STRING) tki_free(env, tki_json_string(value));
    if (value.kind == TKI_JSON_NUMBER) tki_json_double(value);
    if (value.kind < TKI_JSON_ARRAY) return;
    for (tki_json item = tki_json_first(value); item.kind; tki_json_next(&item)) {
        visit(tki_json_key(item));
        visit(item);
    }
}

/* Each copy has its exact size, so that a sanitizer sees a read past it. */
TEST(cut_or_changed_json_stays_in_bounds) {
    const char alphabet[] = "{}[]\",:\\u0 -.e\n\xC3\0";
    const size_t whole = sizeof config - 1;
    for (size_t round = 1; round < 5000; round++) {
        size_t size = round < whole ? round : whole;
        char *copy = memcpy(malloc(size), config, size);
        if (size == whole) copy[tki_key_at(1, round) % size] = alphabet[tki_key_at(2, round) % sizeof alphabet];
        tki_env_init(env, (tk_allocator){0});
        visit(tki_json_parse(env, "a.json", copy, (int64_t)size));
        if (size < whole) CHECK_ERROR(env, "a.json, line");
        free(copy);
    }
}

TEST(json_strings_are_decoded_and_escaped) {
    char *string = tki_json_string(parse("\"\\\"\\\\\\/\\b\\f\\n\\r\\t\\u00e9\\u20AC\\ud83d\\ude00\\ud83d!\""));
    CHECK(!strcmp(string, "\"\\/\b\f\n\r\t\xC3\xA9\xE2\x82\xAC\xF0\x9F\x98\x80\xEF\xBF\xBD!"));
    tki_text text = {0};
    tki_text_string(env, &text, string);
    CHECK(tki_json_is(parse(text.bytes), string));
    tki_free(env, string);
    text.size = 0;
    tki_text_string(env, &text, "a\"\x1B\xFF\xC3\xA9");
    CHECK(!strcmp(text.bytes, "\"a\\\"\\u001b\\ufffd\xC3\xA9\""));
    for (int pair = 1; pair < 65536; pair += 7) {
        text.size = 0;
        tki_text_string(env, &text, (char[]){(char)(pair >> 8), (char)pair, 0});
        CHECK(parse(text.bytes).kind == TKI_JSON_STRING);
    }
    tki_text_close(env, &text);
}

TEST(json_doubles_are_correctly_rounded) {
    const char *const cases[] = {"0",
                                 "-0.0",
                                 "0.001",
                                 "1.5e-4",
                                 "123.456E+2",
                                 "9007199254740993",
                                 "1e23",
                                 "1e-999",
                                 "0e999",
                                 "2.2250738585072011e-308",
                                 "1.7976931348623157e308",
                                 "4.9e-324"};
    for (int i = 0; i < TKI_COUNT(cases); i++)
        CHECKF(same_bits(tki_json_double(parse(cases[i])), strtod(cases[i], NULL)), "%s", cases[i]);
    char text[2100];
    snprintf(text, sizeof text, "9007199254740993.%02000d", 0); /* a tie, which the 2017th digit breaks */
    CHECK(tki_json_double(parse(text)) == 9007199254740992.0);
    snprintf(text, sizeof text, "9007199254740993.%02000d1", 0);
    CHECK(tki_json_double(parse(text)) == 9007199254740994.0);
    snprintf(text, sizeof text, "0.%02000d25e2001", 0);
    CHECK(tki_json_double(parse(text)) == 2.5);
}

TEST(json_numbers_are_written_short_and_read_back) {
    check_spelling(0.1, "0.1");
    check_spelling(0, "0.0");
    check_spelling(-200, "-200.0");
    check_spelling(1e-4, "0.0001");
    check_spelling(1e-5, "1e-05");
    check_spelling(1.5e16, "1.5e+16");
    check_spelling(0.30000000000000004, "0.30000000000000004");
    check_spelling(tki_nan(), "null");
    tki_text text = {0};
    for (uint64_t i = 0; i < 3000; i++) {
        double number = ldexp(tki_uniform(3, i) - 0.5, (int)(i % 2 ? i % 120 : i % 1900) - (i % 2 ? 60 : 950));
        text.size = 0;
        tki_text_number(env, &text, number);
        CHECKF(same_bits(tki_json_double(parse(text.bytes)), number), "%s for %.17g", text.bytes, number);
    }
    tki_text_close(env, &text);
}

TEST(json_numbers_ignore_a_german_locale) {
    if (!setlocale(LC_NUMERIC, "de_DE.UTF-8")) {
        test_skip("needs a German locale: localedef -i de_DE -f UTF-8 de_DE.UTF-8");
        return;
    }
    CHECK(!strcmp(localeconv()->decimal_point, ","));
    CHECK(tki_json_double(parse("0.001")) == 0.001 && tki_json_double(parse("1.5e-4")) == 1.5e-4);
    check_spelling(0.001, "0.001");
    check_spelling(1.5e-4, "0.00015");
    check_spelling(-1.5e-7, "-1.5e-07");
    setlocale(LC_NUMERIC, "C");
}

static void write_and_read_json(tk_context *tk) {
    if (!tk) return;
    tki_text text = {0};
    tki_text_add(&tk->env, &text, "{\"number\": ");
    tki_text_number(&tk->env, &text, 0.25);
    tki_text_add(&tk->env, &text, ", \"string\": ");
    tki_text_string(&tk->env, &text, "long enough to make the text grow again");
    tki_text_add(&tk->env, &text, "}");
    tki_json root = tki_json_parse(&tk->env, "a.json", text.bytes, text.size);
    tki_free(&tk->env, tki_json_string(tki_json_get(root, "string")));
    CHECK(tki_json_double(tki_json_get(root, "number")) == (tk_ok(tk) ? 0.25 : 0));
    tki_text_close(&tk->env, &text);
}

TEST(json_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, write_and_read_json);
}
