"""Compares the document mask and batched generation with transformers:  python check_sequences.py BUILD

transformers runs each document and each prompt by itself. The check of generation downloads GPT-2. The
comparisons of check_measures.py run here too, so that torch is imported only once for both.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from check_measures import check_measures
from check_models import FILES
from check_research import GRADIENT_LIMIT, LOSS_LIMIT, norm_of, report, within
from check_runs import results, rows_of, train
from huggingface_hub import hf_hub_download
from torch.nn import functional

LENGTH, BATCH, END = 46, 4, 0  # Context parallelism has to pad this length.
SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": LENGTH, "initializer_range": 0.2, "bos_token_id": END, "eos_token_id": END}
CONFIGS = [
    transformers.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    transformers.MistralConfig(**SIZES, intermediate_size=48, num_key_value_heads=2, sliding_window=9),
]
LAYOUTS = [
    "",
    "--train_batch_size 1",
    "--nproc 2 --context_parallel_degree 2",
    "--nproc 3 --context_parallel_degree 3",
    "--nproc 8 --context_parallel_degree 2 --tensor_parallel_degree 2 --pipeline_parallel_degree 2",
]
PROMPTS = ["Hello", "The best way to learn a language is", "1, 2, 3,", "Once upon a time", "def main():", "Why"]
PROMPTS += [f"In the year {1500 + 53 * i}{', and then' * (i % 3)}" for i in range(10)]


def loss_on_documents(model, stream):
    """A sample starts afresh, and so does each token after an end token. The targets are the stream's."""
    total = 0
    for first in range(0, BATCH * LENGTH, LENGTH):
        starts = [first] + [i + 1 for i in range(first, first + LENGTH - 1) if stream[i] == END]
        for start, end in zip(starts, [*starts[1:], first + LENGTH], strict=True):
            logits = model(stream[None, start:end]).logits[0]
            total += functional.cross_entropy(logits, stream[start + 1 : end + 1], reduction="sum")
    return total / (BATCH * LENGTH)


def check_document_mask(scratch, config):
    generator, folder = random.Random(1), scratch / config.model_type
    sizes = [1, 17, 3, 70, 5, 1, 1, 30, 12, 25, 9, 40]
    texts = ["".join(generator.choices("abcdefgh ", k=size)) for size in sizes]
    (scratch / "documents.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    stream = torch.tensor([token for text in texts for token in [*text.encode(), END]])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    loss = loss_on_documents(model.double(), stream)
    loss.backward()
    norm = norm_of({name: weight.grad for name, weight in model.named_parameters()})

    def first_step(*more):
        metrics = scratch / "metrics"
        metrics.unlink(missing_ok=True)
        flags = ["--model_id", folder, "--training_dir", scratch / "documents.jsonl", "--max_context_width", LENGTH]
        flags += ["--global_batch_size", BATCH, "--shuffle", 0, "--max_steps", 1, "--precision", "fp32"]
        train(*flags, "--threads", 1, "--metrics_file", metrics, *more)
        return next(row for row in rows_of(metrics) if "loss" in row)

    report(abs(first_step()["loss"] / loss.item() - 1) > 100 * LOSS_LIMIT, "without the mask, the loss is another")
    for layout in LAYOUTS:
        row = first_step("--document_mask", 1, *layout.split())
        within(
            f"{config.model_type} with --document_mask 1 {layout}",
            loss=(LOSS_LIMIT, {"step 1": abs(row["loss"] / loss.item() - 1)}),
            norm=(GRADIENT_LIMIT, {"step 1": abs(row["grad_norm"] / norm - 1)}),
        )


def check_generation():
    for name in FILES:
        folder = Path(hf_hub_download("openai-community/gpt2", name)).parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stop = tokenizer.convert_tokens_to_ids(".")
    lines = subprocess.check_output([Path(sys.argv[1], "generate_batch"), folder, str(stop), *PROMPTS], text=True)
    same, errors, lengths = 0, {}, set()
    for prompt, line in zip(PROMPTS, lines.splitlines(), strict=True):
        ours = [(int(token), float(log_prob)) for token, log_prob in (item.split(":") for item in line.split())]
        ids, new = tokenizer(prompt).input_ids, [token for token, _ in ours]
        with torch.no_grad():
            log_probs = model(torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1].log_softmax(1)
        ends_rightly = stop not in new[:-1] and (new[-1] == stop or len(new) == 24)
        same += ends_rightly and log_probs.argmax(1).tolist() == new
        errors[prompt] = max(
            abs(math.expm1(got - row[token])) for row, (token, got) in zip(log_probs, ours, strict=True)
        )
        lengths.add(len(new))
    report(same == len(PROMPTS) and len(lengths) > 3, f"{same} of {len(PROMPTS)} samples are transformers' greedy text")
    # GPT-2's logits are near -100, where fp32's spacing is 8e-6, and each sums 768 terms.
    within("batched generation", probabilities=(5e-4, errors))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        for config in CONFIGS:
            check_document_mask(Path(name), config)
        check_measures(Path(name))
    check_generation()
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
