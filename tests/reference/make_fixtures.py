"""Writes tests/fixtures/ with transformers and torch.optim. Run it from the project root; it needs no network.

Each model folder is what save_pretrained writes, plus rows.jsonl and expected.safetensors. The expected values are
computed in fp64 from the fp32 weights, and stored under trainkit's names and in its layout.
A folder of another family has its loss and logits there, and its gradients as the weights of a second folder.
tests/unit/parity_test.c and tests/unit/schedule_test.c repeat the settings below.
"""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FIXTURES = Path("tests/fixtures")
VOCAB, CONTEXT, IGNORE = 19, 12, -100
ROW_LENGTHS = [12, 4, 9, 2, 7]
RATES = [0.01, 0.02, 0.015, 0.005]
CLIP = 1.0
LAYER_NAMES = {
    "transformer.": "",
    "wte.": "tokens.",
    "wpe.": "positions.",
    "ln_f.": "norm.",
    "lm_head.": "head.",
    "ln_1.": "norm1.",
    "ln_2.": "norm2.",
    "attn.c_attn.": "qkv.",
    "attn.c_proj.": "out.",
    "mlp.c_fc.": "up.",
    "mlp.c_proj.": "down.",
}


def in_trainkit_layout(prefix, named_tensors):
    """GPT-2's blocks store their matrices as [in, out], and trainkit as [out, in]."""
    result = {}
    for name, tensor in named_tensors:
        for theirs, ours in LAYER_NAMES.items():
            name = name.replace(theirs, ours)
        if name.startswith("h."):
            name, tensor = "block." + name[2:], tensor.t()
        result[f"{prefix}.{name}"] = tensor
    return result


def make_model(**options):
    config = transformers.GPT2Config(
        vocab_size=VOCAB,
        n_positions=CONTEXT,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=1,
        eos_token_id=2,
        **options,
    )
    model = transformers.GPT2LMHeadModel(config)
    with torch.no_grad():  # Biases of 0, gains of 1 and flat attention would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return model


def make_rows():
    rows = []
    for length in ROW_LENGTHS:
        ids = torch.randint(VOCAB, (length,)).tolist()
        rows.append({"input_ids": ids, "labels": [IGNORE if i % 4 == 2 else token for i, token in enumerate(ids)]})
    return rows


def collate(rows):
    def padded(lists, filler):
        return torch.tensor([values + [filler] * (CONTEXT - len(values)) for values in lists])

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], IGNORE),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
    }


def group_of(name, parameter):
    decay = 0.3 if ".wpe." in name else 0.1 if parameter.dim() == 2 else 0.0
    return {"params": [parameter], "weight_decay": decay, "lr_scale": 0.5 if ".h.0." in name else 1.0}


def train(prefix, model, batch, optimizer_class):
    model = copy.deepcopy(model)
    model.transformer.ln_f.bias.requires_grad_(False)
    groups = [group_of(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    # The keys' bias has a gradient of exactly 0, and the usual epsilon would turn its rounding noise into full steps.
    optimizer = optimizer_class(groups, betas=(0.8, 0.95), eps=1e-3)
    losses, norms = [], []
    for rate in RATES:
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP))
        for group in optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        optimizer.step()
    assert norms[0] > CLIP
    history = {f"{prefix}.losses": torch.stack(losses), f"{prefix}.norms": torch.stack(norms)}
    return history | in_trainkit_layout(prefix, model.named_parameters())


def save_floats(tensors, path):
    save_file({name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}, path)


def write_model(name, **options):
    torch.manual_seed(0)
    folder, model, rows = FIXTURES / name, make_model(**options), make_rows()
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model, batch = model.double(), collate(rows)
    expected = train("adamw", model, batch, torch.optim.AdamW) | train("adam", model, batch, torch.optim.Adam)
    output = model(**batch)
    output.loss.backward()
    expected |= {"logits": output.logits[:, :-1], "loss": output.loss.reshape(1)}
    expected |= in_trainkit_layout("gradient", ((name, p.grad) for name, p in model.named_parameters()))
    save_floats(expected, folder / "expected.safetensors")


def write_family(family, name=None, **options):
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, max_position_embeddings=CONTEXT, **shape | options
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa", experts_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    folder, rows = FIXTURES / (name or family), make_rows()
    model.save_pretrained(folder, max_shard_size=2000 if folder.name == "llama" else "1GB")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = model.double()(**collate(rows))
    output.loss.backward()
    save_floats({"logits": output.logits[:, :-1], "loss": output.loss.reshape(1)}, folder / "expected.safetensors")
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.float().save_pretrained(folder / "gradients")
    for extra in (*folder.rglob("generation_config.json"), folder / "gradients/config.json"):
        extra.unlink()


def curve(scheduler, *arguments, **options):
    """The first 60 rates of a schedule whose peak is 2."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    schedule, rates = scheduler(optimizer, *arguments, **options), []
    for _ in range(60):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return torch.tensor(rates)


def write_schedules():
    source = transformers.optimization
    curves = {
        "constant": curve(source.get_constant_schedule_with_warmup, 7),
        "linear_no_warmup": curve(source.get_linear_schedule_with_warmup, 0, 50),
        "cosine_cycles": curve(source.get_cosine_schedule_with_warmup, 7, 50, num_cycles=1.5),
        "polynomial": curve(source.get_polynomial_decay_schedule_with_warmup, 7, 50, lr_end=0.2),
        "polynomial_root": curve(source.get_polynomial_decay_schedule_with_warmup, 7, 50, lr_end=0.2, power=0.5),
        "inverse_sqrt_no_warmup": curve(source.get_inverse_sqrt_schedule, 0),
        "inverse_sqrt_timescale": curve(source.get_inverse_sqrt_schedule, 7, timescale=20),
    }
    for name, decay in {"wsd_cosine": "cosine", "wsd_linear": "linear", "wsd_sqrt": "1-sqrt"}.items():
        curves[name] = curve(source.get_wsd_schedule, 7, 30, num_stable_steps=13, decay_type=decay, min_lr_ratio=0.1)
    save_floats(curves, FIXTURES / "schedules.safetensors")


if __name__ == "__main__":
    write_model("gpt2_tied", n_layer=2, n_embd=16, n_head=2)
    write_model(
        "gpt2_untied",
        n_layer=1,
        n_embd=15,
        n_head=3,
        n_inner=21,
        activation_function="silu",
        layer_norm_epsilon=1e-2,
        tie_word_embeddings=False,
    )
    write_family("gpt_neox", hidden_size=16, rotary_pct=0.5)
    scaling = {"factor": 4.0, "low_freq_factor": 0.2, "high_freq_factor": 1.0, "original_max_position_embeddings": 8}
    rope = dict(rope_type="llama3", rope_theta=30.0, **scaling)
    write_family(
        "llama",
        head_dim=8,
        num_key_value_heads=1,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        rope_parameters=rope,
    )
    for heads, shared in [(6, 2), (8, 1), (4, 4)]:
        shape = {"hidden_size": 2 * heads, "num_attention_heads": heads, "num_key_value_heads": shared}
        write_family("llama", f"heads_{heads}_{shared}", **shape)
    write_family("mixtral", num_key_value_heads=1, num_local_experts=3, sliding_window=4)
    write_schedules()
