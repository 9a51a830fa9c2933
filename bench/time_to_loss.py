"""Plots held-out loss against seconds of training on a text's bytes, and prints a Markdown table of the three runs.

The first two are nanoGPT's CPU recipe, in PyTorch and in build/train. The third is nanochat with Muon in build/train.
The last tenth of the text is held out. Only the steps are timed, in fp32, and not the validations between them.
Run it on a quiet machine, with a Python that has PyTorch. The plot is an SVG file.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from step_torch import Gpt

CONTEXT, BATCH, VALIDATIONS = 64, 12, 10
GPT2_SHAPE = {"num_layers": 4, "hidden_width": 128, "num_heads": 4, "vocab_size": 256, "max_context_width": CONTEXT}
STEPS, WARMUP, RATE, LAST_RATE, BETA2, DECAY = 2000, 100, 1e-3, 1e-4, 0.99, 0.1
NANOGPT = GPT2_SHAPE | {"max_steps": STEPS, "warmup_steps": WARMUP, "lr": RATE, "min_lr": LAST_RATE, "beta2": BETA2}
MUON = {
    "model_type": "nanochat",
    "optimizer": "muon",
    "num_layers": 2,
    "hidden_width": 64,
    "num_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 160,
    "max_steps": 460,
}


class Point(NamedTuple):
    seconds: float
    loss: float


class Curve(NamedTuple):
    name: str
    color: str
    points: list[Point]


def run_trainer(trainer: Path, folder: Path, flags: dict[str, object]) -> list[Point]:
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    flags = flags | {"training_dir": folder / "train.txt", "test_dir": folder / "held_out.txt", "metrics_file": metrics}
    flags |= {"validation_freq": int(str(flags["max_steps"])) // VALIDATIONS, "train_batch_size": BATCH}
    flags |= {"device": "cpu", "precision": "fp32", "save_final_model": 0}
    words = [f"--{name}={value}" for name, value in flags.items()]
    done = subprocess.run([trainer, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    points, seconds = [], 0.0
    for row in map(json.loads, metrics.read_text().splitlines()):
        if "val_loss" in row:
            points.append(Point(seconds, row["val_loss"]))
        else:
            seconds += row["step_ms"] / 1e3
    return points


def windows_of(path: Path) -> torch.Tensor:
    """Every window of a sample and its last target, as [start, CONTEXT + 1]."""
    return torch.tensor(list(path.read_bytes())).unfold(0, CONTEXT + 1, 1)


def rate_at(step: int) -> float:
    if step < WARMUP:
        return RATE * (step + 1) / WARMUP
    cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
    return LAST_RATE + cosine * (RATE - LAST_RATE)


def new_gpt2() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = Gpt(argparse.Namespace(**GPT2_SHAPE))
    for name, parameter in model.named_parameters():
        writes_residual = name.endswith(("mix.weight", "mlp.3.weight"))
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * len(model.layers)) if writes_residual else 0.02)
        elif name.endswith("bias"):
            torch.nn.init.zeros_(parameter)
    matrices = {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": DECAY}
    vectors = {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0}
    return model, torch.optim.AdamW([matrices, vectors], betas=(0.9, BETA2), fused=True)


def run_pytorch(folder: Path) -> list[Point]:
    training, held_out = windows_of(folder / "train.txt"), windows_of(folder / "held_out.txt")[::CONTEXT]
    model, adamw = new_gpt2()
    points, seconds = [], 0.0
    for step in range(STEPS):
        began = time.perf_counter()
        for group in adamw.param_groups:
            group["lr"] = rate_at(step)
        model(training[torch.randint(len(training), (BATCH,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        adamw.step()
        adamw.zero_grad()
        seconds += time.perf_counter() - began
        if (step + 1) % (STEPS // VALIDATIONS) == 0:
            with torch.no_grad():
                total = sum(model(batch).item() * len(batch) for batch in held_out.split(64))
            points.append(Point(seconds, total / len(held_out)))
    return points


class Plot:
    """The axes cover the curves, out to whole ticks."""

    WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 320, 60, 700, 20, 275
    LOSS_TICK = 0.2

    def __init__(self, curves: list[Curve]) -> None:
        self.curves = curves
        points = [point for curve in curves for point in curve.points]
        longest = max(point.seconds for point in points)
        self.time_tick = 10 * math.ceil(longest / 100)
        self.last_second = self.time_tick * math.ceil(longest / self.time_tick)
        self.lowest_tick = math.floor(min(point.loss for point in points) / self.LOSS_TICK)
        self.highest_tick = math.ceil(max(point.loss for point in points) / self.LOSS_TICK)

    def x(self, seconds: float) -> float:
        return round(self.LEFT + (self.RIGHT - self.LEFT) * seconds / self.last_second, 1)

    def y(self, loss: float) -> float:
        share = (loss / self.LOSS_TICK - self.lowest_tick) / (self.highest_tick - self.lowest_tick)
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * share, 1)

    def axes(self) -> list[str]:
        parts = []
        for tick in range(self.lowest_tick, self.highest_tick + 1):
            y = self.y(tick * self.LOSS_TICK)
            parts.append(f'<path d="M{self.LEFT} {y}H{self.RIGHT}" stroke="#ddd"/>')
            parts.append(f'<text x="{self.LEFT - 8}" y="{y + 4}" text-anchor="end">{tick * self.LOSS_TICK:.1f}</text>')
        for second in range(0, self.last_second + 1, self.time_tick):
            parts.append(f'<text x="{self.x(second)}" y="{self.BOTTOM + 18}" text-anchor="middle">{second}</text>')
        middle_x, middle_y = (self.LEFT + self.RIGHT) / 2, (self.TOP + self.BOTTOM) / 2
        parts.append(f'<text x="{middle_x}" y="{self.HEIGHT - 8}" text-anchor="middle">seconds of training</text>')
        parts.append(
            f'<text transform="translate(18 {middle_y}) rotate(-90)" text-anchor="middle">held-out loss</text>'
        )
        return parts

    def line(self, curve: Curve, place: int) -> list[str]:
        points = " ".join(f"{self.x(point.seconds)},{self.y(point.loss)}" for point in curve.points)
        end = curve.points[-1]
        label = f"{curve.name}: {end.loss:.2f} after {end.seconds:.1f} s"
        label_y = self.TOP + 22 + 20 * place
        return [
            f'<polyline points="{points}" fill="none" stroke="{curve.color}" stroke-width="2.5"/>',
            f'<circle cx="{self.x(end.seconds)}" cy="{self.y(end.loss)}" r="4" fill="{curve.color}"/>',
            f'<text x="{self.RIGHT - 6}" y="{label_y}" text-anchor="end" fill="{curve.color}">{label}</text>',
        ]

    def svg(self) -> str:
        size = f'width="{self.WIDTH}" height="{self.HEIGHT}"'
        parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">']
        parts += [f'<rect {size} fill="white"/>', *self.axes()]
        for place, curve in enumerate(self.curves):
            parts += self.line(curve, place)
        return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, for nanoGPT's published loss of 1.88")
    parser.add_argument("--plot", type=Path, default=Path("docs/time-to-loss.svg"))
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds train")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    text = args.text.read_bytes()
    trainer = args.build.resolve() / "train"
    threads: dict[str, object] = {"threads": args.threads}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut = len(text) * 9 // 10
        (folder / "train.txt").write_bytes(text[:cut])
        (folder / "held_out.txt").write_bytes(text[cut:])
        with_muon = run_trainer(trainer, folder, threads | MUON)
        curves = [
            Curve("PyTorch, nanoGPT's recipe", "#555555", run_pytorch(folder)),
            Curve("trainkit, the same recipe", "#0b62b0", run_trainer(trainer, folder, threads | NANOGPT)),
            Curve("trainkit, a smaller nanochat with Muon", "#c2410c", with_muon),
        ]
    args.plot.write_text(Plot(curves).svg())
    print("| | Held-out loss | Seconds | Speed-up |\n|---|---:|---:|---:|")
    for curve in curves:
        end = curve.points[-1]
        print(
            f"| {curve.name} | {end.loss:.3f} | {end.seconds:.1f} | {curves[0].points[-1].seconds / end.seconds:.1f}x |"
        )


if __name__ == "__main__":
    main()
