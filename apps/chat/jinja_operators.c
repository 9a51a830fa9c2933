/* Python's operators on numbers, strings and lists, and sorting. */
#include "jinja_operators.h"

#include "jinja_iterate.h"
#include "jinja_print.h"
#include "jinja_string.h"

#include <math.h>
#include <string.h>

const char *jinja_operator_name(jinja_operator operation) {
    static const char *const names[] = {
        "+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "in", "not in"};
    return names[operation];
}

static _Noreturn void refuse_operands(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b) {
    jinja_need_defined(run, a);
    jinja_need_defined(run, b);
    jinja_fail(run, "\"%s\" cannot be applied to %s and %s", jinja_operator_name(operation), jinja_kind_name(a),
               jinja_kind_name(b));
}

/* ---- Numbers ---- */

/* Like the builtins for the other operators, it returns whether the result overflows. */
static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    *result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Python rounds a quotient down, so a remainder has the sign of the divisor. */
static bool division_overflows(jinja_operator operation, int64_t a, int64_t b, int64_t *result) {
    if (b == -1) return __builtin_mul_overflow(a, operation == JINJA_MODULO ? 0 : -1, result);
    int64_t quotient = a / b;
    int64_t remainder = a % b;
    if (remainder != 0 && (remainder < 0) != (b < 0)) {
        quotient--;
        remainder += b;
    }
    *result = operation == JINJA_MODULO ? remainder : quotient;
    return false;
}

static int64_t calculate_integers(jinja_run *run, jinja_operator operation, int64_t a, int64_t b) {
    int64_t result;
    bool overflows;
    switch (operation) {
    case JINJA_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case JINJA_SUBTRACT: overflows = __builtin_sub_overflow(a, b, &result); break;
    case JINJA_MULTIPLY: overflows = __builtin_mul_overflow(a, b, &result); break;
    case JINJA_POWER: overflows = power_overflows(a, b, &result); break;
    default: overflows = division_overflows(operation, a, b, &result); break;
    }
    if (overflows) jinja_fail(run, "integers of more than 64 bits are not implemented");
    return result;
}

static double float_remainder(double a, double b) {
    const double remainder = fmod(a, b);
    if (remainder == 0) return copysign(0, b);
    return (remainder < 0) == (b < 0) ? remainder : remainder + b;
}

static double float_quotient(double a, double b) {
    const double remainder = fmod(a, b);
    double quotient = round((a - remainder) / b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) quotient -= 1;
    return quotient == 0 ? copysign(0, a / b) : quotient;
}

static double float_power(jinja_run *run, double base, double exponent) {
    const double power = pow(base, exponent);
    if (jinja_is_finite(base) && jinja_is_finite(exponent) && !jinja_is_finite(power))
        jinja_fail(run, "a power is not a finite real number");
    return power;
}

static double calculate_floats(jinja_run *run, jinja_operator operation, double a, double b) {
    switch (operation) {
    case JINJA_ADD: return a + b;
    case JINJA_SUBTRACT: return a - b;
    case JINJA_MULTIPLY: return a * b;
    case JINJA_DIVIDE: return a / b;
    case JINJA_FLOOR_DIVIDE: return float_quotient(a, b);
    case JINJA_MODULO: return float_remainder(a, b);
    default: return float_power(run, a, b);
    }
}

static jinja_value calculate_numbers(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b) {
    const bool divides = operation == JINJA_DIVIDE || operation == JINJA_FLOOR_DIVIDE || operation == JINJA_MODULO;
    if (divides && !jinja_truth(b)) jinja_fail(run, "a number is divided by zero");
    const bool gives_fraction = operation == JINJA_DIVIDE || (operation == JINJA_POWER && jinja_real(b) < 0);
    if (jinja_is_integral(a) && jinja_is_integral(b) && !gives_fraction)
        return jinja_integer(calculate_integers(run, operation, a.integer, b.integer));
    return jinja_float(calculate_floats(run, operation, jinja_real(a), jinja_real(b)));
}

jinja_value jinja_apply_sign(jinja_run *run, jinja_operator sign, jinja_value value) {
    jinja_need_defined(run, value);
    if (!jinja_is_number(value)) jinja_fail(run, "%s cannot have a sign", jinja_kind_name(value));
    if (value.kind == JINJA_FLOAT) return jinja_float(sign == JINJA_SUBTRACT ? -value.real : value.real);
    return jinja_integer(calculate_integers(run, sign, 0, value.integer));
}

/* ---- Strings and lists ---- */

static bool is_sequence(jinja_value value) { return value.kind == JINJA_STRING || jinja_is_list_or_tuple(value); }

static jinja_value concatenate(jinja_run *run, jinja_value a, jinja_value b) {
    if (a.kind != JINJA_STRING) {
        jinja_add_items(run, &a, b.items, b.count);
        return a;
    }
    if (a.is_markup || b.is_markup) {
        a = jinja_escape(run, a);
        b = jinja_escape(run, b);
    }
    jinja_add_string(run, &a, b);
    return a;
}

static jinja_value repeat(jinja_run *run, jinja_value sequence, int64_t times) {
    jinja_value result = sequence;
    result.count = 0;
    if (sequence.count == 0 || times <= 0) return result;
    /* Doubling is quick, and meets the limit on memory soon if the result is too large. */
    result = sequence;
    int64_t copies = 1;
    while (copies < times) {
        const int64_t added = copies < times - copies ? copies : times - copies;
        jinja_value part = result;
        part.count = added * sequence.count;
        result = concatenate(run, result, part);
        copies += added;
    }
    return result;
}

jinja_value jinja_calculate(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b) {
    if (operation == JINJA_ADD && is_sequence(a) && a.kind == b.kind) return concatenate(run, a, b);
    if (jinja_is_number(a) && jinja_is_number(b)) return calculate_numbers(run, operation, a, b);
    if (operation == JINJA_MULTIPLY && is_sequence(a) && jinja_is_integral(b)) return repeat(run, a, b.integer);
    if (operation == JINJA_MULTIPLY && is_sequence(b) && jinja_is_integral(a)) return repeat(run, b, a.integer);
    if (operation == JINJA_MODULO && a.kind == JINJA_STRING) return jinja_percent_format(run, a, b);
    refuse_operands(run, operation, a, b);
}

/* ---- Comparisons ---- */

typedef enum ordering { BELOW, SAME, ABOVE, UNORDERED } ordering;

static ordering order_integers(int64_t a, int64_t b) {
    if (a == b) return SAME;
    return a < b ? BELOW : ABOVE;
}

static ordering order_numbers(jinja_value a, jinja_value b) {
    if (jinja_is_integral(a) && jinja_is_integral(b)) return order_integers(a.integer, b.integer);
    if (jinja_is_nan(jinja_real(a)) || jinja_is_nan(jinja_real(b))) return UNORDERED;
    /* A double would round a large integer. */
    const long double left = a.kind == JINJA_FLOAT ? a.real : (long double)a.integer;
    const long double right = b.kind == JINJA_FLOAT ? b.real : (long double)b.integer;
    if (left == right) return SAME;
    return left < right ? BELOW : ABOVE;
}

/* The order of UTF-8's bytes is that of the characters. */
static ordering order_strings(jinja_run *run, jinja_value a, jinja_value b) {
    const int64_t shorter = a.count < b.count ? a.count : b.count;
    jinja_spend_on_bytes(run, shorter);
    const int difference = memcmp(a.bytes, b.bytes, (size_t)shorter);
    return difference ? order_integers(difference, 0) : order_integers(a.count, b.count);
}

static ordering order(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b) {
    /* Lists are in the order of their first items that differ. */
    while (jinja_is_list_or_tuple(a) && a.kind == b.kind) {
        int64_t i = 0;
        while (i < a.count && i < b.count && jinja_equal(run, a.items[i], b.items[i])) i++;
        if (i == a.count || i == b.count) return order_integers(a.count, b.count);
        a = a.items[i];
        b = b.items[i];
    }
    if (jinja_is_number(a) && jinja_is_number(b)) return order_numbers(a, b);
    if (a.kind == JINJA_STRING && b.kind == JINJA_STRING) return order_strings(run, a, b);
    refuse_operands(run, operation, a, b);
}

static bool contains(jinja_run *run, jinja_value container, jinja_value wanted) {
    if (container.kind == JINJA_DICT) return jinja_dict_find(run, container.dict, wanted);
    if (container.kind == JINJA_STRING && wanted.kind == JINJA_STRING)
        return jinja_find(run, jinja_bytes(container), jinja_bytes(wanted), 0) >= 0;
    const bool is_bad_key = container.kind == JINJA_KEYS && !jinja_is_hashable(run, wanted);
    if (container.kind == JINJA_STRING || !jinja_is_iterable(container) || is_bad_key)
        refuse_operands(run, JINJA_IN, wanted, container);
    jinja_iterator iterator = jinja_iterate(run, container);
    for (jinja_value item; jinja_next(run, &iterator, &item);)
        if (jinja_equal(run, item, wanted)) return true;
    return false;
}

bool jinja_compare(jinja_run *run, jinja_operator operation, jinja_value a, jinja_value b) {
    if (operation == JINJA_EQUAL) return jinja_equal(run, a, b);
    if (operation == JINJA_NOT_EQUAL) return !jinja_equal(run, a, b);
    if (operation == JINJA_IN) return contains(run, b, a);
    if (operation == JINJA_NOT_IN) return !contains(run, b, a);
    const ordering found = order(run, operation, a, b);
    if (found == BELOW) return operation == JINJA_LESS || operation == JINJA_LESS_OR_EQUAL;
    if (found == ABOVE) return operation == JINJA_GREATER || operation == JINJA_GREATER_OR_EQUAL;
    return found == SAME && (operation == JINJA_LESS_OR_EQUAL || operation == JINJA_GREATER_OR_EQUAL);
}

/* ---- Sorting ---- */

/* One pass of a merge sort, which joins sorted runs of `width` entries two by two. */
static void merge_runs(jinja_run *run, const jinja_value *from, jinja_value *to, int64_t count, int64_t width,
                       jinja_operator comes_before) {
    jinja_spend(run, count);
    for (int64_t start = 0; start < count; start += 2 * width) {
        const int64_t middle = start + width < count ? start + width : count;
        const int64_t end = middle + width < count ? middle + width : count;
        int64_t left = start;
        int64_t right = middle;
        for (int64_t at = start; at < end; at++) {
            bool takes_right = left == middle;
            if (left < middle && right < end)
                takes_right = jinja_compare(run, comes_before, from[2 * right], from[2 * left]);
            int64_t *taken = takes_right ? &right : &left;
            memcpy(&to[2 * at], &from[2 * *taken], 2 * sizeof *to);
            ++*taken;
        }
    }
}

const jinja_value *jinja_sort_entries(jinja_run *run, const jinja_value *entries, int64_t count, bool descending) {
    if (count < 2) return entries;
    jinja_value *halves = jinja_take(run, 4 * count, sizeof *halves);
    for (int64_t width = 1; width < count; width *= 2) {
        jinja_value *merged = entries == halves ? halves + 2 * count : halves;
        merge_runs(run, entries, merged, count, width, descending ? JINJA_GREATER : JINJA_LESS);
        entries = merged;
    }
    return entries;
}
