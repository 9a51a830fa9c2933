"""Reads exports with the transformers at hand:  python tests/reference/check_exports.py BUILD [4]

With 4, it uses transformers 4.57 instead, which pip first installs into the user's cache folder. Each export has to
give the trainer's own loss when its tokenizer's output goes straight into its model, as users write it.
"""

import json
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import packages

if sys.argv[2:] == ["4"]:
    packages.prefer_transformers_4()

import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

STYLES = Path("tests/fixtures/tokenizers")
TINY = {"num_layers": 1, "hidden_width": 32, "num_heads": 2, "max_context_width": 96, "lr": 0.01}
TEXT = "First Citizen:\n  cafe\u0301 \u0100 12345,   we  are\n\nready."
FAMILIES = ["gpt2", "gpt_neox", "llama_v2", "llama_v3", "mistral", "mixtral"]
# The newer families, each with an option that needs keys of its own.
YARN = {"rope_scaling_type": "yarn", "rope_scaling_original_max_position_embeddings": 12}
VARIED = {
    "qwen2": {"sliding_window": 5, "full_attention_layers": 10},
    "qwen3": YARN,
    "qwen3_moe": {"num_local_experts": 3, "num_experts_per_tok": 2, "dense_layers": 10, "norm_topk_prob": 0},
    "gemma3_text": {
        "sliding_window": 5,
        "full_attention_layers": 10,
        "final_logit_softcapping": 3,
        "rope_scaling_type": "linear",
    },
    "smollm3": {"unrotated_layers": 10},
    "phi3": {"rotary_pct": 0.5},
    "granite": {},
}


def edit_json(path, **members):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | members))


class Checks:
    def __init__(self, build, scratch):
        self.build, self.scratch, self.passed, self.failed, self.runs = build, scratch, 0, 0, 0

    def check(self, holds, text):
        print("ok:" if holds else "FAILED:", f"transformers {transformers.__version__}:", text, flush=True)
        self.passed += bool(holds)
        self.failed += not holds

    def run(self, program, **flags):
        words = [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run([self.build / program, *words], check=True, stdout=subprocess.DEVNULL)

    def train(self, ids, **flags):
        """Trains a step or two on one row of ids. Returns the export, and the trained model's loss on that row."""
        self.runs += 1
        folder = self.scratch / str(self.runs)
        folder.mkdir()
        for name in ["train.jsonl", "test.jsonl"]:
            (folder / name).write_text(json.dumps({"input_ids": ids}) + "\n")
        files = {"training_dir": "train.jsonl", "test_dir": "test.jsonl", "metrics_file": "log", "cache_dir": "cache"}
        files["checkpoint_dir"] = "saves"
        paths = {flag: folder / name for flag, name in files.items()}
        usual = {"device": "cpu", "precision": "fp32", "max_steps": 2, "train_batch_size": 1}
        self.run("train", **usual | paths | flags)
        self.run("export", checkpoint=folder / "saves", model_dir=folder / "model")
        shutil.rmtree(folder / "saves")
        lines = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
        return folder / "model", [line["val_loss"] for line in lines if "val_loss" in line][-1]

    def compare(self, name, ids, loader=transformers.AutoTokenizer, **flags):
        """`ids` are those of TEXT. Returns the export and its tokenizer."""
        folder, ours = self.train(ids, **flags)
        tokenizer = loader.from_pretrained(folder)
        model, notes = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        inputs = tokenizer(TEXT, return_tensors="pt")
        with torch.no_grad():
            theirs = model(**inputs, labels=inputs.input_ids).loss.item()
        same_ids = inputs.input_ids[0].tolist() == ids
        clean = not notes["missing_keys"] and not notes["unexpected_keys"]
        text = f"{name}: same ids {same_ids}, loads cleanly {clean}, loss {ours:.5f} and {theirs:.5f}"
        self.check(same_ids and clean and abs(ours - theirs) < 1e-4, text)
        return folder, tokenizer

    def families(self):
        for family, style in zip(FAMILIES, ["llama2", "llama3", "neox", "llama3", "llama2", "neox"], strict=True):
            path = STYLES / f"{style}.json"
            flags = TINY | {"model_type": family, "tokenizer": path, "initializer_range": 0.3}
            if family != "gpt2":
                flags["rotary_emb_base"] = 50
            folder, tokenizer = self.compare(f"{family} with {style}'s tokenizer", ids_from(path), **flags)
            end = transformers.AutoConfig.from_pretrained(folder).eos_token_id
            self.check(end is not None and tokenizer.eos_token_id == end, f"{family} has one end token")

    def newer_families(self):
        path = STYLES / "llama3.json"
        for family, options in VARIED.items():
            flags = TINY | {"model_type": family, "num_layers": 2, "tokenizer": path, "initializer_range": 0.3}
            # For a qwen2, version 5's AutoTokenizer splits text in Qwen's way, whatever the folder's files say.
            loader = transformers.PreTrainedTokenizerFast if family == "qwen2" else transformers.AutoTokenizer
            self.compare(f"{family} with {options}", ids_from(path), loader, **flags | options, rotary_emb_base=50)

    def bytes(self):
        folder, tokenizer = self.compare("a model of bytes", list(TEXT.encode()), **TINY)
        self.check(tokenizer.decode(list(TEXT.encode())) == TEXT, "bytes decode to their text")
        result = transformers.pipeline("text-generation", model=str(folder))("Once", max_new_tokens=4)
        self.check(result[0]["generated_text"].startswith("Once"), "a model of bytes runs in a pipeline")

    def newer_base(self):
        """A base in the keys that only transformers 5 writes, whose tokenizer's class would rebuild it."""
        path = STYLES / "llama2.json"
        base, _ = self.train(ids_from(path), **TINY, model_type="llama_v2", tokenizer=path, initializer_range=0.3)
        config = json.loads((base / "config.json").read_text())
        del config["rope_theta"], config["torch_dtype"]
        config |= {"dtype": "bfloat16", "rope_parameters": {"rope_type": "default", "rope_theta": 20}, "note": "kept"}
        (base / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "code.Model"}}))
        for kind in ["TokenizersBackend", "LlamaTokenizer"]:
            edit_json(base / "tokenizer_config.json", tokenizer_class=kind, extra_special_tokens=["<unk>"])
            name = f"a base of version 5 with {kind}"
            folder, _ = self.compare(name, ids_from(path), hf_pretrained_model_name_or_dir=base, lr=0.01)
        self.check(transformers.AutoConfig.from_pretrained(folder).note == "kept", "an unknown key is kept")

    def leading_space(self):
        whole = json.loads((STYLES / "neox.json").read_text())
        whole["pre_tokenizer"]["add_prefix_space"] = True
        path = self.scratch / "spaced.json"
        path.write_text(json.dumps(whole))
        self.compare("a tokenizer that puts a space in front", ids_from(path), **TINY, tokenizer=path)

    def real(self, name, files, **flags):
        base = self.scratch / name.replace("/", "-")
        base.mkdir()
        for file in files:
            (base / file).symlink_to(Path(hf_hub_download(name, file)).resolve())
        flags |= {"hf_pretrained_model_name_or_dir": base, "max_context_width": 96, "lora_rank": 2, "lr": 1e-3}
        folder, tokenizer = self.compare(name, ids_from(base / "tokenizer.json"), **flags)
        lost = (
            json.loads((base / "config.json").read_text()).keys()
            - json.loads((folder / "config.json").read_text()).keys()
        )
        self.check(not lost, f"{name} keeps the keys of its config, and loses {sorted(lost)}")
        (folder / "model.safetensors").unlink()
        return folder, tokenizer

    def real_models(self):
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        self.real("openai-community/gpt2", files)
        files += ["tokenizer_config.json", "special_tokens_map.json", "generation_config.json"]
        folder, tokenizer = self.real("HuggingFaceTB/SmolLM2-135M-Instruct", files, end_token="<|endoftext|>")
        named = [json.loads((folder / name).read_text())["eos_token_id"][0] for name in [files[0], files[-1]]]
        self.check(named == [0, 0] and tokenizer.eos_token_id == 0, "all files name the end token that was trained")
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        self.check("<|im_start|>user" in chat, "the chat template is kept")

    def fingerprint(self):
        """The number that the unit tests pin, from its definition. No tensor here is large enough to be sampled."""
        folder = Path("tests/fixtures/gpt2_tied")
        total = packages.require("xxhash", "xxhash").xxh64((folder / "config.json").read_bytes())
        stored = (folder / "model.safetensors").read_bytes()
        data = 8 + struct.unpack_from("<Q", stored)[0]
        for name, entry in sorted(json.loads(stored[8:data]).items()):
            if name != "__metadata__":
                total.update(f"{name}\0{entry['dtype']}\0".encode())
                total.update(struct.pack(f"<{len(entry['shape'])}q", *entry["shape"]))
                total.update(stored[data + entry["data_offsets"][0] : data + entry["data_offsets"][1]])
        pinned = f"0x{total.hexdigest()}" in Path("tests/unit/export_folder_test.c").read_text()
        self.check(pinned, f"the pinned fingerprint is {total.hexdigest()}")


def ids_from(path):
    return tokenizers.Tokenizer.from_file(str(path)).encode(TEXT).ids


def main():
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["4"]):
        sys.exit(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        c = Checks(Path(sys.argv[1]), Path(scratch))
        c.check(transformers.__version__.startswith("4.57.") or not sys.argv[2:], "this is the version to check")
        for part in [
            c.fingerprint,
            c.families,
            c.newer_families,
            c.bytes,
            c.newer_base,
            c.leading_space,
            c.real_models,
        ]:
            part()
    print(f"{c.passed} passed, {c.failed} failed, 0 skipped")
    return int(c.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
