/* Opens a corpus as the loader does, and runs its conversion with the caller's function in place of a shard. */
#include "data/texts.h"

#include "base/system.h"
#include "data/convert.h"

#define TKI_SECONDS_BETWEEN_REPORTS 0.2

typedef struct tki_texts_progress {
    const tk_loader_desc *desc;
    double next_report; /* the time from which one is due */
} tki_texts_progress;

/* A tki_conversion_progress. It is called for each line, which is too often for the caller's function. */
static void tki_report_texts_progress(void *user, double share) {
    tki_texts_progress *progress = (tki_texts_progress *)user;
    const tk_loader_desc *desc = progress->desc;
    if (!desc->progress) return;
    const double now = tki_seconds();
    if (now < progress->next_report) return;
    progress->next_report = now + TKI_SECONDS_BETWEEN_REPORTS;
    desc->progress(desc->progress_user, desc->path, share);
}

static bool tki_is_format_of_text(tk_data_format format) { return format == TK_DATA_TEXT || format == TK_DATA_JSONL; }

static bool tki_check_texts_desc(tki_env *env, const tk_loader_desc *desc, tk_text_fn take) {
    if (!take) return tki_fail(env, "tk_read_texts: needs a function that takes the texts");
    if (!desc->path || !*desc->path || desc->datasets || desc->held_out)
        return tki_fail(env, "tk_read_texts: needs a path, and takes neither datasets nor held_out");
    if (desc->format != TK_DATA_AUTO && !tki_is_format_of_text(desc->format))
        return tki_fail(env, "tk_read_texts: the format must be TK_DATA_AUTO, TK_DATA_TEXT or TK_DATA_JSONL");
    return tki_check_decoders(env, "tk_read_texts", desc);
}

tk_loader_info tk_read_texts(tk_context *tk, tk_loader_desc desc, tk_text_fn take, void *user) {
    tk_loader_info info = TK_ZERO;
    if (!tk_ok(tk) || !tki_check_texts_desc(&tk->env, &desc, take)) return info;
    tki_env *env = &tk->env;
    desc.vocab = TKI_MOST_VOCAB; /* so that a row of ids is refused for being one, whatever its ids are */
    desc.group = 1;

    tk_dataset source = TK_ZERO;
    source.path = desc.path;
    source.format = desc.format;
    source.text_column = desc.text_column;
    const tki_exclusions exclusions = {NULL, desc.ignored};
    tki_corpus corpus;
    if (tki_corpus_open(env, &corpus, &source, &desc, exclusions) && !tki_is_format_of_text(corpus.format))
        tki_fail_as(env, TK_ERROR_DATA_FORMAT,
                    "%s: holds token ids, not text; name the texts, as by a pattern such as /*.txt",
                    corpus.parts[0].file.path);

    const tki_conversion conversion = {tk, &desc, &source, &corpus};
    tki_texts_progress progress = {&desc, 0};
    if (tk_ok(tk)) tki_pass_texts(&conversion, take, user, tki_report_texts_progress, &progress);
    if (tk_ok(tk)) {
        if (desc.progress) desc.progress(desc.progress_user, desc.path, 1);
        info.format = corpus.format;
        info.files = corpus.count;
        info.files_left_out = corpus.files_left_out;
    }
    tki_corpus_close(env, &corpus);
    return info;
}
