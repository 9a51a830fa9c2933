"""Compares fine-tuning on conversations, and talking, with TRL and transformers:

    python tests/reference/check_chat.py BUILD [FOLDER]

The model is SmolLM2-135M-Instruct if that can be downloaded, and otherwise a small random one with the same template.
FOLDER may hold chat/dummy_conversation.json. pip installs TRL and what it needs into the user's cache folder.
"""

import csv
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from packages import require_trl

trl = require_trl()  # transformers notes at its import which packages there are, so this comes first
# ruff: noqa: E402
import datasets
import peft
import pyarrow
import pyarrow.parquet
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZERS = Path(__file__).parent.parent / "fixtures" / "tokenizers"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SYSTEM = "Be brief."
EXCHANGES = [
    [("Say: Lima.", "Lima."), ("And in Japan?", '"東京" 🗼, that is\n\nTokyo.')],
    [("Spell cafe\u0301, please", " c-a-f-e\u0301\n")],
]


def messages(exchanges, parts=False):
    def turn(role, text):
        content = [{"type": "text", "text": piece} for piece in (text[:3], text[3:])] if parts else text
        return {"role": role, "content": content}

    turns = [turn(role, text) for pair in exchanges for role, text in zip(("user", "assistant"), pair, strict=True)]
    return [turn("system", SYSTEM), *turns]


def sharegpt(exchanges):
    turns = [
        {"from": who, "value": text} for pair in exchanges for who, text in zip(("human", "gpt"), pair, strict=True)
    ]
    return {"system": SYSTEM, "conversations": turns}


def alpaca(exchanges):
    (instruction, output), history = exchanges[-1], exchanges[:-1]
    return {"system": SYSTEM, "history": history, "instruction": instruction, "input": "", "output": output}


def cell(value):
    return value if isinstance(value, str) else json.dumps(value)


class Checks:
    def __init__(self, build, scratch):
        self.build, self.scratch, self.passed, self.failed = build, scratch, 0, 0

    def check(self, holds, text):
        print("ok:" if holds else "FAILED:", text, flush=True)
        self.passed, self.failed = self.passed + holds, self.failed + (not holds)

    def run(self, program, typed="", **flags):
        words = [f"--{name}={value}" for name, value in flags.items()]
        command = [self.build / program, "--device=cpu", "--precision=fp32", "--threads=1", *words]
        return subprocess.run(command, input=typed, stdout=subprocess.PIPE, text=True, check=True).stdout

    def train(self, **flags):
        """The losses of the steps, or else that of the validation."""
        metrics = self.scratch / "metrics"
        metrics.unlink(missing_ok=True)
        self.run("train", metrics_file=metrics, cache_dir=self.scratch / "cache", **flags)
        return [row.get("loss", row.get("val_loss")) for row in map(json.loads, metrics.read_text().splitlines())]

    def loss(self, model, data, **flags):
        return self.train(model_id=model, test_dir=data, max_steps=0, **flags)[0]

    def save(self, name, rows):
        path = self.scratch / name
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        elif name.endswith((".csv", ".tsv")):
            with path.open("w", newline="") as file:
                writer = csv.writer(file, "excel" if name.endswith(".csv") else "excel-tab")
                writer.writerows([rows[0], *(map(cell, row.values()) for row in rows)])
        elif name.endswith(".json"):
            path.write_text(json.dumps(rows, indent=2, ensure_ascii=False))
        elif name.endswith(".zst"):
            path.write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
        else:
            path.write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)
        return path

    def small_model(self, style, *tokens):
        base, folder = self.scratch / f"{style}-base", self.scratch / style
        shape = {"num_layers": 1, "hidden_width": 32, "max_context_width": 512, "initializer_range": 0.3}
        tokenizer = TOKENIZERS / f"{style}.json"
        self.run(
            "train",
            model_type="llama_v3",
            tokenizer=tokenizer,
            use_synthetic_data=1,
            max_steps=0,
            model_dir=base,
            **shape,
        )
        command = [
            self.build / "export",
            f"--model_id={base}",
            f"--add_tokens={','.join(tokens)}",
            f"--model_dir={folder}",
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return folder

    def chat_model(self):
        """What we are given as the model, and its folder."""
        try:
            files = [
                "config.json",
                "generation_config.json",
                "model.safetensors",
                "tokenizer.json",
                "tokenizer_config.json",
            ]
            paths = [hf_hub_download(NAME, file) for file in files]
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            print(f"using a small model, since {NAME} cannot be downloaded: {type(error).__name__}")
            folder = self.small_model("llama3", "<|im_start|>", "<|im_end|>")
            (folder / "chat_template.jinja").write_text((TEMPLATES / "smollm2.jinja").read_text())
            return folder, folder
        return NAME, Path(paths[0]).parent

    def compare_targets(self, style, template, *tokens):
        """Our targets, from the unmarked template, against transformers' mask from the marked one."""
        folder = self.small_model(style, *tokens)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        marked = (TEMPLATES / f"{template}_training.jinja").read_text()
        chats = [messages(exchanges)[1:] for exchanges in EXCHANGES]
        encoded = [
            tokenizer.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
            for chat in chats
        ]
        theirs = self.save(
            "ids.jsonl", [{key: row[key] for key in ("input_ids", "assistant_masks")} for row in encoded]
        )
        ours = self.save("chats.jsonl", [{"messages": chat} for chat in chats])
        same = self.loss(folder, ours, chat_template=TEMPLATES / f"{template}.jinja") == self.loss(folder, theirs)
        self.check(same, f"the targets of {template} with a tokenizer of {style}'s style")

    def compare_formats(self, model):
        rows = [{"messages": messages(exchanges)} for exchanges in EXCHANGES]
        want = self.loss(model, self.save("messages.jsonl", rows))
        files = {f"messages.{ending}": rows for ending in ("json", "jsonl.gz", "jsonl.zst", "parquet", "csv")}
        files["parts.parquet"] = [{"messages": messages(exchanges, parts=True)} for exchanges in EXCHANGES]
        files["sharegpt.json"] = [sharegpt(exchanges) for exchanges in EXCHANGES]
        files |= {f"alpaca.{ending}": [alpaca(exchanges) for exchanges in EXCHANGES] for ending in ("jsonl", "tsv")}
        for name, content in files.items():
            got = self.loss(model, self.save(name, content))
            self.check(got == want, f"{name} has the loss {got}, and JSONL {want}")

    def trl_trainer(self, model, folder, rows, **options):
        config = trl.SFTConfig(
            output_dir=str(self.scratch / "trl"),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        data = datasets.Dataset.from_list(rows)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        trainer = trl.SFTTrainer(model, config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def compare_with_trl(self, model, folder):
        """Both start from an adapter that we have trained for a step, and take the same further steps."""
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in map(messages, EXCHANGES)]
        theirs = self.trl_trainer(base, folder, rows).evaluate()["eval_loss"]
        ours = self.loss(model, self.save("completions.jsonl", rows))
        self.check(abs(ours - theirs) < 2e-5, f"prompts and completions: {ours:.6f}, and {theirs:.6f} in TRL")

        rows = [{"messages": messages(exchanges)} for exchanges in EXCHANGES]
        data, first = self.save("messages.jsonl", rows), self.scratch / "adapter"
        shared = {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "lr_scheduler_type": "linear"}
        shared |= {"weight_decay": 0.0, "adam_beta2": 0.999, "max_grad_norm": 1.0, "logging_steps": 1}
        self.train(model_id=model, training_dir=data, lora_rank=16, adapter_dir=first, max_steps=1, **shared)
        ours = self.train(model_id=first, training_dir=data, save_final_model=0, max_steps=3, **shared)
        adapted = peft.PeftModel.from_pretrained(base, first, is_trainable=True)
        trainer = self.trl_trainer(adapted, folder, rows, assistant_only_loss=True, max_steps=3, **shared)
        trainer.train()
        theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        self.check(worst < 1e-4 and ours[-1] < ours[0], f"LoRA on the answers: {ours}, and {theirs} in TRL")

        adapted.save_pretrained(self.scratch / "peft")
        ours, theirs = self.loss(self.scratch / "peft", data), trainer.evaluate()["eval_loss"]
        self.check(abs(ours - theirs) < 2e-5, f"the adapter that TRL trained: {ours:.6f}, and {theirs:.6f} in TRL")

    def compare_talk(self, model, folder):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        questions, chat = ["What is the capital of Peru?", "And of Japan?"], []
        for question in questions:
            chat.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            ids = theirs.generate(**prompt, max_new_tokens=12, repetition_penalty=1.2)[0, prompt.input_ids.shape[1] :]
            chat.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
        want = "".join(turn["content"] + "\n" for turn in chat[1::2])
        got = self.run(
            "generate", "\n".join(questions), model_dir=model, chat=1, max_new_tokens=12, repetition_penalty=1.2
        )
        self.check(got == want, f"a conversation: {got!r}" + ("" if got == want else f", not {want!r}"))

    def train_on_real_file(self, model, folder):
        flags = {"lora_rank": 16, "lr": 1e-3, "max_steps": 2, "train_batch_size": 2, "validation_batches": 1}
        losses = self.train(model_id=model, training_dir=folder, split="9,1", save_final_model=0, **flags)
        self.check(losses[-1] < losses[0], f"{folder}: the held-out loss goes from {losses[0]} to {losses[-1]}")


def main():
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        c = Checks(Path(sys.argv[1]), Path(scratch))
        c.compare_targets("llama2", "phi4", "<|im_start|>", "<|im_sep|>", "<|im_end|>")
        c.compare_targets("neox", "qwen2_5", "<|im_start|>", "<|im_end|>")
        c.compare_targets("gemma", "gemma3", "<start_of_turn>", "<end_of_turn>")
        model, folder = c.chat_model()
        c.compare_formats(model)
        c.compare_with_trl(model, folder)
        if model == NAME:
            c.compare_talk(model, folder)
        if len(sys.argv) == 3:
            c.train_on_real_file(model, Path(sys.argv[2], "chat"))
    print(f"{c.passed} passed, {c.failed} failed, 0 skipped")
    return int(c.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
