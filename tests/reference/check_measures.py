"""Compares bits a byte and multiple choice with transformers:  python tests/reference/check_measures.py BUILD MODEL

MODEL is the name of a pretrained model, such as openai-community/gpt2. check_sequences.py runs the same comparisons on
small random models. The questions in tests/fixtures/questions.jsonl and their labels were written by a language model.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from check_models import FILES
from check_research import report, within
from check_runs import results, rows_of, train
from huggingface_hub import hf_hub_download

FIXTURES = Path(__file__).parent.parent / "fixtures"
QUESTIONS = FIXTURES / "questions.jsonl"
SIZES = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2}
# The first model's context is shorter than most questions, and than some endings. The second one's tokenizer adds a
# begin token and a space before each text, and has tokens that span the end of a context.
RANDOM_MODELS = {
    "neox": transformers.GPT2Config(**SIZES, max_position_embeddings=33, bos_token_id=0, eos_token_id=1),
    "llama2": transformers.LlamaConfig(**SIZES, max_position_embeddings=256, intermediate_size=48, eos_token_id=2),
}
# Each sum has tens of terms, whose logits in fp32 are right to about 1e-6 of their size.
RANDOM_LIMIT = 1e-5
# GPT-2's logits are near -100, where fp32's spacing is 8e-6, and an ending's log-likelihood may be as small as -1.
PRETRAINED_LIMIT = 1e-4


def context_of(question):
    if "ctx" in question:
        return question["ctx"]
    return " ".join(part for part in (question["ctx_a"], question["ctx_b"]) if part)


def tokens_of(tokenizer, context, ending):
    """A byte-level tokenizer gets the two texts apart, as in llm.c. The others would add a second space that way."""
    given = tokenizer.encode(context).ids
    if isinstance(tokenizer.decoder, tokenizers.decoders.ByteLevel):
        return given, tokenizer.encode(" " + ending, add_special_tokens=False).ids
    whole = tokenizer.encode(f"{context} {ending}").ids
    while whole[: len(given)] != given:
        given.pop()
    return given, whole[len(given) :]


@torch.no_grad()
def log_likelihood(model, given, scored):
    """Where the model's context is too short, this follows the rule in docs/evaluation.md."""
    context = model.config.max_position_embeddings
    at_once = len(scored) if len(scored) <= context else math.ceil(context / 2)
    total = 0
    for start in range(0, len(scored), at_once):
        targets = scored[start : start + at_once]
        inputs = (given + scored[: start + len(targets)])[:-1][-context:]
        logits = model(torch.tensor([inputs]), logits_to_keep=len(targets)).logits[0]
        total += logits.double().log_softmax(1)[range(len(targets)), targets].sum().item()
    return total


def validate(scratch, folder, *flags):
    metrics = scratch / "metrics"
    metrics.unlink(missing_ok=True)
    train(
        "--model_id", folder, "--max_steps", 0, "--precision", "fp32", "--threads", 1, "--metrics_file", metrics, *flags
    )
    return rows_of(metrics)[0]


def best_of(scores):
    return scores.index(max(scores))


def compare_multiple_choice(scratch, name, folder, model, tokenizer, limit):
    scores = scratch / "scores"
    scores.unlink(missing_ok=True)
    ours = validate(scratch, folder, "--multiple_choice_file", QUESTIONS, "--multiple_choice_scores", scores)
    questions, errors, same, right = rows_of(QUESTIONS), {}, 0, {"acc": 0, "acc_norm": 0}
    for number, (question, row) in enumerate(zip(questions, rows_of(scores), strict=True)):
        pairs = [tokens_of(tokenizer, context_of(question), ending) for ending in question["endings"]]
        sums = [log_likelihood(model, given, scored) for given, scored in pairs]
        counts = [len(scored) for _, scored in pairs]
        by_sum = best_of(sums)
        by_mean = best_of([total / count for total, count in zip(sums, counts, strict=True)])
        errors[number] = max(abs(got / want - 1) for got, want in zip(row["log_likelihoods"], sums, strict=True))
        same += (row["choice"], row["choice_norm"], row["tokens"]) == (by_sum, by_mean, counts)
        right["acc"] += by_sum == int(question["label"])
        right["acc_norm"] += by_mean == int(question["label"])
    within(f"{name}'s endings", log_likelihoods=(limit, errors))
    report(same == len(questions), f"{name}: {same} of {len(questions)} questions have the same tokens and choices")
    for key, count in right.items():
        report(math.isclose(ours[key], count / len(questions), rel_tol=1e-8), f"{name}: {key} {ours[key]:.4f}")


def compare_bits_per_byte(scratch, name, folder, model, tokenizer, limit):
    """The bytes are those of the completions as they are written, so that they owe nothing to a tokenizer."""
    pairs = [("Tea", " in 東京 is €3."), ("A café", " opens at seven."), ("One,", " two,\nthree")]
    rows = scratch / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": prompt, "completion": text}) + "\n" for prompt, text in pairs))
    ours = validate(scratch, folder, "--test_dir", rows, "--chat", 0)["val_bits_per_byte"]
    nats = -sum(log_likelihood(model, *tokens_of(tokenizer, prompt, text[1:])) for prompt, text in pairs)
    theirs = nats / math.log(2) / sum(len(text.encode()) for _, text in pairs)
    within(f"{name}'s {ours:.6f} bits a byte", error=(limit, {"all rows": abs(ours / theirs - 1)}))


def compare(scratch, name, folder, model, limit):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    compare_multiple_choice(scratch, name, folder, model.eval(), tokenizer, limit)
    compare_bits_per_byte(scratch, name, folder, model, tokenizer, limit)


def check_measures(scratch):
    for style, config in RANDOM_MODELS.items():
        folder = scratch / f"measured-{style}"
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder)
        (folder / "tokenizer.json").write_bytes((FIXTURES / "tokenizers" / f"{style}.json").read_bytes())
        compare(scratch, f"a random {config.model_type}", folder, model, RANDOM_LIMIT)


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = sys.argv[2]
    for file in FILES:
        folder = Path(hf_hub_download(name, file)).parent
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), name, folder, model, PRETRAINED_LIMIT)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
