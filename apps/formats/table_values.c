/* DuckDB keeps each column as an array with a bit for each value that is not null. A list is an offset and a length in
 * its child column, and a struct has a child column for each field. */
#include "table_values.h"

#ifdef TRAINKIT_DUCKDB
#include <stdio.h>
#include <string.h>

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static column column_of(arena *memory, duckdb_vector vector, int depth) {
    duckdb_logical_type type = duckdb_vector_get_column_type(vector);
    column c = {.type = depth < JSON_MOST_DEPTH / 2 ? duckdb_get_type_id(type) : DUCKDB_TYPE_INVALID,
                .data = duckdb_vector_get_data(vector),
                .validity = duckdb_vector_get_validity(vector)};
    if (c.type == DUCKDB_TYPE_STRUCT) c.child_count = (int64_t)duckdb_struct_type_child_count(type);
    if (c.type == DUCKDB_TYPE_LIST || c.type == DUCKDB_TYPE_MAP || c.type == DUCKDB_TYPE_ARRAY) c.child_count = 1;
    c.children = arena_take(memory, c.child_count * (int64_t)sizeof c);
    for (int64_t i = 0; i < c.child_count; i++) {
        if (c.type == DUCKDB_TYPE_STRUCT) {
            char *name = duckdb_struct_type_child_name(type, (idx_t)i);
            c.children[i] = column_of(memory, duckdb_struct_vector_get_child(vector, (idx_t)i), depth + 1);
            c.children[i].name = arena_copy(memory, name, (int64_t)strlen(name));
            duckdb_free(name);
        } else if (c.type == DUCKDB_TYPE_ARRAY) {
            c.array_size = duckdb_array_type_array_size(type);
            c.children[i] = column_of(memory, duckdb_array_vector_get_child(vector), depth + 1);
        } else {
            c.children[i] = column_of(memory, duckdb_list_vector_get_child(vector), depth + 1);
        }
    }
    duckdb_destroy_logical_type(&type);
    return c;
}

column columns_of_chunk(arena *memory, duckdb_data_chunk chunk) {
    column all = {.type = DUCKDB_TYPE_STRUCT, .child_count = (int64_t)duckdb_data_chunk_get_column_count(chunk)};
    all.children = arena_take(memory, all.child_count * (int64_t)sizeof all);
    for (int64_t i = 0; i < all.child_count; i++)
        all.children[i] = column_of(memory, duckdb_data_chunk_get_vector(chunk, (idx_t)i), 0);
    return all;
}

bool is_null(const column *values, uint64_t row) {
    return values->validity && !duckdb_validity_row_is_valid(values->validity, row);
}

tk_bytes string_at(const column *strings, uint64_t row) {
    if (is_null(strings, row)) return (tk_bytes){"", 0};
    const duckdb_string_t *string = (const duckdb_string_t *)strings->data + row;
    const char *bytes = duckdb_string_is_inlined(*string) ? string->value.inlined.inlined : string->value.pointer.ptr;
    return (tk_bytes){bytes, string->value.inlined.length};
}

static void add_integer(text_builder *text, long long number) {
    char digits[24];
    add_bytes(text, digits, snprintf(digits, sizeof digits, "%lld", number));
}

/* A whole number keeps its point, so that a template prints it as Python would. */
static void add_real(text_builder *text, double number) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.17g", number);
    const bool is_finite = !strchr(digits, 'n');
    add_text(text, is_finite ? digits : "NaN");
    if (is_finite && !strpbrk(digits, ".e")) add_text(text, ".0");
}

/* Readers of JSON turn texts that look like dates into timestamps, so these become such texts again. */
static void add_date(text_builder *text, duckdb_date_struct date, duckdb_time_struct time) {
    char spelling[48];
    snprintf(spelling, sizeof spelling, "\"%04d-%02d-%02d", date.year, date.month, date.day);
    add_text(text, spelling);
    snprintf(spelling, sizeof spelling, "T%02d:%02d:%02d", time.hour, time.min, time.sec);
    if (time.hour || time.min || time.sec) add_text(text, spelling);
    add_text(text, "\"");
}

/* A table has one set of fields for all rows, and fills in nulls for those that a row lacks. They are left out. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static void add_struct(text_builder *text, const column *values, uint64_t row) {
    const char *comma = "";
    add_text(text, "{");
    for (const column *field = values->children; field < values->children + values->child_count; field++) {
        if (is_null(field, row)) continue;
        add_text(text, comma);
        add_json_string(text, field->name);
        add_text(text, ":");
        add_value(text, field, row);
        comma = ",";
    }
    add_text(text, "}");
}

/* A map is a list of structs of a key and a value. One whose keys are strings becomes an object. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static void add_list(text_builder *text, const column *values, duckdb_list_entry list) {
    const column *items = values->children;
    const bool is_object =
        values->type == DUCKDB_TYPE_MAP && items->child_count == 2 && items->children[0].type == DUCKDB_TYPE_VARCHAR;
    add_text(text, is_object ? "{" : "[");
    for (uint64_t i = list.offset; i < list.offset + list.length; i++) {
        if (i > list.offset) add_text(text, ",");
        if (is_object) {
            add_json_string(text, string_at(&items->children[0], i));
            add_text(text, ":");
        }
        add_value(text, is_object ? &items->children[1] : items, i);
    }
    add_text(text, is_object ? "}" : "]");
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
void add_value(text_builder *text, const column *values, uint64_t row) {
    const void *data = values->data;
    if (is_null(values, row)) {
        add_text(text, "null");
        return;
    }
    switch (values->type) {
    case DUCKDB_TYPE_BOOLEAN: add_text(text, ((const bool *)data)[row] ? "true" : "false"); break;
    case DUCKDB_TYPE_TINYINT: add_integer(text, ((const int8_t *)data)[row]); break;
    case DUCKDB_TYPE_SMALLINT: add_integer(text, ((const int16_t *)data)[row]); break;
    case DUCKDB_TYPE_INTEGER: add_integer(text, ((const int32_t *)data)[row]); break;
    case DUCKDB_TYPE_BIGINT: add_integer(text, ((const int64_t *)data)[row]); break;
    case DUCKDB_TYPE_UTINYINT: add_integer(text, ((const uint8_t *)data)[row]); break;
    case DUCKDB_TYPE_USMALLINT: add_integer(text, ((const uint16_t *)data)[row]); break;
    case DUCKDB_TYPE_UINTEGER: add_integer(text, ((const uint32_t *)data)[row]); break;
    case DUCKDB_TYPE_UBIGINT: add_real(text, (double)((const uint64_t *)data)[row]); break;
    case DUCKDB_TYPE_FLOAT: add_real(text, ((const float *)data)[row]); break;
    case DUCKDB_TYPE_DOUBLE: add_real(text, ((const double *)data)[row]); break;
    case DUCKDB_TYPE_VARCHAR: add_json_string(text, string_at(values, row)); break;
    case DUCKDB_TYPE_STRUCT: add_struct(text, values, row); break;
    case DUCKDB_TYPE_LIST:
    case DUCKDB_TYPE_MAP: add_list(text, values, ((const duckdb_list_entry *)data)[row]); break;
    case DUCKDB_TYPE_ARRAY:
        add_list(text, values, (duckdb_list_entry){row * values->array_size, values->array_size});
        break;
    case DUCKDB_TYPE_DATE:
        add_date(text, duckdb_from_date(((const duckdb_date *)data)[row]), (duckdb_time_struct){0});
        break;
    case DUCKDB_TYPE_TIMESTAMP: {
        const duckdb_timestamp stamp = ((const duckdb_timestamp *)data)[row];
        const duckdb_timestamp_struct moment =
            duckdb_is_finite_timestamp(stamp) ? duckdb_from_timestamp(stamp) : (duckdb_timestamp_struct){0};
        add_date(text, moment.date, moment.time);
        break;
    }
    default: add_text(text, "{}"); /* This is passed over in a column of no meaning, and refused as a text. */
    }
}
#endif
