"""Compares DPO, GRPO, distillation and the reward model with PyTorch:  python check_post_training.py BUILD

Each example runs a few steps on small Llamas of bytes, and records its passes. transformers computes the same passes
in fp64, from the recorded weights, one padded batch at a time.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import transformers
from check_parity import UNIT_ROUNDOFF, UNITS_IN_16_BITS, UNITS_IN_FP32
from check_research import GRADIENT_LIMIT, error, report, within
from check_runs import results, train
from torch.nn import functional

IGNORE, GROUP = -100, 8
# The relative error allowed in a tensor's gradient. In bf16, it is what check_parity.py allows its movement.
GRADIENT_LIMITS = {"fp32": GRADIENT_LIMIT, "bf16": UNITS_IN_16_BITS["movement"] * UNIT_ROUNDOFF["bf16"]}
# Each is run beside one rank with no micro-batches. The last three are 2 x 2 ranks.
VARIANTS = [
    {"micro_batch": 2},
    {"nproc": 3},
    {"nproc": 4, "tensor": 2, "micro_batch": 2},
    {"nproc": 4, "pipeline": 2, "micro_batch": 2},
    {"nproc": 4, "tensor": 2, "context": 2},
]


def question(generator):
    digits = [generator.randint(1, 9) for _ in range(generator.randint(2, 4))]
    return f"The largest of {' '.join(map(str, digits))} is", digits


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_inputs(scratch):
    """The models have learned to answer with some digit, which is right one time in nine."""
    generator = random.Random(0)
    guesses = [{"prompt": question(generator)[0], "completion": f" {generator.randint(1, 9)}"} for _ in range(4000)]
    write_lines(scratch / "guesses.jsonl", guesses)
    for name, width, steps in ("policy", 64, 200), ("teacher", 96, 30):
        flags = ["--model_type", "llama_v2", "--num_layers", 2, "--hidden_width", width, "--num_heads", 4]
        flags += ["--max_context_width", 64, "--train_batch_size", 16, "--lr", 3e-3, "--max_steps", steps]
        flags += ["--training_dir", scratch / "guesses.jsonl", "--precision", "fp32", "--threads", 1]
        train(*flags, "--save_final_model", 1, "--model_dir", scratch / name)
    pairs = []
    for prompt, digits in (question(generator) for _ in range(200)):
        pairs.append({"prompt": prompt, "chosen": f" {max(digits)}", "rejected": " none" + "!" * digits[0]})
    write_lines(scratch / "pairs.jsonl", pairs)
    return pairs


def parameters_of(model):
    """The tensors of transformers' Llama that each of our parameters stacks."""
    trunk = model.model
    parts = {"tokens": [trunk.embed_tokens], "norm": [trunk.norm]}
    parts |= {"score": [model.score]} if hasattr(model, "score") else {"head": [model.lm_head]}
    for i, layer in enumerate(trunk.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts[f"block.{i}.norm1"] = [layer.input_layernorm]
        parts[f"block.{i}.qkv"] = [attention.q_proj, attention.k_proj, attention.v_proj]
        parts[f"block.{i}.out"] = [attention.o_proj]
        parts[f"block.{i}.norm2"] = [layer.post_attention_layernorm]
        parts[f"block.{i}.up"] = [mlp.gate_proj, mlp.up_proj]
        parts[f"block.{i}.down"] = [mlp.down_proj]
    return {f"{name}.weight": [module.weight for module in modules] for name, modules in parts.items()}


class Pass:
    def __init__(self, folder, number):
        self.folder, self.number = folder, number

    def read(self, name, kind=np.float32):
        return torch.tensor(np.fromfile(self.folder / f"{self.number}.{name}", kind))

    def batch(self):
        """The tokens, the targets and the attention mask, with their padding made plain."""
        lengths = self.read("lengths", np.int64)
        tokens, targets = (self.read(name, np.int32).long().view(len(lengths), -1) for name in ("tokens", "targets"))
        mask = torch.arange(tokens.shape[1]) < lengths[:, None]
        return tokens * mask, targets.masked_fill(~mask, IGNORE), mask

    def load_into(self, model, rounding=torch.float32):
        for name, parts in parameters_of(model).items():
            values = self.read(f"weights.{name}").to(rounding).split([part.numel() for part in parts])
            for part, value in zip(parts, values, strict=True):
                part.data.copy_(value.view_as(part))


def log_probs_of(model, tokens, targets, mask):
    logits = model(tokens, attention_mask=mask).logits
    return -functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


def dpo_loss(model, reference, recorded):
    rewards = 0.1 * (log_probs_of(model, *recorded.batch()) - log_probs_of(reference, *recorded.batch())).sum(1)
    return -functional.logsigmoid(rewards[::2] - rewards[1::2]).mean()


def reward_model_loss(model, _, recorded):
    tokens, _, mask = recorded.batch()
    scores = model(tokens.masked_fill(~mask, model.config.pad_token_id), attention_mask=mask).logits
    return -functional.logsigmoid(scores[::2] - scores[1::2]).mean()


def distill_loss(model, teacher, recorded):
    tokens, targets, mask = recorded.batch()
    counted = targets != IGNORE
    ours, theirs = (m(tokens, attention_mask=mask).logits[counted] for m in (model, teacher))
    kl = functional.kl_div((ours / 2).log_softmax(1), (theirs / 2).softmax(1), reduction="batchmean")
    return 0.25 * functional.cross_entropy(ours, targets[counted]) + 0.75 * 2**2 * kl


def advantages_of(tokens, targets):
    rewards = []
    for row, wanted in zip(tokens.tolist(), targets.tolist(), strict=True):
        digits = bytes(row).partition(b" is")[0].split()[3:]
        answer = re.match(rb"\s*\+?(\d+)", bytes(token for token in wanted if token != IGNORE))
        rewards.append(answer is not None and int(answer[1]) == max(map(int, digits)))
    groups = torch.tensor(rewards).double().view(-1, GROUP)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)


def grpo_loss(model, reference, recorded):
    """The sampler's log-probabilities are taken as recorded. check_sampling compares them."""
    tokens, targets, mask = recorded.batch()
    log_probs, advantages = log_probs_of(model, tokens, targets, mask), advantages_of(tokens, targets)
    ratios = (log_probs - recorded.read("old_log_probs").view_as(tokens)).exp()
    losses = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    difference = log_probs_of(reference, tokens, targets, mask) - log_probs
    return (losses + 0.02 * (difference.exp() - difference - 1))[targets != IGNORE].mean()


LOSSES = {"dpo": dpo_loss, "grpo": grpo_loss, "distill": distill_loss, "reward_model": reward_model_loss}


def load(folder, rounding=torch.float32, kind=transformers.AutoModelForCausalLM, **config):
    return kind.from_pretrained(folder, dtype=rounding, **config).double()


def run(scratch, program, **flags):
    """Returns the folder that it ran in, and what it printed."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    flags |= {"model": scratch / "policy", "output": "result"}
    if program.endswith("distill"):
        flags |= {"teacher": scratch / "teacher", "data": scratch / "guesses.jsonl"}
    elif not program.endswith("grpo"):
        flags |= {"data": scratch / "pairs.jsonl"}
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
    command = [Path(sys.argv[1], program).resolve(), *words]
    return folder, subprocess.check_output(command, cwd=folder, text=True, timeout=600)


def compare(scratch, example, precision, folder, whole_batches, what):
    """`whole_batches` is the folder of a run that recorded all samples, and not just its first rank's."""
    rounding = torch.bfloat16 if precision == "bf16" else torch.float32
    frozen = load(scratch / ("teacher" if example == "distill" else "policy"), rounding).requires_grad_(False)
    if example == "reward_model":
        kind = transformers.AutoModelForSequenceClassification
        model = load(scratch / "policy", kind=kind, num_labels=1, pad_token_id=255)
    else:
        model = load(scratch / "policy")
    losses, gradients = {}, {}
    for number in range(len(list(folder.glob("*.loss")))):
        recorded = Pass(folder, number)
        recorded.load_into(model, rounding)
        model.zero_grad()
        loss = LOSSES[example](model, frozen, Pass(whole_batches, number))
        loss.backward()
        # GRPO's loss is a sum of terms of about 1 that nearly cancel, so the error is relative to at least 1.
        losses[f"pass {number}"] = abs(recorded.read("loss", np.float64).item() - loss.item()) / max(loss.item(), 1)
        for name, parts in parameters_of(model).items():
            want = torch.cat([part.grad.flatten() for part in parts])
            gradients[f"{name} in pass {number}"] = error(recorded.read(f"gradients.{name}"), want)
    units = UNITS_IN_FP32 if precision == "fp32" else UNITS_IN_16_BITS
    unit = UNIT_ROUNDOFF[precision]
    # A group's advantages add up to 0, so GRPO's sums in fp32 are several times smaller than their terms.
    cancellation = 4 if (example, precision) == ("grpo", "fp32") else 1
    gradient_limit = cancellation * GRADIENT_LIMITS[precision]
    within(what, loss=(units["loss"] * unit, losses), gradients=(gradient_limit, gradients))


def check_start(scratch, example, folder):
    """The first pass has the pretrained weights."""
    pretrained, same = parameters_of(load(scratch / "policy")), True
    for name, parts in pretrained.items():
        if example != "reward_model" or name != "head.weight":
            want = torch.cat([part.flatten() for part in parts])
            same &= torch.equal(Pass(folder, 0).read(f"weights.{name}").double(), want)
    report(same, f"{example} starts from the folder's weights")


def check_pairs(example, folder, pairs):
    tokens, targets, _ = Pass(folder, 0).batch()
    prompts = [bytes(row).partition(b" is")[0].decode() + " is" for row in tokens.tolist()]
    texts = [bytes(token for token in row if token > 0).decode() for row in targets.tolist()]
    found = [{"prompt": prompts[i], "chosen": texts[i], "rejected": texts[i + 1]} for i in range(0, len(texts), 2)]
    report(prompts[::2] == prompts[1::2] and all(pair in pairs for pair in found), f"{example} reads whole pairs")


def check_sampling(scratch, folder):
    """A step's first pass has the weights that sampled. Its second has moved far enough for the clip to matter."""
    model, ratios = load(scratch / "policy"), []
    for recorded in Pass(folder, 0), Pass(folder, 1):
        recorded.load_into(model)
        tokens, targets, mask = recorded.batch()
        change = log_probs_of(model, tokens, targets, mask) - recorded.read("old_log_probs").view_as(tokens)
        ratios.append(change[targets != IGNORE].exp())
    within("grpo's sampler", probabilities=(2e-5, {"pass 0": (ratios[0] - 1).abs().max().item()}))
    report(((ratios[1] - 1).abs() > 0.2).any(), "grpo clips some ratios")


def check_example(scratch, example, pairs):
    flags = {"steps": 3, "lr": 1e-3, "batch": 32 if example == "grpo" else 8, "micro_batch": 0}
    alone, _ = run(scratch, f"recorded_{example}", **flags)
    compare(scratch, example, "fp32", alone, alone, f"{example} in fp32")
    check_start(scratch, example, alone)
    if example in ("dpo", "reward_model"):
        check_pairs(example, alone, pairs)
    if example == "grpo":
        check_sampling(scratch, alone)
    for variant in VARIANTS:
        folder, _ = run(scratch, f"recorded_{example}", **flags | variant)
        # After an update, rounding can tip one of GRPO's draws. So only its first step has to be the same.
        samples = example == "grpo"
        compare(scratch, example, "fp32", folder, folder if samples else alone, f"{example} with {variant}")
        passes = range(2 if samples else 3)
        losses = ([Pass(run, i).read("loss", np.float64).item() for i in passes] for run in (folder, alone))
        report(np.allclose(*losses, rtol=0, atol=1e-5), "  and it has the losses of one rank")
    folder, _ = run(scratch, f"recorded_{example}", **flags, bf16=1)
    compare(scratch, example, "bf16", folder, folder, f"{example} in bf16")


def check_learning(scratch):
    folder, log = run(scratch, "grpo", steps=400, lr=5e-4)
    rewards = [float(line.split()[3]) for line in log.splitlines()]
    first, last = fmean(rewards[:5]), fmean(rewards[-10:])
    report(first < 0.2 and last > 0.5, f"grpo's reward rises from {first:.2f} to {last:.2f}")

    generator, model, right = random.Random(1), load(folder / "result"), 0
    for prompt, digits in (question(generator) for _ in range(100)):
        right += model(torch.tensor([list(f"{prompt} ".encode())])).logits[0, -1].argmax() == ord(str(max(digits)))
    report(right > 50, f"its export answers {right} of 100 new questions in transformers")


def main():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        pairs = make_inputs(scratch)
        for example in LOSSES:
            check_example(scratch, example, pairs)
        check_learning(scratch)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
