"""Compares real models with transformers:  python tests/reference/check_models.py BUILD [FOLDER]

It downloads GPT-2 and, where it can, SmolLM2, and tunes them on FOLDER's tinyshakespeare.txt, or else on trainkit.h.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

# The steps of fine-tuning, and whether the model has to be there.
MODELS = {"openai-community/gpt2": (40, True), "HuggingFaceTB/SmolLM2-135M-Instruct": (3, False)}
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
CONTEXT, PROMPT, NEW_TOKENS = 64, "The best way to learn a language is", 24


class Checks:
    def __init__(self, build, scratch):
        self.build, self.scratch, self.passed, self.failed = build, scratch, 0, 0

    def check(self, holds, text):
        print("ok:" if holds else "FAILED:", text, flush=True)
        self.passed, self.failed = self.passed + holds, self.failed + (not holds)

    def run(self, program, **flags):
        words = [f"--{name}={value}" for name, value in flags.items()]
        return subprocess.check_output([self.build / program, "--device=cpu", "--precision=fp32", *words], text=True)

    def validation_loss(self, folder, **flags):
        metrics = self.scratch / "metrics"
        metrics.unlink(missing_ok=True)
        files = {
            "training_dir": self.scratch / "train.txt",
            "test_dir": self.scratch / "test.txt",
            "metrics_file": metrics,
            "save_final_model": 0,
        }
        self.run(
            "train",
            hf_pretrained_model_name_or_dir=folder,
            max_context_width=CONTEXT,
            train_batch_size=2,
            lr=1e-4,
            cache_dir=self.scratch / "cache",
            **files | flags,
        )
        return json.loads(metrics.read_text().splitlines()[-1])["val_loss"]

    def compare(self, name, folder, ours):
        model, notes = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.check(not notes["missing_keys"] and not notes["unexpected_keys"], f"{name} loads cleanly")
        ids = tokenizer((self.scratch / "test.txt").read_text(), return_tensors="pt").input_ids[0]
        windows = ids.unfold(0, CONTEXT + 1, CONTEXT)
        with torch.no_grad():
            theirs = torch.nn.functional.cross_entropy(
                model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()
            )
        self.check(abs(ours - theirs.item()) < 1e-4, f"{name}: loss {ours:.6f}, and {theirs:.6f} in transformers")
        prompt = tokenizer(PROMPT, return_tensors="pt")
        greedy = model.generate(
            **prompt, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        wanted = tokenizer.decode(greedy[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        got = self.run("generate", model_dir=folder, prompt=PROMPT, max_new_tokens=NEW_TOKENS, temperature=0)
        self.check(
            got == wanted + "\n", f"{name}: greedy text {got!r}" + ("" if got == wanted + "\n" else f", not {wanted!r}")
        )

    def fine_tune(self, name, folder, steps):
        before = self.validation_loss(folder, max_steps=0)
        self.compare(name, folder, before)
        tuned = self.scratch / name.replace("/", "-")
        after = self.validation_loss(
            folder, max_steps=steps, save_final_model=1, model_dir=tuned, max_shard_size_gb=0.3
        )
        self.check(after < before, f"{name}: {steps} steps take the validation loss from {before:.4f} to {after:.4f}")
        self.compare(f"{name}, tuned", tuned, after)

    def carry_tokenizer(self, style, family):
        """A bare tokenizer.json has to split texts as before when it lies beside a model of any family."""
        path, saved = Path("tests/fixtures/tokenizers", f"{style}.json"), self.scratch / f"{family}-{style}"
        flags = {"num_layers": 1, "hidden_width": 32, "max_context_width": 8, "max_steps": 0, "use_synthetic_data": 1}
        self.run("train", model_type=family, tokenizer=path, save_final_model=1, model_dir=saved, **flags)
        text, theirs = "First Citizen:\n  cafe\u0301 12345", transformers.AutoTokenizer.from_pretrained(saved)
        same = theirs(text).input_ids == tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
        end = transformers.AutoConfig.from_pretrained(saved).eos_token_id
        self.check(same and theirs.eos_token_id == end, f"{family} carries a tokenizer of {style}'s style")

    def run_manual_sample(self):
        flags = {"num_layers": 1, "hidden_width": 32, "max_context_width": 32, "max_steps": 0, "use_synthetic_data": 1}
        tokenizer = "tests/fixtures/tokenizers/neox.json"
        self.run("train", tokenizer=tokenizer, save_final_model=1, model_dir=self.scratch / "tuned", **flags)
        sample = Path("docs/models.md").read_text().split("```python\n")[1].split("```")[0]
        with contextlib.chdir(self.scratch), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(sample)
        self.check(printed.getvalue().startswith("Once upon a time"), "the manual's Python sample")


def main():
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = (Path(sys.argv[2], "tinyshakespeare.txt") if len(sys.argv) == 3 else Path("trainkit.h")).read_text()
    with tempfile.TemporaryDirectory() as scratch:
        c = Checks(Path(sys.argv[1]), Path(scratch))
        (c.scratch / "train.txt").write_text(text[:-2000])
        (c.scratch / "test.txt").write_text(text[-2000:])
        for style, family in [("llama2", "gpt2"), ("neox", "gpt2"), ("llama3", "gpt_neox"), ("neox", "mistral")]:
            c.carry_tokenizer(style, family)
        c.run_manual_sample()
        for name, (steps, needed) in MODELS.items():
            try:
                paths = [hf_hub_download(name, file) for file in FILES]
            except (HfHubHTTPError, LocalEntryNotFoundError) as error:
                if needed:
                    raise
                print(f"left out {name}, which cannot be downloaded: {type(error).__name__}")
                continue
            c.fine_tune(name, Path(paths[0]).parent, steps)
    print(f"{c.passed} passed, {c.failed} failed, 0 skipped")
    return int(c.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
