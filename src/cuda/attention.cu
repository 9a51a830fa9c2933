#include "cuda/attention.cuh"

/* With an engine for each pass. */
template <class Y, class Dq, class Dkv>
static bool tki_attend_by(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!backward) Y::template launch<tki_y_pass<Y>>(device, args);
    if (backward) Dq::template launch<tki_dq_pass<Dq>>(device, args);
    if (backward && (args.dk.data || args.dv.data)) Dkv::template launch<tki_dkv_pass<Dkv>>(device, args);
    return true;
}

/* The tiles are as large as registers allow, within the 99 KB of shared memory that every sm_8x has. */
template <tk_type TYPE, int HEAD>
static bool tki_try_head(tki_device *device, const tki_attention_args &args, bool backward) {
    typedef tki_tensor_cores<TYPE, HEAD, HEAD <= 64 ? 2 : 1, 64> Forward;
    typedef tki_tensor_cores<TYPE, HEAD, 1, HEAD <= 64 ? 64 : 32> Backward;
    return args.head_size == HEAD && tki_attend_by<Forward, Backward, Backward>(device, args, backward);
}

template <tk_type TYPE, int HEAD, tki_extras EXTRAS>
static bool tki_attend_on_hopper(tki_device *device, const tki_attention_args &args, bool backward) {
    typedef tki_warpgroups<TYPE, HEAD, 128, EXTRAS> Forward;
    typedef tki_warpgroups<TYPE, HEAD, 64, EXTRAS> Backward;
    return tki_attend_by<Forward, Backward, Backward>(device, args, backward);
}

template <tk_type TYPE, int HEAD>
static bool tki_try_warpgroups(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!tki_cuda_of(device)->encode_tensor_map || args.head_size > HEAD) return false;
    if (args.mask.by_query.bits) return tki_attend_on_hopper<TYPE, HEAD, TKI_WITH_MASK>(device, args, backward);
    if (args.dropout.threshold) return tki_attend_on_hopper<TYPE, HEAD, TKI_WITH_DROPOUT>(device, args, backward);
    return tki_attend_on_hopper<TYPE, HEAD, TKI_NO_EXTRAS>(device, args, backward);
}

template <tk_type TYPE>
static bool tki_try_tensor_cores(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!tki_has_whole_packs(TYPE, args.head_size,
                             {args.q, args.k, args.v, args.y, args.dy, args.dq, args.dk, args.dv}))
        return false;
    return tki_try_warpgroups<TYPE, 64>(device, args, backward) ||
           tki_try_warpgroups<TYPE, 128>(device, args, backward) || tki_try_head<TYPE, 32>(device, args, backward) ||
           tki_try_head<TYPE, 64>(device, args, backward) || tki_try_head<TYPE, 80>(device, args, backward) ||
           tki_try_head<TYPE, 96>(device, args, backward) || tki_try_head<TYPE, 128>(device, args, backward);
}

static void tki_cuda_attend(tki_device *device, const tki_attention_args &args, bool backward) {
    if (tki_try_tensor_cores<TK_BF16>(device, args, backward) || tki_try_tensor_cores<TK_F16>(device, args, backward))
        return;
    tki_attend_by<tki_plain_tiles, tki_plain_tiles, tki_plain_tiles>(device, args, backward);
}

void tki_cuda_attention(tki_device *device, const tki_attention_args *args) { tki_cuda_attend(device, *args, false); }
void tki_cuda_attention_backward(tki_device *device, const tki_attention_args *args) {
    tki_cuda_attend(device, *args, true);
}
