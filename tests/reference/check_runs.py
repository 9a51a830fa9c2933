"""Reads what a run leaves with other people's tools:  python tests/reference/check_runs.py BUILD [FOLDER]

TensorBoard reads the events. `safetensors` and `xxhash` read a checkpoint as docs/checkpoint-format.md describes it.
FOLDER may hold real files: neox-configs/, hf-configs/, tokenizers/neox-20B-tokenizer.json and tinyshakespeare.txt.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from packages import require
from safetensors import safe_open
from safetensors.numpy import load_file

TINY = "--num_layers 2 --hidden_width 16 --num_heads 2 --max_context_width 16 --train_batch_size 2 --threads 1"
# Pythia's are as published. The others are 12 w^2 + 13 w a layer, two embeddings of 50304 w, and the last norm.
PARAMETERS = {
    "pythia-14m": 14_067_712,
    "pythia-160m": 162_322_944,
    "neox-19M": 6 * (12 * 512**2 + 13 * 512) + 2 * 50304 * 512 + 2 * 512,
    "neox-125M": 12 * (12 * 768**2 + 13 * 768) + 2 * 50304 * 768 + 2 * 768,
}
LARGE_MODELS = {
    "llama-3.1-8b": (8_030_261_248, "--nproc 8 --zero_stage 3"),
    "mixtral-8x7b": (46_702_792_704, "--nproc 64 --pipeline_parallel_degree 4 --expert_parallel_degree 8"),
}
results = []


def check(holds, what):
    results.append(bool(holds))
    if not holds:
        print(f"FAILED {what}")


def train(*flags):
    command = [Path(sys.argv[1], "train"), "--device", "cpu", "--save_final_model", "0", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{command} failed: {done.stderr}")
    return done.stdout


def rows_of(metrics):
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def check_events(scratch):
    """The second run goes back to step 2, so TensorBoard has to drop the first one's steps 3 and 4."""
    accumulators = require("tensorboard.backend.event_processing.event_accumulator", "tensorboard")
    flags = [*TINY.split(), "--training_dir", __file__, "--test_dir", __file__, "--validation_freq", 2, "--timers", 1]
    flags += ["--tensorboard_dir", scratch / "events", "--metrics_file", scratch / "metrics", "--logging_freq", 1]
    (scratch / "questions").write_text('{"ctx": "a", "endings": ["b", "cd"], "label": 1}')
    flags += ["--multiple_choice_file", scratch / "questions"]
    train(*flags, "--max_steps", 4, "--checkpoint_dir", scratch / "saves", "--checkpoint_freq", 2)
    train(*flags, "--max_steps", 200, "--resume_from_checkpoint", scratch / "saves" / "step-2", "--lr", 0.01)
    events = accumulators.EventAccumulator(str(scratch / "events")).Reload()
    tags = {"loss": "Loss/train", "val_loss": "Loss/val", "lr": "LR/learning_rate", "grad_norm": "Norms/grad_norm"}
    tags |= {"param_norm": "Norms/param_norm", "val_bits_per_byte": "Loss/val_bits_per_byte"}
    tags |= {"acc": "MultipleChoice/acc", "acc_norm": "MultipleChoice/acc_norm"}
    tags |= {"consumed_tokens": "Progress/consumed_tokens"}
    for key, tag in tags.items():
        want = {row["step"]: row[key] for row in rows_of(scratch / "metrics") if key in row}
        got = events.Scalars(tag)
        check([event.step for event in got] == sorted(want), f"the steps of {tag}")
        check(np.allclose([event.value for event in got], list(want.values()), 2e-7, 0), f"the values of {tag}")
    check(
        {"Perf/TokensPerSec", "Timers/update_ms", "Progress/wall_seconds"} <= set(events.Tags()["scalars"]),
        "the tags of speed",
    )


def slices_of(path, manifest):
    """Each slice in a rank's file: its name, its values, and their places in the flat parameter."""
    with safe_open(path, "numpy") as file:
        notes = file.metadata()
    for key, values in load_file(path).items():
        kind, _, parameter = key.partition("/")
        if kind != "fp8" and not kind.endswith(".own"):
            place = json.loads(notes[f"weights/{parameter}"])
            rows = np.arange(np.prod(manifest["parameters"][parameter])).reshape(-1, place["row"])
            taken = np.hstack([rows[:, start : start + count] for start, count in place["runs"]]).ravel()
            yield key, values, taken[place["first"] :][: values.size]


def check_checksums(folder):
    digest = require("xxhash", "xxhash").xxh64_hexdigest
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    check(digest(b"".join(text.splitlines(keepends=True)[:-2])) == manifest["xxh64"], "the manifest's checksum")
    for name, entry in manifest["files"].items():
        content = (folder / name).read_bytes()
        check(entry == {"bytes": len(content), "xxh64": digest(content)}, f"the checksum of {name}")


def read_checkpoint(folder):
    """The weights and the optimizer's states, each whole, by their names in the files."""
    manifest, tensors = json.loads((folder / "manifest.json").read_text()), {}
    for name in manifest["files"]:
        for key, values, places in slices_of(folder / name, manifest):
            shape = manifest["parameters"][key.partition("/")[2]]
            tensors.setdefault(key, np.full(shape, np.nan, np.float32)).flat[places] = values
    return tensors


def check_checkpoints(scratch):
    """After one step, Adam's moments are m = (1 - beta1) g and v = (1 - beta2) g^2."""
    flags = [*TINY.split(), "--model_type", "gpt_neox", "--use_synthetic_data", 1, "--vocab_size", 37, "--max_steps", 1]
    flags += ["--nproc", 6, "--tensor_parallel_degree", 2, "--zero_stage", 3, "--precision", "bf16", "--grad_clip", 0]
    train(*flags, "--checkpoint_dir", scratch, "--save_final_model", 1, "--metrics_file", scratch / "metrics")
    check_checksums(scratch / "step-1")
    tensors, model = read_checkpoint(scratch / "step-1"), load_file(scratch / "model" / "model.safetensors")
    for ours, theirs in ("head", "embed_out"), ("block.1.down", "gpt_neox.layers.1.mlp.dense_4h_to_h"):
        check(np.array_equal(tensors[f"weights/{ours}.weight"], model[f"{theirs}.weight"]), f"{ours} as exported")
    weights, m, v = (
        np.concatenate([tensors[key].ravel() for key in sorted(tensors) if key.startswith(kind)])
        for kind in ("weights/", "adam.m/", "adam.v/")
    )
    exported = np.concatenate([tensor.ravel() for tensor in model.values()])
    check(np.array_equal(np.sort(weights), np.sort(exported)), "all weights as exported")
    check(np.isclose(np.linalg.norm(m) / 0.1, rows_of(scratch / "metrics")[0]["grad_norm"], 1e-5), "the first moments")
    check(np.allclose(v, (m / 0.1) ** 2 * 0.05, 1e-5, 1e-30), "the second moments")


def check_real_configs(scratch, folder):
    for name, count in PARAMETERS.items():
        plan = train("--config", folder / "neox-configs" / f"{name}.yml", "--dry_run", 1, "--vocab_size", 50304)
        check(json.loads(plan)["parameters"] == count, f"{name}: {plan}")
    flags = ["--config", folder / "neox-configs" / "neox-20B.yml", "--vocab_size", 50432, "--nproc", 96]
    plan = json.loads(train(*flags, "--dry_run", 1))
    check(plan["global_batch_size"] == 1536 and len(plan["stages"]) == 4, f"GPT-NeoX-20B: {plan}")
    for name, (count, layout) in LARGE_MODELS.items():
        (scratch / "config.json").write_bytes((folder / "hf-configs" / f"{name}.json").read_bytes())
        plan = train("--model_id", scratch, "--dry_run", 1, "--max_context_width", 4096, *layout.split())
        check(json.loads(plan)["parameters"] == count, f"{name}: {plan}")
    flags = ["--config", folder / "neox-configs" / "pythia-14m.yml", "--training_dir", folder / "tinyshakespeare.txt"]
    flags += ["--tokenizer", folder / "tokenizers" / "neox-20B-tokenizer.json", "--cache_dir", scratch / "cache"]
    flags += ["--train_batch_size", 1, "--max_context_width", 256, "--max_steps", 12, "--warmup_steps", 1]
    train(*flags, "--metrics_file", scratch / "metrics")
    first, *_, last = rows_of(scratch / "metrics")
    check(last["loss"] < first["loss"] - 1 and last["loss_scale"] == 4096, f"Pythia-14M went from {first} to {last}")


def main():
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    parts = [check_events, check_checkpoints]
    parts += [lambda scratch: check_real_configs(scratch, Path(sys.argv[2]))] * (len(sys.argv) - 2)
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
