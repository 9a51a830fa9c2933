"""Compares adapters with PEFT's:  python tests/reference/check_adapters.py BUILD

Each case goes both ways. PEFT makes an adapter for a small random model, and the trainer takes one step from it, with
the loss and the gradients that PEFT has in fp64. PEFT then loads the trainer's adapter, and has to give its next loss.
"""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import packages
import torch
import transformers
from check_families import SIZES, TOKENS, randomized, run
from check_research import GRADIENT_LIMIT, LOSS_LIMIT, ROOT, error, report, within
from check_runs import results, rows_of, train
from safetensors.torch import load_file

peft = packages.require_peft()

SIZES = SIZES | {"num_hidden_layers": 2}
FUSED = {key: SIZES[key] for key in SIZES.keys() - {"head_dim", "num_key_value_heads", "intermediate_size"}}
CONFIGS = {
    "llama": SIZES,
    "qwen3": SIZES | {"attention_bias": True, "tie_word_embeddings": True},
    "gemma3_text": SIZES | {"sliding_window": 7},
    "gpt2": FUSED | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gpt_neox": FUSED | {"intermediate_size": 48},
    "phi3": SIZES,
}
EVERY_LINEAR = {"target_modules": "all-linear"}
CASES = [
    ("llama", {}),
    ("llama", EVERY_LINEAR | {"use_rslora": True, "modules_to_save": ["lm_head", "input_layernorm"]}),
    ("llama", {"target_modules": r".*\.1\..*(k|up)_proj|.*\.0\..*gate_proj"}),
    ("qwen3", EVERY_LINEAR | {"bias": "lora_only"}),
    ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 259}),
    (
        "gemma3_text",
        {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1], "modules_to_save": ["norm"]},
    ),
    ("gpt2", EVERY_LINEAR | {"fan_in_fan_out": True, "bias": "all", "modules_to_save": ["ln_f"]}),
    ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True}),
    ("gpt_neox", EVERY_LINEAR | {"bias": "lora_only", "modules_to_save": ["lm_head"]}),
    ("phi3", EVERY_LINEAR),
]
REFUSED = [
    ({"use_dora": True}, "use_dora"),
    ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
    ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
    ({"lora_bias": True}, "lora_bias"),
    ({"init_lora_weights": "olora"}, "olora"),
    ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.lora_A"),
]
# With so large an epsilon, the first step of Adam is all but the gradient itself, so the adapter shows the gradients.
ONE_STEP_OF_SGD = ["--lr", 1e6, "--adam_epsilon", 1e6, "--weight_decay", 0, "--grad_clip", 0, "--warmup", 0]
ONE_STEP_OF_SGD += ["--lr_decay_style", "constant", "--max_steps", 1]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def loss_of(model):
    return torch.nn.functional.cross_entropy(model.double().eval()(TOKENS).logits[0, :-1], TOKENS[0, 1:])


def tensors_of(folder):
    """Without the name that GPT-NeoX's head has in transformers 4, under which our adapters repeat it."""
    tensors = load_file(folder / "adapter_model.safetensors")
    return {key: tensor for key, tensor in tensors.items() if ".embed_out." not in key}


def with_adapter(base, folder, vocab_size=None):
    """PEFT only warns of a tensor that it misses, and passes over one that it has no place for."""
    model = load(base)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, folder)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    stored = tensors_of(folder).keys()
    repeated = {key for key in expected if ".original_module." in key or ".modules_to_save." in key}
    if stored != expected - repeated:
        report(False, f"PEFT and {folder} differ in {stored ^ (expected - repeated)}")
    return model


def make_adapter(base, folder, options):
    options = copy.deepcopy(options)
    model = load(base)
    model.resize_token_embeddings(options.pop("vocab_size", None), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def run_trainer(scratch, *flags):
    """Returns the first step's loss, if it takes one, and the loss at the end."""
    rows, metrics = scratch / "rows.jsonl", scratch / "metrics"
    rows.write_text(json.dumps({"input_ids": TOKENS[0].tolist()}) + "\n")
    metrics.unlink(missing_ok=True)
    flags += ("--training_dir", rows, "--test_dir", rows, "--train_batch_size", 1, "--metrics_file", metrics)
    train(*flags, "--precision", "fp32", "--threads", 1)
    lines = rows_of(metrics)
    return next((line["loss"] for line in lines if "grad_norm" in line), None), lines[-1]["val_loss"]


def relative(ours, theirs):
    return abs(ours / theirs.item() - 1)


def check_case(scratch, base, family, options):
    theirs, ours, merged = scratch / "theirs", scratch / "ours", scratch / "merged"
    model = make_adapter(base, theirs, options)
    first, second = run_trainer(scratch, "--model_id", theirs, *ONE_STEP_OF_SGD, "--adapter_dir", ours)
    loss = loss_of(model)
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter -= parameter.grad / (1 + parameter.grad.abs() / 1e6)
        start, got = tensors_of(theirs), tensors_of(ours)
        want = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        moved = [torch.cat([tensors[key].flatten().double() for key in got]) for tensors in (got, want, start)]
        run("export", "--model_id", ours, "--model_dir", merged)
        losses = {
            "PEFT's adapter": relative(first, loss),
            "our adapter": relative(second, loss_of(with_adapter(base, ours, options.get("vocab_size")))),
            "merged": relative(second, loss_of(load(merged))),
        }
    within(f"{family} with {options}", loss=(LOSS_LIMIT, losses), gradients=(GRADIENT_LIMIT, {"all": error(*moved)}))


def check_own_adapter(scratch, base, *flags):
    """An adapter that the trainer begins by itself."""
    folder = scratch / "ours"
    start = ["--model_id", base, "--lora_rank", 3, "--lora_alpha", 4.5, "--lr", 0.02, "--max_steps", 3]
    first, last = run_trainer(scratch, *start, *flags, "--adapter_dir", folder)
    errors = {"base": relative(first, loss_of(load(base))), "ours": relative(last, loss_of(with_adapter(base, folder)))}
    within(f"a new adapter on {base.name} with {' '.join(flags)}", loss=(LOSS_LIMIT, errors))


def check_first_release(scratch):
    """Its checkpoint has one A for q, k and v, and one for gate and up."""
    old = shutil.copytree(ROOT / "tests/fixtures/runs-1.0.0/lora", scratch / "old")
    places = ["--model_dir", old / "merged", "--adapter_dir", old / "adapter"]
    run("export", "--checkpoint", old / "saves", "--base_model", old / "base", *places)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(old / "adapter")
    merged, base = load(old / "merged").double(), load(old / "base").double()
    got, want, start = (model.double()(TOKENS[:, :32]).logits for model in (adapted, merged, base))
    within("a checkpoint of 1.0.0 as an adapter", logits=(LOSS_LIMIT, {"merged": error(got, want)}))
    report(error(start, want) > 100 * LOSS_LIMIT, "  and the base alone is far from that")


def check_refusal(scratch, base, options, word):
    make_adapter(base, scratch / "theirs", options)
    command = [Path(sys.argv[1], "generate"), "--model_dir", scratch / "theirs"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    report(result.returncode == 1 and word in result.stderr, f"{word} is refused by name")


def make_gemma_with_vision(folder):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=CONFIGS["gemma3_text"], vision_config=vision, mm_tokens_per_image=4)
    randomized(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(folder)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        bases = Path(name)

        def scratch():
            return Path(tempfile.mkdtemp(dir=name))

        for family, sizes in CONFIGS.items():
            config = transformers.AutoConfig.for_model(family, **sizes)
            randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(bases / family)
        make_gemma_with_vision(bases / "gemma3")
        for family, options in CASES:
            check_case(scratch(), bases / family, family, options)
        check_case(scratch(), bases / "gemma3", "gemma3", {"target_modules": r".*language_model.*[qv]_proj"})
        check_own_adapter(scratch(), bases / "llama", "--lora_shared_a", "1")
        check_own_adapter(scratch(), bases / "qwen3", "--lora_layers", "q_proj,up_proj", "--lora_trained", "*.bias")
        check_own_adapter(scratch(), bases / "gpt_neox", "--lora_trained", "head.*,tokens.*")
        check_first_release(scratch())
        for options, word in REFUSED:
            check_refusal(scratch(), bases / "llama", options, word)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
