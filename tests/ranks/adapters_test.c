/* Adapters on the parts of fused linears give one process's numbers on any layout. */
#include "model/lora.h"
#include "ranks/scenario.h"
#include "unit/adapters.h"

/* A gated linear that the tensor group does not divide, on tokens that it may. */
static tk_tensor block_with_whole_gate(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    x = tk_gpt_block(tk, x, layer);
    const tk_linear_desc gated = {.width = layer->width, .activation = TK_SILU, .gated = true, .residual = x};
    return tk_linear(tk, "whole", x, gated);
}

/* Its outputs are a merged weight, whose k has no adapter. */
static void train_adapters(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tk_gpt_desc gpt = tiny_adapted(tk, TK_MISTRAL, "q_proj|v_proj|block.0.up|block.1.up.up|down_proj|*.whole");
    gpt.block = block_with_whole_gate;
    gpt.lora.dropout = 0.2;
    tk_model *model = tk_gpt(tk, gpt);
    if (!model) return;
    tiny_scramble_trained(model, 1);
    tk_set_recompute(model, (tk_recompute){.group = micro_batch ? 1 : 0});
    tiny_rows rows;
    scenario_train(model, scenario_batch(&rows, micro_batch), result);
    result->outputs.count = (gpt.heads + 2 * gpt.kv_heads) * gpt.head_size * gpt.width;
    tki_read_merged(model, "block.1.qkv.weight", 0, result->outputs.count, result->outputs.at);
}

TEST(adapters_on_parts_equal_one_process) { scenario_in_every_layout(train_adapters); }
