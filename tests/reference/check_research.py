"""Compares examples/research and LoRA with PyTorch:  python tests/reference/check_research.py BUILD [FOLDER]

The experiments train on FOLDER's tinyshakespeare.txt, or else on the pages of docs/. PyTorch computes in fp64.
"""

import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import research_models as models
import research_optimizers as optimizers
import torch
import transformers
from check_runs import check, read_checkpoint, results, rows_of, slices_of, train
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
# Relative errors. That of a tensor is its difference's norm over its own, or over that of its change in training.
LOSS_LIMIT, GRADIENT_LIMIT, WEIGHT_LIMIT = 1e-6, 2e-5, 2e-4
# In nats, how far the loss has to fall below the entropy of single bytes.
MARGIN = 0.3
LESSON = {"context": 32, "batch": 8, "steps": 160, "lr": 5e-3}
LESSONS = {
    **dict.fromkeys(models.MODELS, LESSON),
    "masked_lm": {"layers": 1, "context": 16, "batch": 32, "steps": 600, "lr": 4e-3},
    "encoder_decoder": {"context": 8, "batch": 32, "steps": 400, "lr": 3e-3},
    "muon": LESSON,
    "onebit_adam": {"layers": 1, "context": 16, "batch": 32, "steps": 120, "lr": 6e-3, "nproc": 2},
}
# Between them, they change each key of GPT-NeoX's sparsity_config. The context ends inside a block of 3.
SPARSITIES = [
    {"sparsity_block": 2},
    {"sparsity_block": 3, "num_local_blocks": 5, "num_global_blocks": 2, "num_random_blocks": 3}
    | {"num_sliding_window_blocks": 6, "local_window_blocks": [1, 4, 3], "global_block_indices": [2, 9]},
    {"sparsity_block": 2, "num_sliding_window_blocks": 1, "num_global_blocks": 0, "num_random_blocks": 2}
    | {"global_block_indices": [1, 11], "global_block_end_indices": [4, 13], "different_layout_per_head": 1},
]


def report(holds, what):
    check(holds, what)
    if holds:
        print(f"ok: {what}")


def within(what, **errors):
    """Each keyword has a limit, and errors by name. A NaN is the worst."""
    holds, parts = True, []
    for kind, (limit, values) in errors.items():
        name = max(values, key=lambda name: math.inf if math.isnan(values[name]) else values[name])
        holds &= values[name] < limit
        parts.append(f"{kind} {values[name]:.1e}" + ("" if values[name] < limit else f" ({name})"))
    report(holds, f"{what}: {', '.join(parts)}")


def error(got, want, start=0):
    return ((got - want).norm() / (want - start).norm()).item()


def tensors_of(folder, kind):
    return models.under(f"{kind}/", {key: torch.tensor(x).double() for key, x in read_checkpoint(folder).items()})


class Run:
    """A run of build/research, which goes on from its checkpoints."""

    def __init__(self, scratch, text, idea, **flags):
        self.text, self.idea, self.folder = text, idea, Path(tempfile.mkdtemp(dir=scratch))
        self.flags = {"layers": 2, "width": 32, "heads": models.HEADS, "seed": models.SEED, "shuffle": 0} | flags
        self.bytes = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8)
        self.lines, self.checkpoint = [], None

    def go_to(self, step):
        """Returns the weights after that step."""
        flags = self.flags | {"idea": self.idea, "text": self.text, "checkpoint_dir": self.folder, "stop_after": step}
        words = [f"--{name}={value}" for name, value in flags.items()]
        command = [Path(sys.argv[1], "research"), "--threads=1", "--logging_freq=1", *words]
        for line in subprocess.check_output(command, text=True, timeout=300).splitlines():
            self.lines.append(dict(zip(line.split()[::2], map(float, line.split()[1::2]), strict=True)))
        self.checkpoint = self.folder / f"step-{step}"
        return {name: weight.requires_grad_() for name, weight in tensors_of(self.checkpoint, "weights").items()}

    def examples(self, first, count):
        context = self.flags["context"]
        windows = self.bytes.unfold(0, context + 1, context)[first : first + count]
        return models.examples(self.idea, windows.long(), first)

    def gradients(self, weights, step, replica=0, replicas=1):
        """The loss on a replica's share of that step's batch, and its gradients."""
        share = self.flags["batch"] // replicas
        examples = self.examples(((step - 1) * replicas + replica) * share, share)
        loss = models.loss_of(models.MODELS.get(self.idea, models.llama), weights, *examples)
        return loss.item(), dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))

    def lr(self, step):
        """These runs are too short to warm up for more than a step."""
        warmup = self.flags["steps"] / 20
        progress = max(0, step - 1 - warmup) / (self.flags["steps"] - warmup)
        return self.flags["lr"] * (1 + math.cos(math.pi * progress)) / 2

    def errors(self, step, loss, norm):
        line = self.lines[step - 1]
        return {f"step {step}": abs(line["loss"] / loss - 1)}, {f"step {step}": abs(line["norm"] / norm - 1)}


def norm_of(gradients):
    return math.hypot(*(gradient.norm().item() for gradient in gradients.values()))


def clipped(gradients, norm, limit):
    factor = min(1, limit / (norm + 1e-6)) if limit else 1
    return {name: factor * gradient for name, gradient in gradients.items()}


def check_patterns():
    """What GPT-NeoX's patterns show to block 9."""
    rows = {"local": {7, 8, 9}, "sparse_fixed": {3, 7, 8, 9}, "sparse_variable": {0, 8, 9}, "bslongformer": {0, 8, 9}}
    rows["bigbird"] = {0, 8, 9} | models.random_blocks(1, 9, 0, 0)
    check({name: models.blocks_seen(name, 9, {}) for name in models.PATTERNS} == rows, "the patterns' row 9")


def trainer_flags(text, layers, context, batch):
    """For the model that build/research starts from."""
    flags = ["--model_type", "llama_v2", "--num_layers", layers, "--hidden_width", 32, "--num_heads", models.HEADS]
    flags += ["--max_context_width", context, "--train_batch_size", batch, "--training_dir", text]
    return [*flags, "--seed", models.SEED, "--threads", 1, "--precision", "fp32"]


def check_sparsity(scratch, text, config):
    """build/train, with a layer of each pattern. At a rate of 0 the weights stay as they were for the gradient."""
    folder, context = Path(tempfile.mkdtemp(dir=scratch)), 44
    flags = [*trainer_flags(text, len(models.PATTERNS), context, 1), "--attention_config", ",".join(models.PATTERNS)]
    flags += [f"--{key}={str(value).strip('[]').replace(' ', '')}" for key, value in config.items()]
    flags += ["--max_steps", 1, "--lr", 0, "--beta1", 0, "--grad_clip", 0, "--shuffle", 0]
    train(*flags, "--checkpoint_dir", folder, "--metrics_file", folder / "metrics")
    weights = {name: weight.requires_grad_() for name, weight in tensors_of(folder / "step-1", "weights").items()}
    kinds = (
        partial(models.sparse_layer, pattern=name, config=config, layer=i) for i, name in enumerate(models.PATTERNS)
    )
    window = torch.tensor([list(text.read_bytes()[: context + 1])])
    loss = models.loss_of(models.stack(*kinds), weights, window[:, :-1], window[:, 1:])
    loss.backward()
    errors = {name: error(got, weights[name].grad) for name, got in tensors_of(folder / "step-1", "adam.m").items()}
    losses = {"step 1": abs(rows_of(folder / "metrics")[0]["loss"] / loss.item() - 1)}
    within(f"the trainer with {config}", loss=(LOSS_LIMIT, losses), gradients=(GRADIENT_LIMIT, errors))


def check_gradients(new_run, idea):
    """With beta1 = 0, Adam's first moment is the gradient. Three steps first move the weights that start at 0 or 1.
    A few more would make all positions alike, and the queries' gradients too small for fp32 to resolve."""
    run = new_run(
        idea, layers=4 if idea == "encoder_decoder" else 2, context=48, batch=3, steps=8, lr=2e-3, beta1=0, clip=0
    )
    loss, want = run.gradients(run.go_to(3), 4)
    run.go_to(4)
    got = tensors_of(run.checkpoint, "adam.m")
    errors = {name: error(got[name], want[name]) for name in want}
    within(idea, loss=(LOSS_LIMIT, run.errors(4, loss, 1)[0]), gradients=(GRADIENT_LIMIT, errors))


def compare_steps(what, run, update, **more):
    """Both sides train from the same weights. update(weights, step) takes PyTorch's step, and returns loss and norm."""
    want = run.go_to(0)
    start = {name: weight.detach().clone() for name, weight in want.items()}
    losses, norms = {}, {}
    for step in range(1, run.flags["steps"] + 1):
        got = run.go_to(step)
        loss, norm = run.errors(step, *update(want, step))
        losses, norms = losses | loss, norms | norm
    errors = {name: error(got[name], want[name], start[name]) for name in want}
    within(what, loss=(LOSS_LIMIT, losses), norm=(GRADIENT_LIMIT, norms), weights=(WEIGHT_LIMIT, errors), **more)
    if run.flags["clip"]:
        check(all(line["norm"] > run.flags["clip"] for line in run.lines), f"{what}: every step is clipped")


def check_muon(new_run, **flags):
    run, muon = new_run("muon", context=16, batch=6, steps=6, lr=5e-3, **flags), None

    def update(weights, step):
        nonlocal muon
        muon = muon or optimizers.Muon(weights)
        loss, gradients = run.gradients(weights, step)
        muon.step(clipped(gradients, norm_of(gradients), flags["clip"]), run.lr(step))
        return loss, norm_of(gradients)

    compare_steps(f"muon with {flags}", run, update)


def check_onebit_adam(new_run, **flags):
    """Each tensor rank compresses its own part of a parameter. A frozen second moment that is nearly 0 is mostly
    rounding, and divides every later step. So the moments are compared when they freeze, and both sides keep ours."""
    run, states = new_run("onebit_adam", layers=1, context=16, batch=6, steps=7, lr=1e-3, **flags), {}
    tensor, freeze_step, frozen = flags.get("tensor", 1), 2, {}
    replicas = flags["nproc"] // tensor

    def update(weights, step):
        losses, gradients = zip(*(run.gradients(weights, step, r, replicas) for r in range(replicas)), strict=True)
        if step <= freeze_step:
            gradients = [{name: sum(g[name] for g in gradients) / replicas for name in weights}]
        norm = math.sqrt(sum(norm_of(g) ** 2 for g in gradients) / len(gradients))
        gradients = [clipped(g, norm, flags["clip"]) for g in gradients]
        manifest = json.loads((run.checkpoint / "manifest.json").read_text())
        paths = [run.checkpoint / name for name in manifest["files"]]
        for part in range(tensor):
            files = [load_file(path) for path in paths[part::tensor]]
            for key, _, places in slices_of(paths[part], manifest):
                kind, _, name = key.partition("/")
                if kind != "weights":
                    continue
                state = states.setdefault((name, part), optimizers.OneBitAdam(len(places), replicas))
                rows = torch.stack([g[name].flatten()[places] for g in gradients])
                if step <= freeze_step:
                    state.warm_up(rows[0])
                else:
                    own = f"onebit_adam.own/{name}"
                    state.exchange(rows, torch.stack([file[own] for file in files]) if replicas > 1 else None)
                if step == freeze_step:
                    ours = files[0][f"onebit_adam.1/{name}"].double().flatten()
                    frozen[name, part] = 0 if torch.equal(ours, state.v) else error(ours, state.v)
                    state.v = ours
                flat = weights[name].data.view(-1)
                flat[places] -= run.lr(step) * (state.direction() + optimizers.decay_of(weights[name]) * flat[places])
        return sum(losses) / replicas, norm

    compare_steps(f"onebit_adam with {flags}", run, update, frozen=(GRADIENT_LIMIT, frozen))


def check_both_sides(run, weights, entropy):
    """A masked byte is harder to guess once the text on either side of it is another sample's."""
    text = run.bytes[-1024 * 16 :].long().view(-1, 16)
    targets = torch.full_like(text, models.IGNORE).index_copy(1, torch.tensor([8]), text[:, 8:9])
    text = text.index_fill(1, torch.tensor([8]), models.EXTRA_TOKEN)
    other = text.roll(512, 0)
    inputs = text, torch.cat([other[:, :8], text[:, 8:]], 1), torch.cat([text[:, :8], other[:, 8:]], 1)
    whole, left, right = (models.loss_of(models.MODELS[run.idea], weights, x, targets).item() for x in inputs)
    costs = f"{whole:.2f}, {left:.2f} with a wrong left side, {right:.2f} with a wrong right"
    report(whole < min(entropy, left, right) - MARGIN, f"{run.idea}: a masked byte costs {costs}")


def check_source(run, weights, entropy):
    """No model of text comes near half a nat for each byte."""
    tokens, targets = run.examples(-256, 255)
    source, inputs = tokens.chunk(2, 1)
    swapped = torch.cat([source.roll(128, 0), inputs], 1)
    right, wrong = (models.loss_of(models.encoder_decoder, weights, x, targets).item() for x in (tokens, swapped))
    report(right < 0.5 and wrong > entropy, f"{run.idea}: {right:.3f} with the source, {wrong:.2f} with a wrong one")


def entropy_of(text):
    counts = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).bincount()
    return torch.special.entr(counts / counts.sum()).sum().item()


def check_learned(what, lines, entropy):
    """The loss is the mean over the last fifth of the steps."""
    loss = fmean(line["loss"] for line in lines[-len(lines) // 5 :])
    report(loss < entropy - MARGIN, f"{what} learns: {loss:.2f}, where single bytes have an entropy of {entropy:.2f}")


def check_learning(new_run, idea):
    run = new_run(idea, shuffle=1, **LESSONS[idea])
    weights, entropy = run.go_to(run.flags["steps"]), entropy_of(run.text)
    check_learned(idea, run.lines, entropy)
    with torch.no_grad():
        if idea == "masked_lm":
            check_both_sides(run, weights, entropy)
        if idea == "encoder_decoder":
            check_source(run, weights, entropy)


def check_lora_learning(scratch, text):
    """The base has learned the text backwards, which leaves it worse than single bytes on the text itself."""
    backwards, base = scratch / "backwards.txt", scratch / "base"
    backwards.write_text(text.read_text()[::-1])
    lesson = ["--max_steps", 400, "--lr", 1e-2]
    train(*trainer_flags(backwards, 2, 32, 8), *lesson, "--save_final_model", 1, "--model_dir", base)
    flags = ["--model_id", base, "--lora_rank", 8, "--training_dir", text, "--train_batch_size", 8, "--threads", 1]
    train(*flags, *lesson, "--metrics_file", base / "metrics")
    lines, entropy = rows_of(base / "metrics"), entropy_of(text)
    report(lines[0]["loss"] > entropy, f"LoRA starts from {lines[0]['loss']:.2f}")
    check_learned("LoRA", lines, entropy)


# The modules of a layer in transformers that each of our linears joins.
GPT2_LINEARS = {"qkv": ["attn.c_attn"], "out": ["attn.c_proj"], "up": ["mlp.c_fc"], "down": ["mlp.c_proj"]}
LLAMA_LINEARS = {"qkv": [f"self_attn.{x}_proj" for x in "qkv"], "up": ["mlp.gate_proj", "mlp.up_proj"]}


def loss_on_rows(model, rows):
    logits = [model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows]
    targets = [label for row in rows for label in row["labels"][1:]]
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(targets))


def check_lora(scratch, fixture, layers, linears, shared_a):
    folder, scratch = ROOT / "tests" / "fixtures" / fixture, Path(tempfile.mkdtemp(dir=scratch))
    rows, steps, lr, alpha = rows_of(folder / "rows.jsonl"), 5, 0.02, 5
    flags = ["--hf_pretrained_model_name_or_dir", folder, "--training_dir", folder / "rows.jsonl", "--threads", 1]
    flags += ["--train_batch_size", len(rows), "--max_context_width", 12, "--grad_clip", 0, "--warmup", 0]
    flags += ["--lora_rank", 3, "--lora_alpha", alpha, "--lora_layers", ",".join(f"*.{name}" for name in linears)]
    flags += ["--lr_decay_style", "constant", "--save_final_model", 1, "--precision", "fp32"]
    flags += ["--lora_shared_a", shared_a, "--whole_checkpoints", 1]
    train(*flags, "--lr", 0, "--max_steps", 1, "--checkpoint_dir", scratch / "start")
    train(
        *flags,
        "--lr",
        lr,
        "--max_steps",
        steps,
        "--checkpoint_dir",
        scratch / "end",
        "--metrics_file",
        scratch / "metrics",
    )
    start, got = (
        tensors_of(scratch / "start" / "step-1", "weights"),
        tensors_of(scratch / "end" / f"step-{steps}", "weights"),
    )

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float64)
    model, want = load(folder).requires_grad_(False), {}
    for i, layer in enumerate(model.get_submodule(layers)):
        for name, parts in linears.items():
            a, b = (
                want.setdefault(key, start[key].clone().requires_grad_())
                for key in (f"block.{i}.{name}.lora_{x}" for x in "ab")
            )
            optimizers.adapt([layer.get_submodule(part) for part in parts], a, b, alpha)
    check(
        {name for name in got if not torch.equal(got[name], start[name])} == set(want), f"{fixture}: only adapters move"
    )
    adamw, losses, norms = optimizers.adamw(want.values()), {}, {}
    for row in rows_of(scratch / "metrics"):
        loss = loss_on_rows(model, rows)
        loss.backward()
        norms[f"step {row['step']}"] = abs(row["grad_norm"] / norm_of({key: x.grad for key, x in want.items()}) - 1)
        optimizers.step_at(adamw, lr)
        losses[f"step {row['step']}"] = abs(row["loss"] / loss.item() - 1)
    merged = abs(loss_on_rows(load(scratch / "end" / "model"), rows) / loss_on_rows(model, rows) - 1).item()
    errors = {name: error(got[name], want[name], start[name]) for name in want}
    within(
        f"LoRA on {fixture}, with {'one A for a fused linear' if shared_a else 'an A for each part'}",
        loss=(LOSS_LIMIT, losses),
        norm=(GRADIENT_LIMIT, norms),
        adapters=(WEIGHT_LIMIT, errors),
        merged=(LOSS_LIMIT, {"loss": merged}),
    )


def main():
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        text = Path(sys.argv[2], "tinyshakespeare.txt") if sys.argv[2:] else scratch / "docs.txt"
        if not sys.argv[2:]:
            text.write_bytes(b"".join(page.read_bytes() for page in sorted(ROOT.glob("docs/*.md"))))
        new_run = partial(Run, scratch, text)
        check_patterns()
        for idea in models.MODELS:
            check_gradients(new_run, idea)
        for config in SPARSITIES:
            check_sparsity(scratch, text, config)
        check_muon(new_run, clip=0)
        check_muon(new_run, clip=0.2, nproc=2, zero_stage=1)
        check_muon(new_run, clip=0.2, nproc=3)
        for nproc, clip in (1, 0.2), (2, 0), (3, 0), (3, 0.2):
            check_onebit_adam(new_run, nproc=nproc, clip=clip)
        check_onebit_adam(new_run, nproc=4, tensor=2, clip=0.2)
        for idea in LESSONS:
            check_learning(new_run, idea)
        check_lora(scratch, "gpt2_tied", "transformer.h", GPT2_LINEARS, shared_a=1)
        for shared_a in 0, 1:
            check_lora(scratch, "llama", "model.layers", LLAMA_LINEARS, shared_a)
        check_lora_learning(scratch, text)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
