/* The head's loss with its options, and the scalar arithmetic that the backends share for it.
 *
 * For one row, z = cap tanh(logits / cap), p = softmax(z) and L = log sum exp(z). u is the teacher's logits, capped
 * likewise, and p_T and q_T are the softmaxes of z / T and u / T. With a the teacher's share and e the smoothing,
 *
 *     loss = (1 - a) (L - (1 - e) z[target] - e mean(z))  +  a T^2 KL(q_T || p_T)  +  z_loss L^2
 *     dz   = (1 - a) (p - (1 - e) one_hot - e / vocab)    +  a T (p_T - q_T)       +  2 z_loss L p
 *
 * All of it follows from a few sums over the row, so ranks that divide the vocabulary exchange only those. */
#pragma once
#include "base/api.h"

#include <math.h>

typedef struct tki_soft_loss {
    float cap, teacher_cap; /* 0 for none */
    float smoothing, z_loss;
    float teacher_share; /* 0 if there is no teacher */
    float temperature;   /* T, which is 1 if there is none */
    int64_t vocab;       /* of all ranks */
} tki_soft_loss;

/* The sums over some of a row's columns. With none, the tops are -FLT_MAX and the rest 0. */
typedef struct tki_logit_stats {
    float top;         /* max z */
    float sum;         /* of exp(z - top) */
    float at_target;   /* z[target] if that is among the columns, and otherwise 0 */
    float total;       /* of z */
    float warm_sum;    /* of exp((z - top) / T). This and the rest are needed only with a teacher. */
    float teacher_top; /* max u */
    float teacher_sum; /* of exp((u - teacher_top) / T) */
    float gap;         /* of those same exponentials times (u - z) / T */
} tki_logit_stats;

/* The statistics of a whole row, from those of all ranks, which lie `stride` apart. */
TKI_INLINE tki_logit_stats tki_merge_logit_stats(const tki_soft_loss *loss, const tki_logit_stats *parts, int64_t ranks,
                                                 int64_t stride) {
    tki_logit_stats all = {parts[0].top, 0, 0, 0, 0, parts[0].teacher_top, 0, 0};
    for (int64_t i = 1; i < ranks; i++) {
        all.top = fmaxf(all.top, parts[i * stride].top);
        all.teacher_top = fmaxf(all.teacher_top, parts[i * stride].teacher_top);
    }
    for (int64_t i = 0; i < ranks; i++) {
        const tki_logit_stats part = parts[i * stride];
        const float teacher_factor = expf((part.teacher_top - all.teacher_top) / loss->temperature);
        all.sum += part.sum * expf(part.top - all.top);
        all.at_target += part.at_target;
        all.total += part.total;
        all.warm_sum += part.warm_sum * expf((part.top - all.top) / loss->temperature);
        all.teacher_sum += part.teacher_sum * teacher_factor;
        all.gap += part.gap * teacher_factor;
    }
    return all;
}

TKI_INLINE float tki_target_log_prob(const tki_logit_stats *row) {
    return (row->at_target - row->top) - logf(row->sum);
}

TKI_INLINE float tki_soft_loss_of(const tki_soft_loss *loss, const tki_logit_stats *row) {
    const float log_sum = row->top + logf(row->sum);
    float cross_entropy = -tki_target_log_prob(row);
    if (loss->smoothing > 0) cross_entropy += loss->smoothing * (row->at_target - row->total / (float)loss->vocab);
    float result = (1 - loss->teacher_share) * cross_entropy + loss->z_loss * log_sum * log_sum;
    if (loss->teacher_share > 0) {
        const float tops = (row->top - row->teacher_top) / loss->temperature;
        const float divergence = (row->gap / row->teacher_sum + tops) + logf(row->warm_sum / row->teacher_sum);
        result += loss->teacher_share * loss->temperature * loss->temperature * divergence;
    }
    return result;
}

/* A row's dz, times its weight, as the factors of what varies along the row:
 *     plain exp(z - top) + warm exp((z - top) / T) - teacher exp((u - teacher_top) / T) - even - hot one_hot */
typedef struct tki_soft_slopes {
    float plain, warm, teacher, even, hot;
} tki_soft_slopes;

TKI_INLINE tki_soft_slopes tki_soft_slopes_of(const tki_soft_loss *loss, const tki_logit_stats *row, float weight) {
    const float own_share = 1 - loss->teacher_share;
    tki_soft_slopes slopes = {0, 0, 0, 0, 0};
    slopes.plain = weight * (own_share + 2 * loss->z_loss * (row->top + logf(row->sum))) / row->sum;
    slopes.even = weight * own_share * loss->smoothing / (float)loss->vocab;
    slopes.hot = weight * own_share * (1 - loss->smoothing);
    if (loss->teacher_share > 0) {
        slopes.warm = weight * loss->teacher_share * loss->temperature / row->warm_sum;
        slopes.teacher = weight * loss->teacher_share * loss->temperature / row->teacher_sum;
    }
    return slopes;
}
