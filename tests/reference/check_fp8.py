"""Compares FP8 training with transformers' GPT-2 under PyTorch's own float8 casts:  check_fp8.py BUILD

Everything but the products is fp32 on both sides. One element that rounds the other way would soon spread, so the
model is tiny, and its weights stay still while the scales move.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

STEPS, BATCH, CONTEXT, HISTORY = 5, 2, 6, 3
TEXT = Path("LICENSE")
FLAGS = (
    f"--device cpu --precision fp32 --num_layers 1 --hidden_width 16 --num_heads 2 --max_context_width {CONTEXT} "
    f"--initializer_range 0.2 --training_dir {TEXT} --shuffle 0 --train_batch_size {BATCH} --lr 0 --max_steps {STEPS} "
    f"--fp8 1 --fp8_amax_history_len {HISTORY} --save_final_model 1"
)
LAYERS = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


class Scaling:
    def __init__(self, dtype):
        self.dtype, self.top = dtype, torch.finfo(dtype).max
        self.scale, self.history = torch.tensor(1.0), []

    def round(self, x):
        self.history.insert(0, x.abs().max())
        return (x * self.scale).clamp(-self.top, self.top).to(self.dtype).float() / self.scale

    def update(self, algorithm):
        largest = max(self.history[: HISTORY if algorithm == "max" else 1])
        if largest > 0:
            self.scale = (self.top / largest.double()).float()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scalings):
        ctx.x, ctx.weight, ctx.scaling = scalings[0].round(x), scalings[1].round(weight), scalings[2]
        return ctx.x @ ctx.weight

    @staticmethod
    def backward(ctx, dy):
        dy = ctx.scaling.round(dy)
        return dy @ ctx.weight.T, ctx.x.flatten(0, 1).T @ dy.flatten(0, 1), None


def train(model, algorithm):
    """Returns each step's loss and gradient norm, and each layer's scalings."""
    scalings = {}
    for name, theirs in LAYERS.items():
        layer = model.transformer.h[0].get_submodule(theirs)
        own = scalings[name] = [Scaling(t) for t in (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)]
        layer.forward = lambda x, layer=layer, own=own: Product.apply(x, layer.weight, own) + layer.bias
    windows = torch.tensor(list(TEXT.read_bytes())).unfold(0, CONTEXT + 1, CONTEXT)
    steps = []
    for batch in windows[: STEPS * BATCH].view(STEPS, BATCH, -1):
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.transpose(1, 2), batch[:, 1:])
        loss.backward()
        steps.append((loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()))
        for own in scalings.values():
            for scaling in own:
                scaling.update(algorithm)
    return steps, scalings


def differences(build, folder, algorithm):
    files = f"--metrics_file {folder}/metrics --model_dir {folder}/model --checkpoint_dir {folder}/saves"
    flags = f"{FLAGS} {files} --fp8_amax_compute_algo {algorithm}"
    subprocess.run([build / "train", *flags.split()], check=True, stdout=subprocess.DEVNULL)
    ours = [(step["loss"], step["grad_norm"]) for step in map(json.loads, (folder / "metrics").open())]
    theirs, scalings = train(transformers.GPT2LMHeadModel.from_pretrained(folder / "model"), algorithm)
    saved = load_file(folder / f"saves/step-{STEPS}/rank-00000.safetensors")
    records = torch.stack([saved[f"fp8/block.0.{name}.weight"] for name in LAYERS])
    wanted = [[[s.scale, *s.history[:HISTORY]] for s in own] for own in scalings.values()]
    return {
        "losses and norms": (torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max(),
        "saved scales and histories": (records / torch.tensor(wanted) - 1).abs().max(),
    }


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for algorithm in ("max", "most_recent"):
        with tempfile.TemporaryDirectory() as folder:
            for what, error in differences(Path(sys.argv[1]), Path(folder), algorithm).items():
                results.append(bool(error < 1e-5))
                print("ok:" if results[-1] else "FAILED:", f"FP8 by {algorithm}: {what} are off by {error:.1e}")
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
