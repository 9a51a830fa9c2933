/* Chooses the fastest engine that can run a call: Hopper's warpgroups, then mma.sync, then plain arithmetic. The choice
 * depends on the build, the type, the head size and the alignment. Each branch here instantiates three kernels. */
#include "cuda/attention.cuh"

/* Launches the forward pass or the two backward ones, each with its own engine. */
template <class Forward, class ForDq, class ForDkv = ForDq>
static void tki_attend_by(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!backward) {
        Forward::template launch<tki_y_pass<Forward>>(device, args);
        return;
    }
    ForDq::template launch<tki_dq_pass<ForDq>>(device, args);
    if (args.dk.data || args.dv.data) ForDkv::template launch<tki_dkv_pass<ForDkv>>(device, args);
}

/* The tiles are as large as registers allow, within the 99 KB of shared memory that every sm_8x has. */
template <tk_type TYPE, int HEAD>
static void tki_attend_by_mma(tki_device *device, const tki_attention_args &args, bool backward) {
    enum { FORWARD_STRIPS = HEAD <= 64 ? 2 : 1, FORWARD_STEP = 64, BACKWARD_STEP = HEAD <= 64 ? 64 : 32 };
    typedef tki_tensor_cores<TYPE, HEAD, FORWARD_STRIPS, FORWARD_STEP> Forward;
    typedef tki_tensor_cores<TYPE, HEAD, 1, BACKWARD_STEP> Backward;
    tki_attend_by<Forward, Backward>(device, args, backward);
}

/* A head of 256 leaves room for 192 rows in shared memory, which sets the steps. One output takes 128 of a thread's
 * registers, so dk and dv together need two teams. */
template <tk_type TYPE>
static void tki_attend_wide_by_mma(tki_device *device, const tki_attention_args &args, bool backward) {
    enum { HEAD = 256, FORWARD_STEP = 32, BACKWARD_STEP = 16, DKV_TEAMS = 2 };
    typedef tki_tensor_cores<TYPE, HEAD, 1, FORWARD_STEP> Forward;
    typedef tki_tensor_cores<TYPE, HEAD, 1, BACKWARD_STEP> ForDq;
    typedef tki_tensor_cores<TYPE, HEAD, 1, BACKWARD_STEP, DKV_TEAMS> ForDkv;
    tki_attend_by<Forward, ForDq, ForDkv>(device, args, backward);
}

template <tk_type TYPE, int HEAD, tki_extras EXTRAS>
static void tki_attend_with_extras(tki_device *device, const tki_attention_args &args, bool backward) {
    enum { FORWARD_STEP = 128, BACKWARD_STEP = 64 };
    typedef tki_warpgroups<TYPE, HEAD, FORWARD_STEP, EXTRAS> Forward;
    typedef tki_warpgroups<TYPE, HEAD, BACKWARD_STEP, EXTRAS> Backward;
    tki_attend_by<Forward, Backward>(device, args, backward);
}

template <tk_type TYPE, int HEAD>
static void tki_attend_on_hopper(tki_device *device, const tki_attention_args &args, bool backward) {
    if (args.mask.by_query.bits) {
        tki_attend_with_extras<TYPE, HEAD, TKI_WITH_MASK>(device, args, backward);
    } else if (args.dropout.threshold) {
        tki_attend_with_extras<TYPE, HEAD, TKI_WITH_DROPOUT>(device, args, backward);
    } else {
        tki_attend_with_extras<TYPE, HEAD, TKI_NO_EXTRAS>(device, args, backward);
    }
}

/* Returns false, and launches nothing, unless the operands are whole packs of TYPE and an engine has the head size. */
template <tk_type TYPE>
static bool tki_try_tensor_cores(tki_device *device, const tki_attention_args &args, bool backward) {
    if (!tki_has_whole_packs(TYPE, args.head_size,
                             {args.q, args.k, args.v, args.y, args.dy, args.dq, args.dk, args.dv}))
        return false;
    const bool is_regular = !args.sequences && !args.extra_keys; /* Hopper's copies are described for one length. */
    const bool on_hopper = is_regular && tki_cuda_of(device)->encode_tensor_map != NULL;
    if (on_hopper && args.head_size <= 64) {
        tki_attend_on_hopper<TYPE, 64>(device, args, backward);
        return true;
    }
    if (on_hopper && args.head_size <= 128) {
        tki_attend_on_hopper<TYPE, 128>(device, args, backward);
        return true;
    }
    switch (args.head_size) {
    case 32: tki_attend_by_mma<TYPE, 32>(device, args, backward); return true;
    case 64: tki_attend_by_mma<TYPE, 64>(device, args, backward); return true;
    case 80: tki_attend_by_mma<TYPE, 80>(device, args, backward); return true;
    case 96: tki_attend_by_mma<TYPE, 96>(device, args, backward); return true;
    case 128: tki_attend_by_mma<TYPE, 128>(device, args, backward); return true;
    case 256: tki_attend_wide_by_mma<TYPE>(device, args, backward); return true;
    default: return false;
    }
}

static void tki_cuda_attend(tki_device *device, const tki_attention_args &args, bool backward) {
    if (tki_try_tensor_cores<TK_BF16>(device, args, backward)) return;
    if (tki_try_tensor_cores<TK_F16>(device, args, backward)) return;
    tki_attend_by<tki_plain_tiles, tki_plain_tiles>(device, args, backward);
}

void tki_cuda_attention(tki_device *device, const tki_attention_args *args) { tki_cuda_attend(device, *args, false); }

void tki_cuda_attention_backward(tki_device *device, const tki_attention_args *args) {
    tki_cuda_attend(device, *args, true);
}
