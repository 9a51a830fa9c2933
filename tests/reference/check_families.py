"""Compares the families' options with transformers:  python tests/reference/check_families.py BUILD [FOLDER]

transformers makes small random models of bytes. Each has to give the trainer's loss, the same greedy text, and the same
logits again after an export. FOLDER may hold real configs in hf-configs/, whose parameters are counted.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from check_research import LOSS_LIMIT, report, within
from check_runs import results, rows_of, train

CONTEXT, PROMPT, NEW_TOKENS = 48, "Once upon", 30
SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 48, "max_position_embeddings": CONTEXT}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 3.0, "original_max_position_embeddings": 16}
# Generation crosses the original context, where LongRoPE changes its factors.
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9.5]}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 6, "sliding_window_pattern": 3}
MODELS = [
    ("qwen2", WINDOW | {"max_window_layers": 2}),
    ("qwen3", {"attention_bias": True, "head_dim": 12, "rope_parameters": YARN}),
    ("qwen3", {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.25, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen3_moe", EXPERTS | WINDOW | {"decoder_sparse_step": 2}),
    ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0, 3]}),
    ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}),
    ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_local_base_freq": 20.0}),
    ("smollm3", WINDOW | {"no_rope_layer_interval": 2}),
    ("phi3", {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 20, "rope_parameters": LONGROPE}),
    ("phi3", {"sliding_window": 7}),
    (
        "granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.6, "logits_scaling": 2.0},
    ),
    ("nanochat", {}),
    ("nanochat", {"attention_bias": True, "final_logit_softcapping": None, "rope_parameters": YARN}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.5}}),
]
TOKENS = torch.randint(256, (1, CONTEXT), generator=torch.Generator().manual_seed(0))


def run(program, *words):
    return subprocess.check_output([Path(sys.argv[1], program), *map(str, words)], timeout=300)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").double()


def randomized(model):
    """Biases of 0, gains of 1 and flat attention would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def greedy_text(model):
    """The whole prefix runs for each token, so nothing depends on a cache."""
    ids = list(PROMPT.encode())
    for _ in range(NEW_TOKENS):
        ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return bytes(ids[len(PROMPT) :])


def compare(name, folder, model):
    """`folder` holds the model. At a rate of 0, the export has to be the same function."""
    rows, metrics, export = folder.with_name("rows.jsonl"), folder.with_name("metrics"), folder.with_name("export")
    rows.write_text(json.dumps({"input_ids": TOKENS[0].tolist()}) + "\n")
    flags = ["--model_id", folder, "--training_dir", rows, "--train_batch_size", 1, "--max_steps", 1, "--lr", 0]
    flags += ["--precision", "fp32", "--threads", 1, "--metrics_file", metrics]
    train(*flags, "--save_final_model", 1, "--model_dir", export)
    ours = next(row["loss"] for row in rows_of(metrics) if "loss" in row)
    logits = model(TOKENS).logits[0]
    theirs = torch.nn.functional.cross_entropy(logits[:-1].double(), TOKENS[0, 1:]).item()
    exported = ((load(export)(TOKENS).logits[0] - logits).norm() / logits.norm()).item()
    within(name, loss=(LOSS_LIMIT, {"step 1": abs(ours / theirs - 1)}), export=(LOSS_LIMIT, {"logits": exported}))

    flags = ["--model_dir", folder, "--prompt", PROMPT, "--max_new_tokens", NEW_TOKENS, "--temperature", 0]
    text = run("generate", *flags, "--device", "cpu", "--precision", "fp32", "--threads", 1)
    report(text.removesuffix(b"\n") == greedy_text(model), "  and it gives transformers' greedy text")


def check_model(scratch, family, options):
    folder = Path(tempfile.mkdtemp(dir=scratch)) / "model"
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | options)))
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    compare(f"{family} with {options}", folder, load(folder))


def check_gemma_with_vision(scratch):
    """The published configs leave out the keys that have their defaults, and have those of transformers 4."""
    folder = Path(tempfile.mkdtemp(dir=scratch)) / "model"
    text = {"model_type": "gemma3_text", "vocab_size": 256, "hidden_size": 16, "intermediate_size": 24}
    text |= {"num_hidden_layers": 7, "sliding_window": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 9, "num_attention_heads": 1}
    config = {
        "text_config": text,
        "vision_config": vision | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    }
    model = transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(**json.loads(json.dumps(config))))
    randomized(model).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "gemma3"}))
    compare("the text model of a gemma3", folder, model.double())


def check_new_tokens(scratch):
    for spare_rows, tied in (0, False), (1, True), (5, False), (-1, True):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="tests/fixtures/tokenizers/neox.json")
        old = len(tokenizer)
        config = transformers.Qwen3Config(**SIZES | {"vocab_size": old + spare_rows, "tie_word_embeddings": tied})
        before = randomized(transformers.AutoModelForCausalLM.from_config(config))
        before.save_pretrained(folder / "old")
        tokenizer.save_pretrained(folder / "old")
        run("export", "--model_id", folder / "old", "--add_tokens", '<|user|>, <é "2">', "--model_dir", folder / "new")

        text = 'Hello<|user|> there<é "2">'
        tokenizer.add_tokens(["<|user|>", '<é "2">'], special_tokens=True)
        holds = transformers.AutoTokenizer.from_pretrained(folder / "new")(text).input_ids == tokenizer(text).input_ids
        after = load(folder / "new")
        for rows in "model.embed_tokens", "lm_head":
            was, now = before.get_submodule(rows).weight.double(), after.get_submodule(rows).weight
            kept = was[:old]
            want = torch.cat([kept, kept.mean(0).expand(old + 2 - len(kept), -1), was[old + 2 :]])
            holds &= now.shape == want.shape and torch.allclose(now, want, rtol=1e-7, atol=0)
        report(holds, f"two new tokens start at the mean, with {spare_rows} spare rows")


def check_counts(scratch, path):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    shutil.copy(path, folder / "config.json")
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    plan = train("--model_id", folder, "--dry_run", 1)
    count = json.loads(plan)["parameters"]
    report(count == theirs.num_parameters(), f"{path.name} has {count:,} parameters")


def main():
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for family, options in MODELS:
            check_model(scratch, family, options)
        check_gemma_with_vision(scratch)
        check_new_tokens(scratch)
        for path in sorted(Path(sys.argv[2]).glob("hf-configs/qwen*.json")) if sys.argv[2:] else []:
            check_counts(scratch, path)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
