/* bits a byte = (the sum of the targets' losses / ln 2) / (the sum of the bytes that those targets decode to).
 *
 * Special tokens are left out of both sums. They stand for no text, and tokenizers differ in how many they add. */
#include "bits_per_byte.h"

#include <math.h>

text_sums start_text_sums(const options *o, const feeds *data) {
    const tk_loader_info held_out = tk_loader_info_of(data->test.loader);
    text_sums sums = {0};
    /* With no tokenizer, text is read as bytes. But a file of ids may have come from any tokenizer. */
    if (o->tokenizer || held_out.has_text) sums.tokenizer = data->tokenizer;
    const int32_t end_token = held_out.has_own_ids ? data->chats.encoder.turn_end : held_out.end_token;
    sums.nul_is_end_token = !o->tokenizer && end_token == 0;
    return sums;
}

static void add_target(text_sums *sums, int32_t target, float log_prob) {
    if (target == TK_IGNORE || (target == 0 && sums->nul_is_end_token)) return;
    const int64_t bytes = tk_token_bytes(sums->tokenizer, target);
    if (bytes < 0) {
        sums->unknown_targets++;
    } else if (bytes > 0) {
        sums->nats -= log_prob;
        sums->bytes += (double)bytes;
    }
}

void add_text_of_batch(text_sums *sums, const tk_context *tk, tk_batch batch, const float *log_probs) {
    if (!sums->tokenizer) return;
    const tk_range share = tk_share_of(tk, batch.samples);
    for (int64_t sample = share.first; sample < share.first + share.count; sample++) {
        const int64_t row = sample * batch.length;
        for (int64_t i = 0; i < batch.lengths[sample]; i++)
            add_target(sums, batch.targets[row + i], log_probs[row + i]);
    }
}

bool find_bits_per_byte(const text_sums *sums, tk_context *tk, double *bits_per_byte) {
    enum { NATS, BYTES, UNKNOWN_TARGETS, SUMS };
    double all[SUMS] = {sums->nats, sums->bytes, sums->unknown_targets};
    tk_sum_over(tk, TK_GROUP_DATA, all, SUMS);
    if (all[UNKNOWN_TARGETS] > 0 || all[BYTES] == 0) return false;
    *bits_per_byte = all[NATS] / log(2) / all[BYTES];
    return true;
}
