"""Compares a whole run of the trainer with the same run in transformers and torch.optim.

    python tests/reference/check_parity.py FAMILY PRECISION COMMAND...
    python tests/reference/check_parity.py - <LINES

Each of the LINES has the arguments of one check. They share one import of PyTorch, which takes longer than most checks.

COMMAND starts the trainer, with any launcher, device and layout: `mpirun -n 2 build/train --zero_stage 3`, for example.
transformers makes a small random model of the family. Both sides train it on the same rows of token ids, the reference
in fp64. The check compares each step's loss and gradient norm, and then how far each exported tensor has moved.

With `--optimizer muon` in COMMAND, the reference is torch.optim.Muon. That orthogonalizes in bf16 whatever its weights
are, so a run in fp32 is compared twice: with it as it is, to bf16's rounding, and with its cast to bf16 taken out.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers

VOCAB, CONTEXT, IGNORE = 101, 32, -100
STEPS, BATCH, MICRO_BATCH = 6, 16, 2
# The keys' bias has a gradient of exactly 0, and the usual epsilon would turn its rounding noise into full steps.
RATE, BETAS, EPSILON = 0.004, (0.8, 0.95), 1e-4
# Both are strong enough that a run without them fails.
DECAY, CLIP = 1.0, 0.5
MUON = {"muon_momentum": 0.9, "adam_lr": 0.002, "embedding_lr": 0.008}

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
GROUPED_QUERIES = SIZES | {"num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
FAMILIES = {
    # Its heads have 32 channels, which tensor cores serve.
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt_neox": SIZES | {"rotary_pct": 0.5},
    "llama": GROUPED_QUERIES,
    "mistral": GROUPED_QUERIES | {"sliding_window": 11},
    "mixtral": GROUPED_QUERIES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": GROUPED_QUERIES | {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    "qwen3": GROUPED_QUERIES | {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": GROUPED_QUERIES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    # Its heads have 256 channels, as the published models' have.
    "gemma3_text": GROUPED_QUERIES
    | {"sliding_window": 11, "sliding_window_pattern": 2, "final_logit_softcapping": 3.0},
    "smollm3": GROUPED_QUERIES | {"no_rope_layers": [1, 0]},
    # Some micro-batches are shorter than the original context, but every batch is longer.
    "phi3": GROUPED_QUERIES
    | {"partial_rotary_factor": 0.25, "original_max_position_embeddings": 20, "rope_parameters": LONGROPE},
    "granite": GROUPED_QUERIES
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "nanochat": GROUPED_QUERIES | {"final_logit_softcapping": 3.0},
}

# The most that one rounding changes a number by, as a share of it.
UNIT_ROUNDOFF = {"fp32": 2**-24, "bf16": 2**-9, "fp16": 2**-12}
# The relative errors allowed, in such units. About 64 roundings lie behind a gradient's element, and they add up to 8.
# In 16 bits, the loss is summed in fp32 over hundreds of tokens, whose errors average out. A tensor's movement gets
# more, because Adam magnifies the error of small elements.
UNITS_IN_16_BITS = {"loss": 1, "gradient norm": 8, "movement": 64}
# In fp32 the sums themselves round at this size. So do the weights, which are 100 times as large as their movement.
UNITS_IN_FP32 = {"loss": 4, "gradient norm": 16, "movement": 1024}


class Run(NamedTuple):
    losses: list[float]
    norms: list[float]
    weights: dict[str, torch.Tensor]


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="sdpa", experts_implementation="eager"
    )
    return model.double()


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def write_model(family, folder):
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=CONTEXT, **tokens, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Biases of 0, gains of 1 and flat attention would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(0.08 * torch.randn_like(parameter))
    model.save_pretrained(folder)


def write_rows(path):
    """Returns the ids and labels, as [step, sample, position]. Samples differ in how many of their labels count, so a
    run fails if it weights micro-batches or ranks equally, and not by their tokens."""
    ids = torch.randint(VOCAB, (STEPS, BATCH, CONTEXT))
    prompt_lengths = torch.randint(1, CONTEXT - 1, (STEPS, BATCH, 1))
    labels = ids.masked_fill(torch.arange(CONTEXT) < prompt_lengths, IGNORE)
    with path.open("w") as file:
        for row_ids, row_labels in zip(ids.flatten(0, 1), labels.flatten(0, 1), strict=True):
            print(json.dumps({"input_ids": row_ids.tolist(), "labels": row_labels.tolist()}), file=file)
    return ids, labels


def adamw_for(model):
    groups = [{"params": [p], "weight_decay": DECAY if p.ndim > 1 else 0.0} for p in model.parameters()]
    return torch.optim.AdamW(groups, lr=RATE, betas=BETAS, eps=EPSILON)


def matrices_in(name, tensor):
    """transformers keeps q, k, v and a dense MLP's gate apart, but stacks its experts, each with its gate."""
    if tensor.ndim == 2:
        return [tensor]
    return [half for expert in tensor for half in expert.chunk(2 if name.endswith("gate_up_proj") else 1)]


class MuonAndAdam:
    def __init__(self, model, scaling):
        parameters = dict(model.named_parameters())
        is_router = {name: name.endswith(".gate.weight") for name in parameters}
        self.stacks = {n: p for n, p in parameters.items() if ".layers." in n and p.ndim > 1 and not is_router[n]}
        self.matrices = [matrix for n, p in self.stacks.items() for matrix in matrices_in(n, p.detach())]
        self.muon = torch.optim.Muon(self.matrices, RATE, DECAY, MUON["muon_momentum"], adjust_lr_fn=scaling)
        groups = [
            {"params": [p], "lr": MUON["embedding_lr" if "embed_tokens" in name else "adam_lr"]}
            for name, p in parameters.items()
            if name not in self.stacks
        ]
        self.adam = torch.optim.Adam(groups, betas=BETAS, eps=EPSILON)

    def step(self):
        gradients = [matrix for name, p in self.stacks.items() for matrix in matrices_in(name, p.grad)]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        self.muon.step()
        self.adam.step()


def train_reference(model, optimizer, ids, labels):
    losses, norms = [], []
    for step in range(STEPS):
        model.zero_grad()
        logits = model(ids[step]).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[step, :, 1:].flatten())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
    return Run(losses, norms, weights_of(model))


def flag_in(command, name):
    return command[command.index(name) + 1] if name in command else None


def references(command, precision, folder, ids, labels):
    """Yields each reference's run, and the precision to whose rounding ours has to agree with it."""
    model = load(folder)
    if flag_in(command, "--optimizer") != "muon":
        yield train_reference(model, adamw_for(model), ids, labels), precision
        return
    scaling = flag_in(command, "--muon_lr_scaling") or "match_rms_adamw"
    yield train_reference(model, MuonAndAdam(model, scaling), ids, labels), "bf16"
    if precision == "fp32":
        model = load(folder)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            yield train_reference(model, MuonAndAdam(model, scaling), ids, labels), "fp32"


def train_ours(command, precision, scratch):
    """Returns None if the trainer fails."""
    flags = {
        "model_id": scratch / "start",
        "training_dir": scratch / "rows.jsonl",
        "cache_dir": scratch / "cache",
        "metrics_file": scratch / "metrics.jsonl",
        "model_dir": scratch / "end",
        "precision": precision,
        "initial_loss_scale": 256,
        "max_context_width": CONTEXT,
        "max_steps": STEPS,
        "global_batch_size": BATCH,
        "train_batch_size": MICRO_BATCH,
        "shuffle": 0,
        "lr": RATE,
        "lr_decay_style": "constant",
        "warmup": 0,
        "beta1": BETAS[0],
        "beta2": BETAS[1],
        "adam_epsilon": EPSILON,
        "weight_decay": DECAY,
        "grad_clip": CLIP,
    }
    if flag_in(command, "--optimizer") == "muon":
        flags |= MUON
    words = [f"--{name}={value}" for name, value in flags.items()]
    done = subprocess.run([*command, *words], capture_output=True, text=True, timeout=900)
    if done.returncode:
        print(f"  FAILED: the trainer ended with {done.returncode}:\n{done.stderr}")
        return None
    lines = [json.loads(line) for line in flags["metrics_file"].read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    losses = [step["loss"] or torch.nan for step in steps]
    norms = [step["grad_norm"] or torch.nan for step in steps]
    return Run(losses, norms, weights_of(load(scratch / "end")))


def worst_step(ours, theirs):
    errors = torch.tensor([abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)])
    return errors.max().item(), f"step {errors.argmax().item() + 1}"


def worst_tensor(start, ours, theirs):
    """Each tensor is measured by its own movement, so that a wrong gain or bias cannot hide behind the matrices."""
    names = list(theirs)
    errors = torch.stack([(ours[name] - theirs[name]).norm() / (theirs[name] - start[name]).norm() for name in names])
    return errors.max().item(), names[errors.argmax()]


def compare(start, ours, theirs, precision):
    """Prints the errors, and returns whether each is allowed."""
    errors = {
        "loss": worst_step(ours.losses, theirs.losses),
        "gradient norm": worst_step(ours.norms, theirs.norms),
        "movement": worst_tensor(start, ours.weights, theirs.weights),
    }
    units = UNITS_IN_FP32 if precision == "fp32" else UNITS_IN_16_BITS
    results = []
    for what, (error, place) in errors.items():
        limit = units[what] * UNIT_ROUNDOFF[precision]
        holds = error <= limit  # not so for a NaN
        print(f"  {'ok' if holds else 'FAILED'}: the {what} is off by {error:.1e} in {place}; {limit:.1e} is allowed")
        results.append(holds)
    return results


def check(family, precision, command):
    """Returns whether each comparison holds."""
    print(family, precision, *command, flush=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_model(family, scratch / "start")
        ids, labels = write_rows(scratch / "rows.jsonl")
        ours = train_ours(command, precision, scratch)
        if ours is None:
            return [False]
        start = weights_of(load(scratch / "start"))
        results = []
        for theirs, rounding in references(command, precision, scratch / "start", ids, labels):
            results += compare(start, ours, theirs, rounding)
    return results


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("precision", choices=UNIT_ROUNDOFF)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args(arguments)
    if not given.command:
        parser.error("the trainer's command is missing")
    return given


def main():
    lines = [sys.argv[1:]]
    if lines == [["-"]]:
        lines = [shlex.split(line) for line in sys.stdin]
    checks = [parse(arguments) for arguments in lines]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for given in checks:
        results += check(given.family, given.precision, given.command)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
