# Chat templates, through tests/reference/render_chat.c. tests/reference/check_templates.py compares them with
# transformers; these tests need no Python.

hello='[{"role": "user", "content": "hi"}]'
dialogue='[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},
    {"role": "user", "content": "b"}, {"role": "assistant", "content": "<table>"}]'
with_tool='[{"role": "user", "content": "q"}, {"role": "assistant", "content": "call"}, {"role": "tool", "content": "r"}]'
chatml='{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}'
cue='{% if add_generation_prompt %}<|assistant|>{% endif %}'
advice='put {% generation %} and {% endgeneration %} around'

# render TEMPLATE [MESSAGES [MEMBERS]]: leaves the driver's answer in the file out.
render() {
    printf '%s' "$1" >template
    printf '{"messages": %s%s}' "${2:-$hello}" "${3:+, $3}" | tr '\n' ' ' >request
    run 0 "$build/render_chat" template <request
    # shellcheck disable=SC2034 # a failed check shows it
    last_command=$(head -c 300 template)
}

# prints TEMPLATE TEXT [MESSAGES [MEMBERS]]: the text is as JSON spells it.
prints() {
    render "$1" "${3:-}" "${4:-}"
    same "$(cat out)" "{\"text\": \"$2\", \"answers\": []}"
}

# fails TEMPLATE ERROR [MESSAGES [MEMBERS]]
fails() {
    render "$1" "${3:-}" "${4:-}"
    sed 's/\\"/"/g' out >error
    has error '{"error": ' "$2"
}

# finds TEMPLATE MESSAGES TEXT [MEMBERS]: the text shows each answer as [NUMBER:ANSWER]. It must need no escapes.
finds() {
    render "$1" "$2" "\"finds_answers\": true${4:+, $4}"
    same "$(awk -F '"' '{
        count = split($7, number, /[^0-9]+/)
        for (i = 2; i + 2 < count; i += 3) {
            printf "%s[%d:%s]", substr($4, at + 1, number[i] - at), number[i + 2], substr($4, number[i] + 1, number[i + 1] - number[i])
            at = number[i + 1]
        }
        print substr($4, at + 1)
    }' out)" "$3"
}

cannot_find() {
    fails "$1" "$2" "${3:-$dialogue}" '"finds_answers": true'
    has error "$advice"
}

# repeated COUNT TEXT
repeated() { awk -v count="$1" -v text="$2" 'BEGIN { for (i = 0; i < count; i++) printf "%s", text }'; }

test_a_template_gets_the_conversation_and_its_variables() {
    prints "$chatml$cue" '<|user|>hi<|end|><|assistant|>' "$hello" '"add_generation_prompt": true'
    prints '{{ tools }} {{ documents }} {{ other is defined }} {{ add_generation_prompt }}' 'None None False False'
    prints '{{ tools | tojson }} {{ on }}' '[{\"é\": 1e-07}] True' "$hello" '"tools": [{"é": 1e-7}], "variables": {"on": true}'
    prints '' 'ac' "$hello" '"template": "{{ a }}{{ b }}", "special_tokens": {"a": "a", "b": "b"}, "variables": {"b": "c"}'
    prints '{{ strftime_now("%Y") | int > 2020 }}' True
    fails "$chatml" 'the conversation has no messages' '[]'
    fails "$chatml" 'the messages are not an array' '{}'
}

test_block_tags_take_their_lines_with_them() {
    prints "$(printf 'a\n  {%% if true %%}\n b {{- 1 }} {# c #}\n  {%%+ endif -%%}\n d')" 'a\n b1   d'
}

test_strings_count_characters_and_values_print_as_in_python() {
    prints '{{ "é日🙂" | length }} {{ "é日🙂"[1:] }} {{ "é日🙂"[::-1] }} {{ "\u3000ß\x85" | trim | upper }}' '3 日🙂 🙂日é SS'
    prints '{{ [1.0, 1e16, none, "a", (true,), {"b": -7 // 2}] }}' "[1.0, 1e+16, None, 'a', (True,), {'b': -4}]"
}

test_a_loop_keeps_what_it_sets_unless_that_is_in_a_namespace() {
    prints '{% set a = 0 %}{% set ns = namespace(a=0) %}
{%- for i in range(9) if i is odd %}{% set a = a + i %}{% set ns.a = ns.a + a %}{% if loop.index == 3 %}{% break %}{% endif %}
{%- endfor %}{{ a }} {{ ns.a }}' '0 9'
    prints '{% set a = "x" + "y" %}{% set b = a + "1" %}{% set c = a + "2" %}{{ a }} {{ b }} {{ c }}' 'xy xy1 xy2'
}

test_a_templates_errors_name_their_lines() {
    while IFS='@' read -r source message; do
        fails "$(printf '{# one\ntwo #}\n%s\nfour' "$source")" "line 3: $message"
    done <<-'END'
	{{ 1 | foo }}@the filter "foo" is not implemented
	{% if true %}{{ 1 | foo }}{% endif %}@the filter "foo" is not implemented
	{{ 1 is foo }}@the test "foo" is not implemented
	{{ "a".zfill(3) }}@the method "zfill" is not implemented
	{{ "a".foo() }}@a string has no method "foo"
	{{ lipsum() }}@the function "lipsum" is not implemented
	{% include "a" %}@the tag "include" is not implemented
	{% for a in [] recursive %}{% endfor %}@recursive loops are not implemented
	{% macro m() %}{{ varargs }}{% endmacro %}@a macro's "varargs" is not implemented
	{{ 2 ** 64 }}@integers of more than 64 bits are not implemented
	{% if true %}@"if" has no "endif"
	{% endfor %}@"endfor" belongs to no open block
	{% if true %}{% endfor %}@expected "endif", not "endfor"
	{{ 1 + }}@expected an expression, not "}}"
	{{ 1@"{{" has no "}}"
	{{ "a }}@a string does not end
	{{ 1 ? 2 }}@unexpected character "?"
	{% break %}@"break" is not directly inside a loop
	{{ raise_exception("roles must " ~ "alternate") }}@the template says: roles must alternate
	{{ messages[0].name.first }}@"name" is undefined
	{{ "a" + none }}@"+" cannot be applied to a string and none
	{{ 1 // 0 }}@a number is divided by zero
	{{ messages.append(1) }}@the method "append" changes its value
	{{ 1 | tojson(foo=1) }}@"tojson" has no argument named "foo"
	END
    prints '{% if false %}{{ 1 | foo }}{% endif %}' ''
    fails "$(printf '{%% macro m() %%}\n{{ 1\n+ none }}{%% endmacro %%}\n{{ m() }}')" 'line 3: "+"'
}

test_a_template_is_stopped_at_the_limit_on_steps() {
    fails '{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}' 'line 1: the template takes more than'
    # Few operations, each on much data.
    for costly in 'text | length' '"b" in text' '(text[:9999] ~ "b") in text' 'text < text' '1 in items' 'tree == tree'; do
        fails "{% set text = 'a' * 1000000 %}{% set items = [0] * 100000 %}{% set ns = namespace(tree=[]) %}
{% for i in range(60) %}{% set ns.tree = [ns.tree, ns.tree] %}{% endfor %}{% set tree = ns.tree %}
{% for i in range(1000) %}{% set a = $costly %}{% endfor %}" 'line 3: the template takes more than'
    done
    fails '{{ range(100001) }}' 'line 1: a range has more than 100000 items'
}

test_a_template_is_stopped_at_the_limits_on_memory_and_output() {
    fails '{% for i in range(99999) %}{% for j in range(9) %}{% set a = [] | select %}{% endfor %}{% endfor %}' \
        'line 1: the template needs more than 64 MiB of memory'
    fails '{{ "a" * 2 ** 62 }}' 'line 1: the template '
    fails '{% set a = "a" * 6000000 %}{{ a }}{{ a[:1] }}{{ a }}{{ a }}' 'line 1: the template puts out more than 16 MiB of text'
    fails "$(repeated 1048577 a)" 'the template is longer than 1 MiB'
}

# The driver's stack has 512 KiB.
test_a_template_is_stopped_at_the_limits_on_depth() {
    for opening in '(' '[' '-' 'not ' 'a(' 'a|b(' '1 if 1 else '; do
        fails "{{ $(repeated 5000 "$opening") }}" 'line 1: brackets or blocks are nested more than 100 levels deep'
    done
    fails "$(repeated 5000 '{% for a in b %}')" 'line 1: brackets or blocks are nested more than 100 levels deep'
    deep='line 1: macros, expressions or values are nested more than 500 levels deep'
    fails "{{ 1 $(repeated 5000 '+ 1') }}" "$deep"
    for body in '{{ m() }}' '{% for a in [1] if m() %}{% endfor %}' '{% for a in [1] %}{{ "".strip(m()) }}{% endfor %}'; do
        fails "{% macro m() %}$body{% endmacro %}{{ m() }}" "$deep"
    done
    fails '{% macro m(a=m()) %}{% endmacro %}{{ m() }}' "$deep"
    fails '{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}' "$deep"
    for use in '[ns.a]@ns.a' '[ns.a]@ns.a | tojson' '{1: ns.a}@ns.a == dict(ns.a) and ns.a' '(ns.a,)@ns.a in {}' \
        '[ns.a]@ns.a == ns.a' 'ns.a | select@ns.a | list'; do
        fails "{% set ns = namespace(a=[1]) %}{% for i in range(9999) %}{% set ns.a = ${use%@*} %}{% endfor %}{{ ${use#*@} }}" "$deep"
    done
    prints '{% macro m(n) %}{% if n %}{{ m(n - 1) }}{% else %}end{% endif %}{% endmacro %}{{ m(100) }}' end
}

test_the_limits_of_a_template_grow_with_the_conversation() {
    # It collects the messages and the text piece by piece, and goes through all messages for each one.
    printf '%s' '{% set ns = namespace(all=[], text="") %}{% for m in messages %}{% set ns.all = ns.all + [m] %}
{% set ns.text = ns.text + m.content %}{% for other in messages %}{% endfor %}{% endfor %}
{{ ns.all | length }} {{ ns.text | length }} {{ ns.text }}' >template
    message="{\"role\": \"user\", \"content\": \"$(repeated 10000 a)\"}"
    { printf '{"messages": [' && repeated 2199 "$message, " && echo "$message]}"; } >request
    run 0 "$build/render_chat" template <request
    same "$(head -c 27 out)" '{"text": "2200 22000000 aaa'
}

test_generation_marks_are_the_answers() {
    finds '{% for m in messages %}<{{ m.role[0] }}>{% if m.role == "assistant" %}{% generation %}{{ m.content }}{% endgeneration %}
{% endif %}{% endfor %}{% generation %}.{% endgeneration %}' "$dialogue" '<u><a>[1:b]<u><a>[3:<table>][3:.]'
    say='{% macro say(m) %}é{% generation %}{{ m.content }}{% endgeneration %}!{% endmacro %}'
    finds "$say{% for i in [1, 3] %}{% set a %}({{ say(messages[i]) }}){% endset %}{{ a }}{% endfor %}" "$dialogue" '(é[1:b]!)(é[3:<table>]!)'
    for changed in 'say(messages[1]) | upper' '"a" + say(messages[1])' 'say(messages[1]) + "a"'; do
        fails "$say{{ $changed }}" 'line 1: a {% generation %} mark is in a macro or a block' "$dialogue" '"finds_answers": true'
    done
    prints "$say{{ say(messages[0]) | upper }}" 'ÉHI!'
    fails '{% generation %}a{% generation %}b{% endgeneration %}{% endgeneration %}' 'inside another' "$hello" '"finds_answers": true'
}

test_answers_are_found_without_marks() {
    found='<|user|>a<|end|><|assistant|>[1:b<|end|>]<|user|>b<|end|><|assistant|>[3:<table><|end|>]'
    finds "$chatml$cue" "$dialogue" "$found"
    finds "$chatml$cue" "$dialogue" "$found<|assistant|>" '"add_generation_prompt": true'
    finds "$chatml$cue" "$hello" '<|user|>hi<|end|>'
    turn='<|{{ m.role }}|>{{ m.content }}<|end|>'
    finds "{% for i in range(messages | length) %}{% set m = messages[i] %}$turn{% endfor %}$cue" "$dialogue" "$found"
    finds "{% macro all() %}$chatml{% endmacro %}{{ all() }}$cue" "$dialogue" "$found"
    finds "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [{'role': m.role, 'content': m.content}] %}
{% endfor %}{% for m in ns.all %}$turn{% endfor %}$cue" "$dialogue" "$found"
    finds "{% for m in messages %}$turn{% if loop.last %}$cue{% endif %}{% endfor %}" "$dialogue" "$found<|assistant|>" \
        '"add_generation_prompt": true'
    finds "$chatml$cue{{ eos_token if not add_generation_prompt }}" "$dialogue" "${found%]}</s>]" '"variables": {"eos_token": "</s>"}'
    finds '{% for m in messages %}{{ "(" + m.content + ")" if m.role == "user" else " " + m.content + "." }}{% endfor %}' \
        "$dialogue" '(a)[1: b.](b)[3: <table>.]'
    finds "{% for m in messages %}{{ '<s>' if loop.first }}$turn{% endfor %}$cue" '[{"role": "assistant", "content": "b"}]' \
        '<s><|assistant|>[0:b<|end|>]'
}

test_an_answer_starts_after_what_the_prompt_fills_in() {
    thinking="$chatml$cue{{ '<think>' if add_generation_prompt and thinks | default(true) }}"
    finds "$thinking" "$dialogue" '<|user|>a<|end|><|assistant|>[1:b<|end|>]<|user|>b<|end|><|assistant|>[3:<table><|end|>]'
    thought='[{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>t</think>b"}]'
    finds "$thinking" "$thought" '<|user|>a<|end|><|assistant|><think>[1:t</think>b<|end|>]'
    finds "$thinking" "$thought" '<|user|>a<|end|><|assistant|>[1:<think>t</think>b<|end|>]' '"variables": {"thinks": false}'
    finds '{% for m in messages %}<{{ m.role[0] }}>{{ "<t>%s</t>" % m.reasoning_content if m.role != "user" }}{{ m.content }}.{% endfor %}
{{- "<a><t></t>" if add_generation_prompt }}' '[{"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "reasoning_content": "r"}]' '<u>a.<a><t>r</t>[1:b.]'
}

test_an_answer_takes_its_stop_token_and_no_tools_result() {
    finds "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}$cue" "$with_tool" '<|user|>q<|assistant|>[1:call<|tool|>]r'
    finds '{% for m in messages %}{{ m.content }} {% endfor %}' '[{"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"}, {"role": "user", "content": "<table>"}]' 'a [1:b ]<table> '
    inside='{% for m in messages if m.role != "tool" %}<|{{ m.role }}|>{{ m.content }}
{%- for t in results if m.role == "assistant" %}<result>{{ t.content }}</result>{% endfor %}<|end|>{% endfor %}'
    found='<|user|>q<|end|><|assistant|>[1:call<result>]r</result>[1:<|end|>]'
    finds "{% set results = messages[2:3] %}$inside$cue" "$with_tool" "$found"
    finds "{% set results = messages[-1].tool_responses %}$inside$cue" \
        '[{"role": "user", "content": "q"}, {"role": "assistant", "content": "call", "tool_responses": [{"content": "r"}]}]' "$found"
}

test_an_answer_that_cannot_be_located_is_an_error() {
    cannot_find '{{ messages | map(attribute="content") | join }}' 'message 2 cannot be located, because no loop over the messages prints it'
    cannot_find "{% for m in messages[:3] %}<|{{ m.role }}|>{{ m.content }}.{% endfor %}$cue" 'message 4 cannot be located, because no loop'
    cannot_find "$chatml$chatml$cue" 'several loops print something for it'
    cannot_find "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ loop.previtem.content | upper if loop.index == 4 }}.{% endfor %}$cue" \
        'its turn holds the content of another message'
    cannot_find "{% for m in messages %}{{ '<|%s|>' % m.role if m.content != 'b' }}{{ m.content }}.{% endfor %}$cue" 'no header shows where it starts'
    cannot_find "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}$cue" 'its turn has nothing after its header' \
        '[{"role": "user", "content": "a"}, {"role": "assistant", "content": ""}]'
    cannot_find "{% for m in messages[::-1 if messages[0].content == 'a' else 1] %}<|{{ m.role }}|>{{ m.content }}.{% endfor %}$cue" 'in another order'
    cannot_find "$chatml{{ raise_exception('no') if add_generation_prompt }}" 'the template does not show where an answer starts'
}
