/* The checks of ids, records and decoders that every reader of data shares. */
#include "data/source.h"

#include <stdio.h>

tki_cause tki_not_an_id(int64_t id, bool is_label, int64_t vocab) {
    tki_cause cause;
    const char *what = is_label ? "label" : "id";
    if (id < 0) {
        const char *hint = is_label ? ", and only -100 means no target" : "";
        snprintf(cause.text, sizeof cause.text, "%s %lld is negative%s", what, (long long)id, hint);
    } else {
        snprintf(cause.text, sizeof cause.text, "%s %lld is outside the vocabulary of %lld", what, (long long)id,
                 (long long)vocab);
    }
    return cause;
}

/* Whether the record is a row of ids, a document, or a prompt with its text, and not a mixture of those. */
static bool tki_record_has_one_kind(tk_data_record record) {
    if (record.prompt.count && !record.prompt.bytes) return false;
    if (record.text.bytes) return record.count == 0;
    return !record.prompt.bytes && (record.ids || record.count == 0);
}

const char *tki_record_problem(tk_data_record record, tk_data_record first) {
    if (record.error) return record.error;
    const bool text_agrees = (record.text.bytes != NULL) == (first.text.bytes != NULL);
    const bool prompt_agrees = (record.prompt.bytes != NULL) == (first.prompt.bytes != NULL);
    if (!text_agrees || !prompt_agrees) return "it is not of the first record's kind";
    if (!tki_record_has_one_kind(record)) return "it needs either ids or a text";
    if (record.count < 0 || record.text.count < 0 || record.prompt.count < 0) return "it has a negative size";
    return NULL;
}

bool tki_check_decoders(tki_env *env, const char *call, const tk_loader_desc *desc) {
    for (int64_t i = 0; i < desc->decoder_count; i++) {
        const tk_file_decoder *d = desc->decoders ? &desc->decoders[i] : NULL;
        if (!d || !d->name || !d->takes || !d->open || !d->read || !d->close)
            return tki_fail(env, "%s: decoder %lld lacks its name or one of its functions", call, (long long)i);
    }
    return true;
}
