"""Compares chat templates with transformers':  python tests/reference/check_templates.py BUILD

The templates are the published ones that the trl package ships, and the conversations are random. Every rendering has
to be the same as in transformers, and so have the spans of {% generation %} marks. trl has a marked version of most
templates, NAME_training.jinja, which shows what has to be found in NAME.jinja without marks.
SEED in the environment gives other cases, and CASES more conversations for each template.
"""

import json
import logging
import os
import random
import re
import subprocess
import sys
import time
import unicodedata
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path

import jinja_snippets
from packages import package_files
from transformers.utils.chat_template_utils import render_jinja_template

TABLES = Path(__file__).resolve().parents[2] / "apps/chat/jinja_tables.h"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
WORDS = [
    "Hello",
    "it's",
    '"so"',
    "é",
    "日本語",
    "🙂",
    "ΟΔΟΣ",
    "a<b>&",
    "<table>",
    "\\n",
    "{{ x }}",
    "\n",
    "\t",
    "\u2028",
    "12",
]
BLANKS = ["", "", " ", "\n", " \n\u3000"]
TOOLS = [
    {
        "name": "get_weather",
        "description": "The weather in a city's <centre>, in °C.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "A name, such as Zürich"},
                "Unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "Of temperature"},
                "days": {"type": "array", "items": {"type": "integer"}, "description": "From today", "nullable": True},
            },
            "required": ["city"],
        },
    },
    {
        "name": "search",
        "description": "Searches.\n",
        "parameters": {
            "type": "object",
            "properties": {
                "filter": {"type": "object", "properties": {"least": {"type": "number", "minimum": 1e-7}}},
                "exact": {"type": ["boolean", "null"], "description": "Whether to match exactly"},
            },
        },
        "return": {"type": "string"},
    },
]
ARGUMENTS = [
    {},
    {"city": "Zürich", "days": [1, 2]},
    {"filter": {"least": 0.25, "b": None}, "exact": True, "q": "<'\"\n"},
]
VARIABLES = [{}, {}, {}, {"enable_thinking": False}, {"enable_thinking": True}, {"thinking": True}]

# The templates in which we do not find what the marked version marks: when that may happen, and why. What we find there
# still has to pass `is_sound`.
SPACE_AFTER_END = "space", "our span takes the white space after the end token, which most marked versions do"
NO_HEADER = "no question", "refused: an answer that follows no question has no header to show where it starts"
SWALLOWED = "no question", "refused: with tools, the template prints the first message as the user's"
MERGED = "two answers", "refused: the template merges two answers in a row into one turn"
SECOND_THOUGHT = "two answers", "our span takes the opening of the reasoning in the second of two answers in a row"
NO_END_TOKEN = "blank ending", "refused: a last turn has no end token, so a blank answer leaves nothing to learn"
RUN_ON = "blank before answer", "refused: an answer runs on into the next, so a blank one leaves nothing to learn"
KNOWN_DIFFERENCES = {
    "deepseekv3_v2": [NO_HEADER],
    "deepseekv3_v4": [NO_HEADER],
    "deepseekv3_v5": [NO_HEADER],
    "deepseekv3_v6": [NO_HEADER],
    "deepseekv4_1_flash": [NO_HEADER],
    "deepseekv4_1_flash_1017": [NO_HEADER],
    "diffusion_gemma": [RUN_ON],
    "gemma4_v5": [SECOND_THOUGHT, RUN_ON],
    "gemma4_v10": [SECOND_THOUGHT, RUN_ON],
    "glm4_7": [NO_END_TOKEN],
    "glm4moe": [NO_END_TOKEN],
    "glm5": [NO_END_TOKEN],
    "glm5_1": [NO_END_TOKEN],
    "glm5_2": [NO_END_TOKEN],
    "llama3_1": [SWALLOWED],
    "llama3_2": [SWALLOWED],
    "llava_next": [SPACE_AFTER_END, NO_HEADER],
    "mistral_large_4": [MERGED],
    "mistral_medium_3_5": [MERGED],
    "tinyllama": [SPACE_AFTER_END],
}


# ---- Random conversations ----


class Conversation:
    """A text ends in a word that shows its role and its message, such as ANSWER3; unless it is blank, or an echo."""

    def __init__(self, rng, is_simple):
        self.rng = rng
        self.is_simple = is_simple  # It has only what every template should take.
        self.in_parts = rng.random() < (0.3 if is_simple else 0.2)
        self.messages = []
        self.last_answer = None
        self.tools = None
        if not is_simple and rng.random() < 0.5:
            self.tools = [{"type": "function", "function": tool} for tool in rng.sample(TOOLS, rng.randint(0, 2))]
        if rng.random() < 0.4:
            self.say("system", self.text("PROMPT"))
        for _ in range(rng.randint(1, 3)):
            self.exchange()
        if rng.random() < 0.3:
            self.say("user", self.text("PROMPT"))
        self.add_generation_prompt = rng.random() < (0.7 if self.messages[-1]["role"] == "user" else 0.15)
        self.variables = rng.choice(VARIABLES)

    def happens(self, chance):
        return not self.is_simple and self.rng.random() < chance

    def text(self, word):
        if self.happens(0.08):
            return self.rng.choice(BLANKS)
        words = " ".join(self.rng.choices(WORDS, k=self.rng.randint(0, 3)))
        return f"{self.rng.choice(BLANKS)}{words}{word}{len(self.messages)};{self.rng.choice(BLANKS)}"

    def say(self, role, text, **others):
        content = text
        if self.in_parts and text is not None:
            content = [{"type": "text", "text": part} for part in [text, " more"][: self.rng.randint(1, 2)]]
        self.messages.append({"role": role, "content": content, **others})

    def exchange(self):
        echoes = self.last_answer is not None and self.rng.random() < 0.3
        if not self.happens(0.04):
            self.say("user", self.last_answer if echoes else self.text("PROMPT"))
        if self.happens(0.04):
            self.say(self.rng.choice(["user", "system"]), self.text("PROMPT"))
        while self.happens(0.4 if self.tools else 0.1):
            self.call_tools()
        self.last_answer = self.text("ANSWER")
        if self.happens(0.2):
            self.say("assistant", f"<think>\n{self.text('THOUGHT')}\n</think>\n\n{self.last_answer}")
        else:
            self.say("assistant", self.last_answer, **self.reasoning())

    def reasoning(self):
        key = self.rng.choice(["reasoning_content", "reasoning_content", "thinking"])
        return {key: self.text("THOUGHT")} if self.happens(0.3) else {}

    def call_tools(self):
        calls = []
        for number in range(self.rng.choice([1, 1, 2])):
            arguments = self.rng.choice(ARGUMENTS)
            function = {"name": self.rng.choice(TOOLS)["name"]}
            function["arguments"] = json.dumps(arguments) if self.happens(0.2) else arguments
            calls.append({"id": f"call{len(self.messages):03}{number:02}", "type": "function", "function": function})
        content = self.rng.choice(["", "", None, self.text("ANSWER")])
        self.say("assistant", content, tool_calls=calls, **self.reasoning())
        for call in self.rng.sample(calls, len(calls)):
            self.say("tool", self.text("PROMPT"), name=call["function"]["name"], tool_call_id=call["id"])

    def request(self):
        return {key: getattr(self, key) for key in ["messages", "tools", "variables", "add_generation_prompt"]}


# ---- The two sides ----


def ours(program, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run([program], input=lines.encode(), stdout=subprocess.PIPE, check=True, timeout=120)
    return [json.loads(line) for line in result.stdout.split(b"\n")[:-1]]


def theirs(source, request):
    """The result in the form of ours, but its spans lack the numbers of their messages."""
    try:
        (text,), (spans,) = render_jinja_template(
            [request["messages"]],
            tools=request.get("tools"),
            chat_template=source,
            return_assistant_tokens_mask=True,
            add_generation_prompt=request.get("add_generation_prompt", False),
            **(SPECIAL_TOKENS | request["variables"]),
        )
    except Exception as error:
        return {"error": repr(error)}
    return {"text": text, "answers": [[len(text[:place].encode()) for place in span] for span in spans]}


def renders_alike(got, want):
    return got.get("text") == want.get("text")


def joined(spans):
    """The same bytes in as few spans as possible."""
    result = []
    for first, end, *_ in spans:
        if result and result[-1][1] == first:
            result[-1][1] = end
        elif first < end:
            result.append([first, end])
    return result


def shown(result):
    if "error" in result:
        return result["error"]
    text = result["text"].encode()
    for first, end, *_ in reversed(result["answers"]):
        text = text[:first] + "⟦".encode() + text[first:end] + "⟧".encode() + text[end:]
    return repr(text.decode(errors="replace")[-700:])


def report(what, request, got, want):
    print(f"FAILED {what}\n  for:  {json.dumps(request)[:1500]}\n  got:  {shown(got)}\n  want: {shown(want)}")
    return False


# ---- Published templates ----


def is_sound(request, result):
    """Each answer that is printed lies in a span of its own message, and no span has the words of another role."""
    text = result["text"].encode()
    messages = request["messages"]
    found = {number: b"" for number, message in enumerate(messages) if message["role"] == "assistant"}
    previous_end = 0
    for first, end, number in result["answers"]:
        if number not in found or not previous_end <= first < end <= len(text):
            return False
        found[number] += text[first:end]
        previous_end = end
    for number, answer in found.items():
        word = f"ANSWER{number};"
        echoes = sum(word in json.dumps(message) for message in messages if message["role"] == "user")
        is_printed = text.count(word.encode()) > echoes
        words = set(re.findall(r"(?:ANSWER|PROMPT)\d+;", answer.decode()))
        if not answer or not words <= {word} or (is_printed and not words):
            return False
    return True


def has_right_numbers(result):
    """A marked span that holds an answer has the number of its message, or of an earlier one that it is merged with."""
    text = result["text"].encode()
    for first, end, number in result["answers"]:
        said = [int(digits) for digits in re.findall(rb"ANSWER(\d+);", text[first:end])]
        if said and not said[0] - 1 <= number <= said[0]:
            return False
    return True


def is_explained(name, request, found, marked):
    roles = [message["role"] for message in request["messages"]]
    is_blank = [m["role"] == "assistant" and "ANSWER" not in json.dumps(m) for m in request["messages"]]
    occasions = {
        "no question": next(role for role in roles if role != "system") == "assistant",
        "two answers": ("assistant", "assistant") in pairwise(roles),
        "blank ending": is_blank[-1],
        "blank before answer": (True, "assistant") in zip(is_blank, roles[1:], strict=False),
    }
    if "text" in found and marked:
        text = found["text"].encode()
        trimmed = [[first, first + len(text[first:end].rstrip())] for first, end, _ in found["answers"]]
        occasions["space"] = trimmed == joined(marked["answers"])
    return any(
        occasions.get(occasion) and reason.startswith("refused") == ("error" in found)
        for occasion, reason in KNOWN_DIFFERENCES.get(name, [])
    )


class Published:
    def __init__(self, program, requests):
        self.program = program
        self.requests = requests
        folder = package_files("trl", "1.21.0") / "chat_templates"
        self.sources = {path.stem: path.read_bytes().decode() for path in sorted(folder.glob("*.jinja"))}
        self.wanted = {name: [theirs(source, each) for each in requests] for name, source in self.sources.items()}
        self.counts = Counter()
        self.compared, self.differing = set(), set()

    def render(self, name, finds_answers):
        setup = {"template": self.sources[name], "special_tokens": SPECIAL_TOKENS}
        return ours(self.program, [setup, *(each | {"finds_answers": finds_answers} for each in self.requests)])

    def check(self, name):
        has_marks = re.search(r"\{%-?\s*endgeneration", self.sources[name]) is not None
        wanted = self.wanted[name]
        if not any("text" in want for want in wanted):
            print(f"FAILED {name}: it takes none of the conversations")
            return False
        for request, got, want in zip(self.requests, self.render(name, has_marks), wanted, strict=True):
            self.counts["renderings" if "text" in want else "errors"] += 1
            if not renders_alike(got, want):
                return report(f"{name}: the rendering", request, got, want)
            if "text" in got and ([span[:2] for span in got["answers"]] != want["answers"]):
                return report(f"{name}: the marks", request, got, want)
            if "text" in got and not has_right_numbers(got):
                return report(f"{name}: the numbers in {got['answers']}", request, got, want)
        return has_marks or self.check_without_marks(name)

    def check_without_marks(self, name):
        marked_results = self.wanted.get(f"{name}_training", [{}] * len(self.requests))
        cases = zip(self.requests, self.render(name, True), self.wanted[name], marked_results, strict=True)
        for request, found, plain, marked in cases:
            if "error" in plain:
                continue
            is_comparable = renders_alike(plain, marked)
            if "error" in found:
                is_right = "{% generation %}" in found["error"] and is_explained(name, request, found, None)
            else:
                is_right = renders_alike(found, plain) and is_sound(request, found)
            if not is_right:
                return report(f"{name}: the answers", request, found, marked if is_comparable else plain)
            if not is_comparable:
                continue
            self.compared.add(name)
            if "text" in found and joined(found["answers"]) == joined(marked["answers"]):
                self.counts["equal"] += 1
            elif is_explained(name, request, found, marked):
                self.counts["refused" if "error" in found else "different"] += 1
                self.differing.add(name)
            else:
                return report(f"{name}: the answers, against the marked version", request, found, marked)
        return True

    def check_all(self):
        outcomes = [self.check(name) for name in self.sources]
        counts = self.counts
        print(f"{len(self.sources)} templates: {counts['renderings']} renderings and {counts['errors']} errors")
        print(
            f"{len(self.compared)} unmarked templates against their marked versions: {counts['equal']} equal masks, "
            f"and for known reasons {counts['different']} different and {counts['refused']} refused, "
            f"in {len(self.differing)} templates"
        )
        return outcomes


# ---- Snippets ----


def check_snippets(program, title, sources, most_refused):
    """A snippet that Jinja renders may be refused only as not implemented, and only so many."""
    request = {"messages": [{"role": "user", "content": ""}], "variables": jinja_snippets.VARIABLES}
    results = ours(program, [request | {"template": source, "special_tokens": SPECIAL_TOKENS} for source in sources])
    counts = Counter()
    for source, got in zip(sources, results, strict=True):
        want = theirs(source, request)
        if renders_alike(got, want):
            counts["rendered" if "text" in got else "errors"] += 1
        elif "is not implemented" in got.get("error", "") or "are not implemented" in got.get("error", ""):
            counts["refused"] += 1
        else:
            counts["failed"] += 1
            report(title, source, got, want)
    print(f"{title}: {counts['rendered']} rendered, {counts['errors']} errors, {counts['refused']} not implemented")
    if counts["refused"] > most_refused:
        print(f"FAILED {title}: more than {most_refused} are not implemented")
    return counts["failed"] == 0 and counts["refused"] <= most_refused


def facts_of(c):
    cases = [c.upper(), c.lower(), c.title(), f"{c}a".title(), f"a{c}Σ".lower()[-1]]
    return repr([*cases, c.isdigit(), c.isspace(), c.splitlines() == [""]])


def check_characters(program):
    """Case, white space, printing and the like, for every character of the first two planes."""
    letters = [chr(code) for code in range(0x20000) if unicodedata.category(chr(code)) != "Cs"]
    source = (
        "{% for c in messages[0].content %}{{ [c.upper(), c.lower(), c.title(), (c ~ 'a').title(), "
        "('a' ~ c ~ 'Σ').lower()[-1], c.isdigit(), c.isspace(), c.splitlines() == ['']] }}{% endfor %}"
    )
    pieces = ["".join(letters[start : start + 4000]) for start in range(0, len(letters), 4000)]
    requests = [{"template": source, "messages": [{"role": "user", "content": piece}]} for piece in pieces]
    for piece, got in zip(pieces, ours(program, requests), strict=True):
        if got.get("text") != "".join(map(facts_of, piece)):
            print(f"FAILED the characters from U+{ord(piece[0]):04X} to U+{ord(piece[-1]):04X}")
            return False
    return True


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    program = Path(sys.argv[1]).resolve() / "render_chat"
    seed, cases = int(os.environ.get("SEED", "0")), int(os.environ.get("CASES", "150"))
    # Templates print the date, so both sides get a time zone in which midnight is far away.
    os.environ["TZ"] = f"NOON{time.gmtime().tm_hour - 12:+d}"
    time.tzset()
    logging.disable(logging.WARNING)  # transformers warns of each template without marks
    warnings.simplefilter("ignore")  # and Python of odd code that Jinja makes of some snippets

    rng = random.Random(seed)
    requests = [Conversation(rng, is_simple=case % 4 == 0).request() for case in range(cases)]
    outcomes = Published(program, requests).check_all()
    expressions = [jinja_snippets.random_expression(rng) for _ in range(20 * cases)]
    statements = [jinja_snippets.random_statements(rng) for _ in range(3 * cases)]
    outcomes.append(check_snippets(program, "the table of snippets", jinja_snippets.table(), 0))
    outcomes.append(check_snippets(program, "random expressions", expressions, len(expressions) // 20))
    outcomes.append(check_snippets(program, "random statements", statements, 0))
    has_same_unicode = f"Unicode {unicodedata.unidata_version}." in TABLES.read_text()
    if has_same_unicode:
        outcomes.append(check_characters(program))
    else:
        print(f"skipped the characters: {TABLES.name} is from another version of Unicode than this Python")
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed, {int(not has_same_unicode)} skipped")
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
