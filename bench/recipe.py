"""Compares the default recipe of nanochat and Muon with GPT-2 and AdamW, which gets four times as many steps.

Each text and width gives a row of a Markdown table, with the losses on the last twentieth of the text.
Neither side is tuned: both take the trainer's default rates. The exit status is 1 if Muon's loss is ever the higher.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS_FOR_EACH_OF_MUONS = 4


def held_out_loss(trainer: Path, flags: dict[str, object]) -> float:
    with tempfile.NamedTemporaryFile("r") as metrics:
        flags = flags | {"split": "95,5", "save_final_model": 0, "metrics_file": metrics.name}
        words = [f"--{name}={value}" for name, value in flags.items()]
        done = subprocess.run([trainer, *words], capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return float(json.loads(metrics.readlines()[-1])["val_loss"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--widths", nargs="+", type=int, default=[128, 384])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=800, help="AdamW's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds train")
    args = parser.parse_args()

    trainer = args.build.resolve() / "train"
    muon_steps = args.steps // STEPS_FOR_EACH_OF_MUONS
    print(f"| Text | Width | GPT-2 and AdamW, {args.steps} steps | nanochat and Muon, {muon_steps} steps |")
    print("|---|---:|---:|---:|")
    always_lower = True
    for text in args.texts:
        for width in args.widths:
            shared = {"training_dir": text, "hidden_width": width, "num_layers": args.layers, "threads": args.threads}
            adamw = held_out_loss(trainer, shared | {"max_steps": args.steps})
            recipe = {"max_steps": muon_steps, "model_type": "nanochat", "optimizer": "muon"}
            muon = held_out_loss(trainer, shared | recipe)
            print(f"| {text.name} | {width} | {adamw:.3f} | {muon:.3f} |", flush=True)
            always_lower &= muon <= adamw
    return 0 if always_lower else 1


if __name__ == "__main__":
    sys.exit(main())
