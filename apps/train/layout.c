/* Derives the ranks, the layout and the batch from their flags. Several trainers' flags say the same things in
 * different words, so this is also where they are checked against each other. */
#include "layout.h"

#include "inherit.h"
#include "layers.h"
#include "settings.h"
#include "table.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GIVEN(name) flag_given(o->table, &o->name)

static void derive_world(options *o) {
    o->world = tk_launched();
    if (o->world.size > 1 && GIVEN(nproc)) notice("--nproc has no effect: %s started the ranks", o->world.launcher);
    o->threaded = o->world.size == 1 && o->nproc > 1;
    if (o->threaded) {
        o->world.size = (int)o->nproc;
        o->world.local_size = (int)o->nproc;
    }
    if (o->threaded && !o->dry_run && o->nproc > MOST_NPROC)
        usage_error("--nproc is at most %d, except in a dry run", MOST_NPROC);
    if (o->world.size < 1 || o->world.size % o->tensor_parallel_degree)
        usage_error("--tensor_parallel_degree %lld does not divide the number of ranks, %d; see --nproc",
                    (long long)o->tensor_parallel_degree, o->world.size);
    const int64_t each = o->tensor_parallel_degree * o->context_parallel_degree * o->pipeline_parallel_degree;
    if (o->world.size % each)
        usage_error(
            "the degrees tensor %lld x context %lld x pipeline %lld do not divide the number of ranks, %d; see --nproc",
            (long long)o->tensor_parallel_degree, (long long)o->context_parallel_degree,
            (long long)o->pipeline_parallel_degree, o->world.size);
    o->data_ranks = o->world.size / each;
}

/* The ranks that have the same part of the model, and can shard it. */
static int64_t replica_count(const options *o) { return o->data_ranks * o->context_parallel_degree; }

/* Those of them that one machine holds. */
static int data_ranks_on_a_machine(const options *o) {
    int64_t ranks = o->world.local_size;
    if (o->dry_run && o->threaded && ranks > USUAL_MACHINE) {
        notice("this plans machines of %d ranks; --shard_degree sets another size", USUAL_MACHINE);
        ranks = USUAL_MACHINE;
    }
    for (const char *faster = strchr(o->layout.placement, 'D') + 1; *faster; faster++)
        ranks /= *faster == 'T' ? o->tensor_parallel_degree : o->pipeline_parallel_degree;
    if (ranks > replica_count(o)) ranks = replica_count(o);
    return ranks < 1 ? 1 : (int)ranks;
}

/* DeepSpeed's --zero_stage, SageMaker's --shard_optimizer_state and FSDP's --sharding_strategy all name a ZeRO stage.
 */
static void derive_sharding(options *o) {
    static const int stages[] = {
        [NO_SHARD] = 0, [SHARD_GRAD_OP] = 2, [FULL_SHARD] = 3, [HYBRID_SHARD] = 3, [HYBRID_SHARD_ZERO2] = 2};
    const bool hybrid = o->sharding_strategy == HYBRID_SHARD || o->sharding_strategy == HYBRID_SHARD_ZERO2;
    int stage = o->shard_optimizer_state ? 1 : 0;
    if (GIVEN(zero_stage)) stage = (int)o->zero_stage;
    if (o->shard_optimizer_state && !stage) usage_error("--shard_optimizer_state 1 contradicts --zero_stage 0");
    if (GIVEN(sharding_strategy) || (o->shard_degree && !GIVEN(zero_stage) && !stage)) {
        const int named = o->shard_degree && !hybrid ? 3 : stages[o->sharding_strategy];
        const bool contradicts = GIVEN(zero_stage) ? stage != named : stage > named;
        if (contradicts)
            usage_error(
                "the sharding strategy%s is ZeRO stage %d, but --zero_stage or --shard_optimizer_state asks for %d",
                o->shard_degree ? ", with --shard_degree," : "", named, stage);
        if (GIVEN(sharding_strategy) && named != stages[o->sharding_strategy])
            notice("--shard_degree makes this --sharding_strategy hybrid_shard, which is ZeRO stage 3");
        stage = named;
    }
    if (o->shard_degree > 1 && !stage) usage_error("--shard_degree contradicts --zero_stage 0");
    o->layout.zero_stage = stage;
    o->layout.shard_degree = (int)o->shard_degree;
    if (!o->shard_degree && hybrid) o->layout.shard_degree = data_ranks_on_a_machine(o);
    if (o->layout.shard_degree && replica_count(o) % o->layout.shard_degree)
        usage_error("a --shard_degree of %d does not divide the number of data-parallel ranks, %lld",
                    o->layout.shard_degree, (long long)replica_count(o));
    if (stage && replica_count(o) == 1 && !o->config.count) notice("sharding has no effect on one data-parallel rank");
}

int64_t micro_batch_of(const options *o, int64_t size) {
    return size * (o->prescaled_batch ? 1 : o->tensor_parallel_degree);
}

int64_t trained_at_once(const options *o) {
    return micro_batch_of(o, (o->train_batch_size + o->microbatches - 1) / o->microbatches);
}

int64_t micro_batches_of(const options *o) {
    return (o->global_batch_size / o->data_ranks + trained_at_once(o) - 1) / trained_at_once(o);
}

static void derive_pipeline(options *o) {
    const int64_t chunks = o->pipeline_parallel_degree * o->virtual_pipeline_degree;
    if (o->train_batch_size % o->microbatches)
        usage_error("--microbatches %lld does not divide --train_batch_size %lld", (long long)o->microbatches,
                    (long long)o->train_batch_size);
    if (o->pipeline_parallel_degree == 1) {
        if (o->virtual_pipeline_degree > 1 || o->partition_assignment || o->active_microbatches || !o->manual_partition)
            notice("--virtual_pipeline_degree, --active_microbatches, --manual_partition and --partition_assignment "
                   "have no effect without "
                   "--pipeline_parallel_degree");
        return;
    }
    if (micro_batches_of(o) < o->pipeline_parallel_degree && !o->dry_run)
        notice("with fewer micro-batches than stages, most stages are idle; see --microbatches and "
               "--gradient_accumulation_steps");
    o->layout.balanced = !o->manual_partition && !o->partition_assignment;
    if (!o->partition_assignment) return;
    if (!o->manual_partition) notice("--manual_partition 0 has no effect with --partition_assignment");
    const number_list counts = parse_numbers("partition_assignment", o->partition_assignment);
    if (counts.count != chunks)
        usage_error("--partition_assignment has %lld numbers, but the pipeline has %lld chunks",
                    (long long)counts.count, (long long)chunks);
    int *partition = kept_memory((size_t)chunks * sizeof *partition);
    for (int64_t i = 0; i < chunks; i++) {
        const double layers = counts.values[i];
        if (layers > INT32_MAX || layers != floor(layers))
            usage_error("--partition_assignment takes whole numbers of layers, not \"%s\"", o->partition_assignment);
        partition[i] = (int)layers;
    }
    o->layout.partition = partition;
}

/* As in NeMo, a number with a point in it is a share. */
static tk_limit parse_limit(const char *flag_name, const char *text) {
    if (!text) return (tk_limit){.kind = TK_UNLIMITED};
    tk_limit limit = {.kind = strchr(text, '.') ? TK_LIMIT_SHARE : TK_LIMIT_BATCHES};
    const bool is_number = parse_real(text, &limit.amount) && limit.amount >= 0;
    const bool is_possible = limit.kind == TK_LIMIT_SHARE ? limit.amount <= 1 : limit.amount == floor(limit.amount);
    if (!is_number || !is_possible)
        usage_error("--%s takes a whole number of batches, or a share from 0.0 to 1.0, not \"%s\"", flag_name, text);
    return limit;
}

static void derive_ramp(options *o) {
    const number_list ramp = parse_numbers("rampup_batch_size", o->rampup_batch_size);
    const double *sizes = ramp.values;
    if (ramp.count != 3 || sizes[0] < 1 || sizes[0] != floor(sizes[0]) || sizes[1] != floor(sizes[1]))
        usage_error("--rampup_batch_size takes three whole numbers, START,STEP,SAMPLES, not \"%s\"",
                    o->rampup_batch_size);
    o->batching.ramp_start = (int64_t)sizes[0];
    o->batching.ramp_increment = (int64_t)sizes[1];
    o->batching.ramp_samples = (int64_t)sizes[2];
    const char *problem = tk_derive_batching(&o->batching);
    if (problem)
        usage_error("--rampup_batch_size %s: %s; the global batch is %lld, in micro-batches of %lld on %lld ranks",
                    o->rampup_batch_size, problem, (long long)o->batching.global, (long long)o->batching.micro,
                    (long long)o->batching.ranks);
}

/* Any two of the three sizes give the third. A size of 0 is one that tk_derive_batching is to fill in. */
static void derive_batch(options *o) {
    inherit_batch(o, micro_batch_of(o, o->data_ranks));
    tk_batching *b = &o->batching;
    *b = (tk_batching){.global = o->global_batch_size,
                       .micro = GIVEN(train_batch_size) || !o->global_batch_size ? o->train_batch_size : 0,
                       .accumulation = GIVEN(gradient_accumulation_steps) ? o->gradient_accumulation_steps : 0,
                       .ranks = micro_batch_of(o, o->data_ranks)};
    const char *problem = tk_derive_batching(b);
    if (problem && !b->global) usage_error("%s", problem);
    if (problem)
        usage_error(
            "--global_batch_size %lld is not --train_batch_size x --gradient_accumulation_steps: %lld x %lld%s is %.0f",
            (long long)b->global, (long long)b->micro, (long long)b->accumulation,
            b->ranks > 1 ? formatted(" on each of %lld ranks", (long long)b->ranks) : "",
            (double)b->micro * (double)b->accumulation * (double)b->ranks);
    o->global_batch_size = b->global;
    o->train_batch_size = b->micro;
    o->gradient_accumulation_steps = b->accumulation;
    if (!o->val_batch_size) o->val_batch_size = o->train_batch_size;
    if (o->rampup_batch_size) derive_ramp(o);
    o->train_limit = parse_limit("limit_train_batches", o->limit_train_batches);
    o->val_limit = parse_limit("limit_val_batches", o->limit_val_batches);
    if (o->limit_val_batches && o->validation_batches)
        usage_error("--limit_val_batches and --validation_batches contradict each other");
}

void derive_layout(options *o) {
    /* For each word of --placement_strategy: the pipeline, data and tensor axes, slowest first. */
    static const char *const placements[] = {"PDT", "DPT", "TPD", "DPT", "DTP", "PDT", "PTD", "TDP", "TPD"};
    derive_world(o);
    o->layout = (tk_layout){.tensor = (int)o->tensor_parallel_degree,
                            .context = (int)o->context_parallel_degree,
                            .expert = (int)o->expert_parallel_degree,
                            .pipeline = (int)o->pipeline_parallel_degree,
                            .virtual_stages = (int)o->virtual_pipeline_degree,
                            .active_micro_batches = (int)o->active_microbatches,
                            .context_gathers = o->cp_comm_type == CONTEXT_ALL_GATHER,
                            .shuffle_tokens = o->global_token_shuffle,
                            .offload_activations = o->offload_activations,
                            .offload_horizon = (int)o->activation_loading_horizon,
                            .offload_optimizer = o->offload_optimizer || o->cpu_offload,
                            .offload_weights = o->cpu_offload,
                            .placement = placements[o->placement_strategy],
                            .sequence_parallel = o->sequence_parallel,
                            .bucket_bytes = 1 + (int64_t)(o->bucket_cap_mb * (1 << 20)),
                            .reduce_type = o->reduce_dtype == REDUCE_IN_BF16 ? TK_BF16 : TK_F32};
    if (o->reduce_dtype == REDUCE_IN_BF16 && o->world.size == 1 && !o->config.count)
        notice("--reduce_dtype has no effect on one rank");
    if (o->sequence_parallel && o->tensor_parallel_degree == 1)
        notice("--sequence_parallel has no effect without --tensor_parallel_degree");
    if (o->global_token_shuffle && o->expert_parallel_degree == 1)
        notice("--global_token_shuffle has no effect without --expert_parallel_degree");
    if (GIVEN(cp_comm_type) && o->context_parallel_degree == 1)
        notice("--cp_comm_type has no effect without --context_parallel_degree");
    if (GIVEN(activation_loading_horizon) && !o->offload_activations)
        notice("--activation_loading_horizon has no effect without --offload_activations");
    derive_sharding(o);
    derive_batch(o);
    derive_pipeline(o);
}

const char *layout_problem(const options *o, const tk_gpt_desc *gpt) {
    const bool onebit = o->optimizer == OPTIMIZER_ONEBIT_ADAM;
    if (onebit && o->layout.zero_stage)
        return "1-bit Adam needs all of its state on each data-parallel rank, so it takes no sharding: give "
               "--zero_stage 0";
    if (onebit && o->layout.expert > 1) return "1-bit Adam takes no --expert_parallel_degree";
    if (mixes_positions(gpt) && o->layout.context > 1)
        return "gmlp and amlp layers need all of a sample's positions, so they take no --context_parallel_degree";
    return NULL;
}

/* The sum of the ranks' hashes is a multiple of each only if they are equal. 32 bits keep the sum exact. */
void check_same_flags(const options *o, tk_context *tk) {
    const uint64_t hash = hash_flags(o, 0, IS_PATH | OWN_TO_RANK) + (o->checkpoint_dir ? 1 : 0);
    const double own = (uint32_t)(hash ^ hash >> 32);
    double sum = own;
    tk_sum_over(tk, TK_GROUP_WORLD, &sum, 1);
    if (sum != own * tk_world_of(tk).size) tk_fail(tk, "the ranks were started with different flags");
}

void print_layout(const options *o, const tk_context *tk) {
    const tk_world world = tk_world_of(tk);
    if (world.size == 1) return;
    const int shards = tk_place_in(tk, TK_GROUP_SHARD).size;
    printf("%d ranks over %s: data %lld x tensor %d%s", world.size, world.transport, (long long)o->data_ranks,
           o->layout.tensor, o->sequence_parallel && o->layout.tensor > 1 ? " with sequence parallelism" : "");
    if (o->layout.context > 1) printf(" x context %d", o->layout.context);
    if (o->layout.pipeline > 1) printf(" x pipeline %d", o->layout.pipeline);
    if (o->layout.pipeline > 1 && o->layout.virtual_stages > 1)
        printf(" with %d chunks each", o->layout.virtual_stages);
    if (o->layout.expert > 1) printf(", experts over %d", o->layout.expert);
    if (shards > 1) printf(", ZeRO stage %d in groups of %d", o->layout.zero_stage, shards);
    printf("\n");
    if (o->backend && strcmp(world.transport, "NCCL") != 0)
        notice(
            "the ranks exchange through host memory, which is slow: NCCL has to be built in, with a GPU for each rank");
}
