/* A recursive-descent parser. Escapes come first, then classes in brackets, then quantifiers, groups and alternatives.
 * Errors are sticky, and after one the parser sees the end of the pattern, so every loop stops. */
#include "text/regex.h"

#include <string.h>

typedef struct tki_regex_parser {
    tki_env *env;
    tki_regex *regex;
    tki_regex_source source;
    const char *at, *end;
    int depth;
    bool ignores_case;
    int last_folded;              /* the node of the character just before, if its case is ignored */
    const char *last_folded_from; /* where that character begins */
} tki_regex_parser;

static bool tki_regex_more(const tki_regex_parser *parser) { return parser->at < parser->end && !parser->env->failed; }

static bool tki_regex_sees(const tki_regex_parser *parser, const char *text) {
    const size_t size = strlen(text);
    return !parser->env->failed && (size_t)(parser->end - parser->at) >= size && memcmp(parser->at, text, size) == 0;
}

static bool tki_regex_takes(tki_regex_parser *parser, const char *text) {
    if (!tki_regex_sees(parser, text)) return false;
    parser->at += strlen(text);
    return true;
}

/* Sets an error that quotes the pattern from `from` on. */
static void tki_regex_fail(const tki_regex_parser *parser, tk_error_kind code, const char *from, const char *problem) {
    enum { TKI_QUOTED_PATTERN = 24 };
    tki_json_fail_as(parser->source.place, code, "at byte %d of the pattern, \"%.*s\": %s",
                     (int)(from - parser->source.text), (int)tki_min(parser->end - from, TKI_QUOTED_PATTERN), from,
                     problem);
}

static void tki_regex_invalid(const tki_regex_parser *parser, const char *from, const char *problem) {
    tki_regex_fail(parser, TK_ERROR_CONTENT, from, problem);
}

static void tki_regex_refuse(const tki_regex_parser *parser, const char *from, const char *problem) {
    tki_regex_fail(parser, TK_ERROR_UNSUPPORTED, from, problem);
}

static void tki_regex_descend(tki_regex_parser *parser) {
    parser->depth++;
    if (parser->depth > TKI_REGEX_MOST_DEPTH)
        tki_json_fail_as(parser->source.place, TK_ERROR_UNSUPPORTED, "the pattern is nested more than %d deep",
                         TKI_REGEX_MOST_DEPTH);
}

/* Returns the new node's place. After a failure that is 0, a spare node that may be written to. */
static int tki_regex_add(tki_regex_parser *parser, tki_regex_kind kind, int child) {
    tki_regex *regex = parser->regex;
    regex->nodes = (tki_regex_node *)tki_grow(parser->env, regex->nodes, &regex->capacity, regex->count + 1,
                                              sizeof(tki_regex_node), "a pattern");
    if (parser->env->failed) return 0;
    tki_regex_node *node = &regex->nodes[regex->count];
    node->kind = kind;
    node->last_child = child;
    node->can_be_empty = kind == TKI_REGEX_SEQUENCE || kind == TKI_REGEX_AHEAD || kind == TKI_REGEX_NOT_AHEAD;
    return (int)regex->count++;
}

/* The node takes over the set. */
static int tki_regex_add_set(tki_regex_parser *parser, tki_char_set set) {
    const int node = tki_regex_add(parser, TKI_REGEX_CHAR, 0);
    if (node) {
        parser->regex->nodes[node].set = set;
    } else {
        tki_char_set_close(parser->env, &set);
    }
    return node;
}

static void tki_regex_append(tki_regex_parser *parser, int parent, int child) {
    tki_regex_node *nodes = parser->regex->nodes;
    nodes[child].previous = nodes[parent].last_child;
    nodes[parent].last_child = child;
    if (nodes[parent].kind == TKI_REGEX_SEQUENCE) {
        nodes[parent].can_be_empty &= nodes[child].can_be_empty;
    } else {
        nodes[parent].can_be_empty |= nodes[child].can_be_empty;
    }
}

static char tki_ascii_lower(char c) { return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c); }

/* Reads a number of at most `most_digits`, or returns -1 if there is no digit. A large one is read as TKI_CHARS. */
static int32_t tki_regex_number(tki_regex_parser *parser, int base, int most_digits) {
    const char *const digits = "0123456789abcdef";
    int32_t number = -1;
    for (int i = 0; i < most_digits && tki_regex_more(parser); i++) {
        const char *digit = (const char *)memchr(digits, tki_ascii_lower(*parser->at), (size_t)base);
        if (!digit) break;
        number = (int32_t)tki_min(tki_max(number, 0) * base + (digit - digits), TKI_CHARS);
        parser->at++;
    }
    return number;
}

static int32_t tki_regex_plain_char(tki_regex_parser *parser) {
    if (!tki_regex_more(parser)) {
        tki_regex_invalid(parser, parser->at, "the pattern ends too early");
        return 0;
    }
    const tki_char next = tki_char_at(parser->at, parser->end);
    parser->at += next.size;
    return next.code;
}

/* Reads \xHH, \x{H...} or \uHHHH. Returns -1, and reads nothing, if none of them is next. */
static int32_t tki_regex_coded_char(tki_regex_parser *parser) {
    const char *from = parser->at;
    int32_t code;
    bool is_whole = true;
    if (tki_regex_takes(parser, "\\x{")) {
        code = tki_regex_number(parser, 16, 8);
        is_whole = tki_regex_takes(parser, "}");
    } else if (tki_regex_takes(parser, "\\x")) {
        code = tki_regex_number(parser, 16, 2);
        if (code >= 0x80) tki_regex_refuse(parser, from, "an escape for a byte above 7F is not implemented");
    } else if (tki_regex_takes(parser, "\\u")) {
        code = tki_regex_number(parser, 16, 4);
        is_whole = (size_t)(parser->at - from) == strlen("\\uHHHH");
    } else {
        return -1;
    }
    if (is_whole && code >= 0 && code < TKI_CHARS) return code;
    tki_regex_invalid(parser, from, "this is not the code of a character");
    return 0;
}

/* Reads one character, which may be escaped. */
static int32_t tki_regex_char(tki_regex_parser *parser) {
    const char *from = parser->at;
    const int32_t coded = tki_regex_coded_char(parser);
    if (coded >= 0) return coded;
    if (!tki_regex_takes(parser, "\\")) return tki_regex_plain_char(parser);
    const char *const names[] = {"t", "n", "r", "f", "v", "a", "e"};
    const char *const controls = "\t\n\r\f\v\a\x1B";
    for (int i = 0; i < TKI_COUNT(names); i++)
        if (tki_regex_takes(parser, names[i])) return controls[i];
    const int32_t code = tki_regex_plain_char(parser);
    const bool is_letter = (code >= 'a' && code <= 'z') || (code >= 'A' && code <= 'Z');
    if (is_letter || (code >= '0' && code <= '9')) tki_regex_refuse(parser, from, "this escape is not implemented");
    return code;
}

/* Reads what follows \p{ or \P{. As in Oniguruma, case, spaces, hyphens and underscores in a name do not matter. */
static void tki_regex_property(tki_regex_parser *parser, const char *from, tki_char_set *set) {
    const bool negated = tki_regex_takes(parser, "^");
    char name[32] = "";
    size_t size = 0;
    while (tki_regex_more(parser) && *parser->at != '}' && size < sizeof name - 1) {
        const char next = *parser->at++;
        if (next != ' ' && next != '-' && next != '_') name[size++] = tki_ascii_lower(next);
    }
    const char *const synonyms[][2] = {{"letter", "l"},        {"mark", "m"},   {"number", "n"},
                                       {"punctuation", "p"},   {"symbol", "s"}, {"separator", "z"},
                                       {"whitespace", "space"}};
    const char *wanted = name;
    for (int i = 0; i < TKI_COUNT(synonyms); i++)
        if (strcmp(name, synonyms[i][0]) == 0) wanted = synonyms[i][1];
    if (!tki_regex_takes(parser, "}") || !tki_char_set_add_named(parser->env, set, wanted))
        tki_regex_refuse(parser, from, "this property is not implemented");
    if (negated) tki_char_set_negate(parser->env, set);
}

/* Fills an empty set if an escape such as \s or \p{L} is next, and returns whether one was. */
static bool tki_regex_class_escape(tki_regex_parser *parser, tki_char_set *set, bool in_brackets) {
    tki_env *env = parser->env;
    const char *from = parser->at;
    if (tki_regex_takes(parser, "\\p{") || tki_regex_takes(parser, "\\P{")) {
        tki_regex_property(parser, from, set);
    } else if (tki_regex_takes(parser, "\\s") || tki_regex_takes(parser, "\\S")) {
        tki_char_set_add_named(env, set, "space");
    } else if (tki_regex_takes(parser, "\\d") || tki_regex_takes(parser, "\\D")) {
        tki_char_set_add_named(env, set, "nd");
    } else if (tki_regex_takes(parser, "\\w") || tki_regex_takes(parser, "\\W")) {
        tki_char_set_add_named(env, set, "regex.word");
        /* Outside brackets, Oniguruma takes Latin-1's superscripts and fractions for word characters too. */
        if (!in_brackets) tki_char_set_add_named(env, set, "regex.bareword");
    } else if (tki_regex_takes(parser, "\\h") || tki_regex_takes(parser, "\\H")) {
        tki_char_set_add_range(env, set, '0', '9');
        tki_char_set_add_range(env, set, 'A', 'F');
        tki_char_set_add_range(env, set, 'a', 'f');
    } else {
        return false;
    }
    const bool is_capital = from[1] != tki_ascii_lower(from[1]);
    if (is_capital) tki_char_set_negate(env, set);
    return true;
}

/* Reads a character or a range in brackets. A hyphen that cannot make a range stands for itself. */
static void tki_regex_range(tki_regex_parser *parser, tki_char_set *set) {
    const char *from = parser->at;
    const int32_t first = tki_regex_char(parser);
    int32_t last = first;
    if (!tki_regex_sees(parser, "-]") && !tki_regex_sees(parser, "-&&") && tki_regex_takes(parser, "-")) {
        if (tki_regex_sees(parser, "[")) tki_regex_refuse(parser, from, "a range up to a class is not implemented");
        last = tki_regex_char(parser);
    }
    if (last < first) tki_regex_invalid(parser, from, "the range ends before it begins");
    tki_char_set_add_range(parser->env, set, first, last);
}

static bool tki_regex_brackets(tki_regex_parser *parser, tki_char_set *set);

/* Reads the members of a class up to its end or the next &&. A ] that comes first is a member. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static void tki_regex_members(tki_regex_parser *parser, tki_char_set *set, bool is_first) {
    if (tki_regex_sees(parser, "&&") || (!is_first && tki_regex_sees(parser, "]")))
        tki_regex_refuse(parser, parser->at, "&& with nothing on one side is not implemented");
    do {
        tki_char_set member = TK_ZERO;
        if (tki_regex_sees(parser, "[:")) {
            tki_regex_refuse(parser, parser->at, "a POSIX class is not implemented");
        } else if (tki_regex_sees(parser, "[")) {
            if (tki_regex_brackets(parser, &member)) tki_char_set_negate(parser->env, &member);
        } else if (!tki_regex_class_escape(parser, &member, true)) {
            tki_regex_range(parser, &member);
        }
        tki_char_set_unite(parser->env, set, member);
        tki_char_set_close(parser->env, &member);
    } while (tki_regex_more(parser) && !tki_regex_sees(parser, "]") && !tki_regex_sees(parser, "&&"));
}

/* Fills an empty set with the members of a class. Returns whether a ^ asks for all the others instead. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static bool tki_regex_brackets(tki_regex_parser *parser, tki_char_set *set) {
    const char *from = parser->at++;
    const bool negated = tki_regex_takes(parser, "^");
    tki_regex_descend(parser);
    tki_regex_members(parser, set, true);
    while (tki_regex_takes(parser, "&&")) {
        tki_char_set other = TK_ZERO;
        tki_regex_members(parser, &other, false);
        tki_char_set_intersect(parser->env, set, other);
        tki_char_set_close(parser->env, &other);
    }
    if (!tki_regex_takes(parser, "]")) tki_regex_invalid(parser, from, "the class is not closed");
    parser->depth--;
    return negated;
}

/* Oniguruma lets the sharp s match "ss" when case is ignored. A pattern that this could affect is refused. */
static void tki_regex_refuse_long_folds(const tki_regex_parser *parser, const char *from, tki_char_set set) {
    tki_char_set common = TK_ZERO;
    tki_char_set_add_named(parser->env, &common, "regex.longfold");
    tki_char_set_intersect(parser->env, &common, set);
    if (common.count)
        tki_regex_refuse(parser, from, "ignoring the case of a letter that folds to several is not implemented");
    tki_char_set_close(parser->env, &common);
}

static int tki_regex_class(tki_regex_parser *parser) {
    const char *from = parser->at;
    tki_char_set set = TK_ZERO;
    const bool negated = tki_regex_brackets(parser, &set);
    if (parser->ignores_case) {
        tki_char_set_add_cases(parser->env, &set);
        if (!negated) tki_regex_refuse_long_folds(parser, from, set);
    }
    if (negated) tki_char_set_negate(parser->env, &set);
    return tki_regex_add_set(parser, set);
}

/* `before` is the node of the character before this one, if its case is ignored too. */
static int tki_regex_literal(tki_regex_parser *parser, int before) {
    const char *from = parser->at;
    const int32_t code = parser->source.is_literal ? tki_regex_plain_char(parser) : tki_regex_char(parser);
    tki_char_set set = TK_ZERO;
    tki_char_set_add_range(parser->env, &set, code, code);
    if (!parser->ignores_case) return tki_regex_add_set(parser, set);

    tki_char_set_add_cases(parser->env, &set);
    tki_regex_refuse_long_folds(parser, from, set);
    if (before && tki_begins_long_fold(parser->regex->nodes[before].set, set))
        tki_regex_refuse(parser, parser->last_folded_from,
                         "ignoring the case of two letters that one folds to, such as ss, is not implemented");
    parser->last_folded_from = from;
    parser->last_folded = tki_regex_add_set(parser, set);
    return parser->last_folded;
}

/* Any character, or any but the line feed. */
static int tki_regex_any(tki_regex_parser *parser, bool takes_line_feed) {
    tki_char_set set = TK_ZERO;
    if (!takes_line_feed) tki_char_set_add_range(parser->env, &set, '\n', '\n');
    tki_char_set_negate(parser->env, &set);
    return tki_regex_add_set(parser, set);
}

typedef struct tki_regex_quantifier {
    int least, most;
    tki_regex_greed greed;
} tki_regex_quantifier;

/* Reads {n}, {n,}, {,m} or {n,m}. Other braces stand for themselves. In this syntax a + after a count is a further
 * quantifier, and so is a ? after {n}. */
static bool tki_regex_count(tki_regex_parser *parser, tki_regex_quantifier *quantifier) {
    const char *from = parser->at;
    if (!tki_regex_takes(parser, "{")) return false;
    const int32_t least = tki_regex_number(parser, 10, TKI_REGEX_MOST_BYTES);
    const bool is_range = tki_regex_takes(parser, ",");
    const int32_t most = is_range ? tki_regex_number(parser, 10, TKI_REGEX_MOST_BYTES) : least;
    if ((least < 0 && most < 0) || !tki_regex_takes(parser, "}")) {
        parser->at = from;
        return false;
    }
    quantifier->least = (int)tki_max(least, 0);
    if (most >= 0) quantifier->most = most;
    if (quantifier->most < least)
        tki_regex_refuse(parser, from, "a count with its larger end first is not implemented");
    if (is_range && tki_regex_takes(parser, "?")) quantifier->greed = TKI_REGEX_LAZY;
    return true;
}

static bool tki_regex_takes_quantifier(tki_regex_parser *parser, tki_regex_quantifier *quantifier) {
    const tki_regex_quantifier star = {0, TKI_REGEX_UNBOUNDED, TKI_REGEX_GREEDY};
    *quantifier = star;
    if (tki_regex_takes(parser, "?")) {
        quantifier->most = 1;
    } else if (tki_regex_takes(parser, "+")) {
        quantifier->least = 1;
    } else if (!tki_regex_takes(parser, "*")) {
        return tki_regex_count(parser, quantifier);
    }
    if (tki_regex_takes(parser, "?")) {
        quantifier->greed = TKI_REGEX_LAZY;
    } else if (tki_regex_takes(parser, "+")) {
        quantifier->greed = TKI_REGEX_POSSESSIVE;
    }
    return true;
}

/* Puts a node under the quantifiers that follow it. `from` is where it begins. */
static int tki_regex_quantified(tki_regex_parser *parser, const char *from, int node) {
    const int depth = parser->depth;
    /* Oniguruma drops a {1} and forgets the group before it, so that it reads (?:ab){1}+ as ab+. */
    bool group_is_forgotten = false;
    tki_regex_quantifier quantifier;
    while (tki_regex_takes_quantifier(parser, &quantifier)) {
        const tki_regex_node child = parser->regex->nodes[node];
        if (group_is_forgotten) tki_regex_refuse(parser, from, "a quantifier after {1} on a group is not implemented");
        group_is_forgotten = child.kind == TKI_REGEX_SEQUENCE && quantifier.least == 1 && quantifier.most == 1;
        if (child.can_be_empty && quantifier.most > 1)
            tki_regex_refuse(parser, from, "repeating what can be empty is not implemented");
        if (quantifier.greed == TKI_REGEX_POSSESSIVE && child.kind != TKI_REGEX_CHAR)
            tki_regex_refuse(parser, from, "a possessive quantifier on more than one character is not implemented");
        tki_regex_descend(parser);
        node = tki_regex_add(parser, TKI_REGEX_REPEAT, node);
        tki_regex_node *repeat = &parser->regex->nodes[node];
        repeat->least = quantifier.least;
        repeat->most = quantifier.most;
        repeat->greed = quantifier.greed;
        repeat->can_be_empty = child.can_be_empty || quantifier.least == 0;
    }
    parser->depth = depth;
    return node;
}

static int tki_regex_alternatives(tki_regex_parser *parser);

/* Reads a group after its (. A bare (?i) or (?-i) makes a group of all that is left of the one around it. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static int tki_regex_group(tki_regex_parser *parser, const char *from) {
    const bool outer_ignores_case = parser->ignores_case;
    const bool is_ahead = tki_regex_takes(parser, "?=");
    const bool is_not_ahead = !is_ahead && tki_regex_takes(parser, "?!");
    bool is_bare = false;
    if (!is_ahead && !is_not_ahead && tki_regex_takes(parser, "?")) {
        if (tki_regex_sees(parser, "<=") || tki_regex_sees(parser, "<!"))
            tki_regex_refuse(parser, from, "look-behind is not implemented");
        const bool turns_on = tki_regex_takes(parser, "i");
        const bool has_option = turns_on || tki_regex_takes(parser, "-i");
        if (has_option) parser->ignores_case = turns_on;
        is_bare = has_option && tki_regex_takes(parser, ")");
        if (!is_bare && !tki_regex_takes(parser, ":"))
            tki_regex_refuse(parser, from, "this kind of group is not implemented");
    }
    tki_regex_descend(parser);
    const int inside = tki_regex_alternatives(parser);
    parser->depth--;
    parser->ignores_case = outer_ignores_case;
    if (!is_bare && !tki_regex_takes(parser, ")")) tki_regex_invalid(parser, from, "the group is not closed");
    if (is_ahead) return tki_regex_add(parser, TKI_REGEX_AHEAD, inside);
    if (is_not_ahead) return tki_regex_add(parser, TKI_REGEX_NOT_AHEAD, inside);
    return inside;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static int tki_regex_atom(tki_regex_parser *parser) {
    const char *from = parser->at;
    if (tki_regex_takes(parser, "(")) return tki_regex_group(parser, from);
    const int before = parser->last_folded;
    parser->last_folded = 0;
    if (tki_regex_sees(parser, "[")) return tki_regex_class(parser);
    if (tki_regex_takes(parser, ".")) return tki_regex_any(parser, false);
    /* $ is the end of a line, and \z that of the text. */
    if (tki_regex_takes(parser, "$")) return tki_regex_add(parser, TKI_REGEX_NOT_AHEAD, tki_regex_any(parser, false));
    if (tki_regex_takes(parser, "\\z")) return tki_regex_add(parser, TKI_REGEX_NOT_AHEAD, tki_regex_any(parser, true));
    if (tki_regex_sees(parser, "^")) tki_regex_refuse(parser, from, "the anchor ^ is not implemented");
    tki_regex_quantifier stray;
    if (tki_regex_takes_quantifier(parser, &stray)) tki_regex_invalid(parser, from, "there is nothing to repeat");
    tki_char_set set = TK_ZERO;
    if (tki_regex_class_escape(parser, &set, false)) return tki_regex_add_set(parser, set);
    return tki_regex_literal(parser, before);
}

/* A sequence or a choice of just one child is that child. */
static int tki_regex_simplified(const tki_regex_parser *parser, int node) {
    const tki_regex_node *nodes = parser->regex->nodes;
    const int child = nodes[node].last_child;
    return child && !nodes[child].previous ? child : node;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static int tki_regex_sequence(tki_regex_parser *parser) {
    const int sequence = tki_regex_add(parser, TKI_REGEX_SEQUENCE, 0);
    while (tki_regex_more(parser) && *parser->at != '|' && *parser->at != ')') {
        const char *from = parser->at;
        const int atom = tki_regex_atom(parser);
        tki_regex_append(parser, sequence, tki_regex_quantified(parser, from, atom));
    }
    return tki_regex_simplified(parser, sequence);
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static int tki_regex_alternatives(tki_regex_parser *parser) {
    const int choice = tki_regex_add(parser, TKI_REGEX_CHOICE, 0);
    tki_regex_append(parser, choice, tki_regex_sequence(parser));
    while (tki_regex_takes(parser, "|")) {
        parser->last_folded = 0;
        tki_regex_append(parser, choice, tki_regex_sequence(parser));
    }
    return tki_regex_simplified(parser, choice);
}

void tki_regex_parse(tki_regex *regex, tki_regex_source source) {
    const char *end = source.text + source.size;
    tki_regex_parser parser = {source.place.env, regex, source, source.text, end, 0, false, 0, NULL};
    if (source.size > TKI_REGEX_MOST_BYTES)
        tki_json_fail_as(source.place, TK_ERROR_UNSUPPORTED, "the pattern is longer than %d bytes",
                         TKI_REGEX_MOST_BYTES);
    tki_regex_add(&parser, TKI_REGEX_SEQUENCE, 0); /* the spare node */
    if (parser.env->failed) return;
    if (source.is_literal) {
        regex->root = tki_regex_add(&parser, TKI_REGEX_SEQUENCE, 0);
        while (tki_regex_more(&parser)) tki_regex_append(&parser, regex->root, tki_regex_literal(&parser, 0));
    } else {
        regex->root = tki_regex_alternatives(&parser);
        if (tki_regex_more(&parser)) tki_regex_invalid(&parser, parser.at, "the ) closes no group");
    }
}

void tki_regex_close(tki_env *env, tki_regex *regex) {
    for (int64_t i = 0; i < regex->count; i++) tki_char_set_close(env, &regex->nodes[i].set);
    tki_free(env, regex->nodes);
}
