"""Small templates for check_templates.py, which compares what they render with Jinja: a table, and random ones."""

VARIABLES = {
    "s": " Héllo, wörld\n",
    "empty": "",
    "odd": "\u3000\x1cΔΣ ß\u01c6 İﬁ'\"\\\x7f\xad\u2028🙂\U000e0001 ΣΔΣ.\x85",
    "csv": "a,b,,A,a",
    "n": 3,
    "x": -2.5,
    "numbers": [3, 1.0, 2, True, 1, -7],
    "words": ["b", "A", "a", "", "<é>"],
    "d": {"b": 1, "A": [1, {"c": None}], "items": "x", "pop": 2, "_p": 3, "": 0.1},
    "plain": {"role": "user", "n": 2},
    "people": [{"name": "bo", "n": 2}, {"name": "Al", "n": 2, "tags": ["t"]}, {"name": "al", "n": 0}],
    "large": {f"k{i}": i for i in range(40)},
    "floats": [0.1, 1e16, 1e15, 1e-4, 1e-5, -0.0, 5e-324, 1.7976931348623157e308, 2.0**-44, 2.0**976, 123456.789],
    "special": [float("inf"), float("-inf"), float("nan")],
}

# One a line. A ¶ stands for a line break, and a ¬ for a carriage return.
TABLE = r"""
a¶  {% if n %}¶  b¶  {% endif %}¶c¶
a {% if n %} b {% endif %} c¶¶
  {%+ if n +%}¶b  {#- c -#}  d¶	{# e #}¶f {#+ g +#}¶{% endif %}
a¬¶b¬c{{ 'd¬¶e' }}¬¶
{{ 1 }}¶  {{ 2 -}} ¶ {{+ 3 }}  {{- 4 }}  {% set a = 1 %}  {% set b = 1 %}¶  {% set c = 1 %}|{#-#} |{##}
 {% raw %}¶{{ a }} {% if %}¶  {% endraw %}¶b {%- raw -%} c {%- endraw -%} d
{{ {'a': {'b': 1}} }}{{ '}}' }}{{ "%}" 'b' }}{ {{ 1 }} } %} #}
{{ '\n\t\\\'\"\a\0\101\x41\u00e9\U0001f642\q\¶z' }}
{{ 1_000 }} {{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1e3 }} {{ 1.5E-7 }} {{ 00 }} {{ d.A.1.c }} {{ [[1, 2]].0.1 }}
{{ 01 }}
{{ 'a }}
{{ '\x4' }}
{{ n
{# a
{% if n %}
{% endif %}
{% if n %}{% endfor %}
{% if 1 if n else 0 %}{% endif %}
{% break %}
{% for a in words %}{% generation %}{% break %}{% endgeneration %}{% endfor %}
{% for a in words %}{% set loop = 1 %}{% endfor %}
{% set true = 1 %}
{{ }}
{{ n n }}
{{ dict(a=1, 2) }}
{{ dict(a=1, **{'a': 2}) }}
{{ n is defined is defined }}
{{ n | nothing }}
{% if not n %}{{ n | nothing }}{{ n is nothing }}{% endif %}{{ 1 if n else n | nothing }}
{% if not n %}{% for a in words %}{{ n | nothing }}{% endfor %}{% endif %}
{{ floats }} {{ floats | tojson }} {{ special }} {{ special | tojson }} {{ special[2] == special[2] }}
{{ odd }} {{ [odd, "'", '"'] }} {{ odd | tojson }} {{ odd | tojson(true) }} {{ odd | length }} {{ odd | list }}
{{ odd | upper }} {{ odd | lower }} {{ odd | title }} {{ odd.title() }} {{ odd[6:] | capitalize }} {{ odd.split() }}
{{ d | tojson(indent=2) }} {{ d | tojson(indent='\t', sort_keys=true) }} {{ [[], {}] | tojson(indent=0) }}
{{ {1: 2, none: 3, 1.5: (4,), false: 5} | tojson(separators=(';', '=')) }} {{ {1: 'a', 1.0: 'b', true: 'c'} }}
{{ d.items is callable }} {{ d['items'] }} {{ plain['items'] is defined }} {{ d.pop is defined }} {{ d['pop'] }}
{{ d._p }} {{ namespace(_p=1)._p is defined }} {{ d.__class__ is defined }} {{ s.zfill is defined }}
{{ words.append(1) }}
{{ d.update({}) }}
{% set get = d.get %}{{ get('b') }} {{ d['get']('z', 4) }} {{ large.k39 }} {{ large == dict(large | dictsort) }}
{{ 'a<' + '<' | safe + '&' }} {{ '<' ~ '<' | safe }} {{ ('<' | safe).join(['<', 1]) }} {{ ['a' | safe] }} {{ odd | e }}
{{ 2 ** 3 ** 2 }} {{ -n ** 2 }} {{ 1 + 2 * 3 - 4 / 8 }} {{ -7 // 2 }} {{ -7 % 2 }} {{ 7.5 // -2 }} {{ 7.5 % -2 }}
{{ 1 < 2 < 2 }} {{ not 1 in [1] }} {{ 1 not in [2] }} {{ 'a' ~ 2 * 2 }} {{ -x | abs }} {{ 1, 2 }} {{ (1,) }} {{ () }}
{{ 9007199254740993 == 9007199254740992.0 }} {{ 9007199254740993 > 9007199254740992.0 }} {{ 2 ** 62 }}
{{ '%s|%5s|%-5s|%.2s|%r|%%' % (1, 'é', 'b', 'xyz', 'a') }} {{ '%(b)s' % d }} {{ '%s' % words }} {{ '%s' | format(n) }}
{{ '%d|%03d|%+d|% d|%x|%.3d|%5.1f|%e|%g|%d' % (-3, -3, 3, 3, 255, 3, x, x, 1e-7, x) }}
{{ '{} {{}} {}'.format(1, none) }} {{ '{1}{0}{a}'.format('x', 'y', a=[1]) }}
{{ ' 1_0 ' | int }} {{ '1.9' | int }} {{ 'inf' | int }} {{ '0x1' | int(7) }} {{ '1e3' | float }} {{ 'a' | float }}
{{ 2.5 | round }} {{ 2.675 | round(2) }} {{ x | round(0, 'ceil') }} {{ -0.04 | round(1, 'ceil') }} {{ n | round }}
{{ 'a\n\nb\n' | indent }}|{{ 'a\n\nb' | indent('>', true, true) }}|{{ 'a\r\nb\x0bc\n'.splitlines(true) }}
{% set g = words | select %}{{ g | first }} {{ g | list }} {{ g | list }} {{ 1 if g else 0 }}
{% set g = n | map('nothing') %}{{ none | select | list }} {{ people | map(attribute='tags.0', default='-') | join }}
{{ people | sort(attribute='n,name', reverse=true) }} {{ people | unique(attribute='name') | list }}
{{ people | sum(attribute='n') }} {{ people | max(attribute='n') }} {{ people | join('/', attribute='name') }}
{% for a in words %}{{ loop.index }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.previtem }}{% endfor %}
{% for a in words if a %}{{ loop.nextitem }}{{ loop.length }}{{ loop.last }}{{ loop.cycle(1, 2) }}{% endfor %}
{% set ns = namespace(n=0) %}{% for a in words if ns.n < 2 %}{% set ns.n = ns.n + 1 %}{{ a }}{% endfor %}{{ ns }}
{% set ns = namespace(n=0) %}{% for a in s if ns.n < 2 %}{{ loop.last }}{% set ns.n = ns.n + 1 %}{% endfor %}
{% for a in words %}{% for b in words if loop.first %}{{ b }}{% else %}{{ loop.index }}{% endfor %}{% endfor %}
{% for a in words %}{% continue %}{% else %}b{% endfor %}{% for a in nothing %}{% else %}c{% endfor %}
{% for a in words %}{% set b %}x{% if a %}{% continue %}{% endif %}{% endset %}{{ b }}{% endfor %}
{% for a, (b, c) in [(1, 'xy'), [2, (3, 4)]] %}{{ c }}{% endfor %}{% set a, b = plain %}{{ b }}
{% set a, b = words %}
{% set d.a = 1 %}
{% set a = 1 %}{% for b in words %}{{ a }}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}{{ b }}
{% for a in [1] %}{{ n }}{% endfor %}{% set n = 5 %}{{ n }}
{% for a in [1] %}{{ n }}{% endfor %}{% if x %}{% set n = 5 %}{% endif %}{{ n }}
{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}{% with a = n, n = 1 %}{{ a }}{{ n }}{% endwith %}
{% set a | upper | trim %} b{{ n }} {% endset %}{{ a }}{% filter replace('a', 'b') | upper %}ac{% endfilter %}
{% macro m(a, b=a ~ n, c=none) %}{{ a }}{{ b }}{{ c }}{{ e }}{% endmacro %}{% set e = 1 %}{{ m(1) }}{{ m(c=2) }}
{% macro m(a) %}{% for b in range(a) %}{{ m(b) }}{{ a }}{{ loop.index }}{% endfor %}{% endmacro %}{{ m(4) }}
{% macro m(a) %}{% macro k() %}{{ a }}{% endmacro %}{{ m(a - 1) if a }}{{ k() }}{% endmacro %}{{ m(2) }}
{% macro m() %}{{ a }}{% endmacro %}{% for a in words %}{{ m() }}{% endfor %}
{% macro m(a, b, c, e, f, g) %}{{ a, e, f, g }}{% endmacro %}{{ m(1, 2, 3, 4, 5, 6) }}{{ m(0, *words) }}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% set a = s + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ a, b, c, b[:-1] + 'd', b }}
{% set a = words + [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ a, b, c, b[:-1] + [4], b }}
{{ range(100000) | length }} {{ range(5, -5, -3) | list }} {{ range(9)[1::3] | list }} {{ range(3)[-1] }}
{{ range(100001) }}
{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token }} {{ strftime_now('%-d %b %Y %j%%%z%Z é') }}
{{ raise_exception('no') }}
"""

STRINGS = ["s", "empty", "odd", "csv", "'a'", "','", "' '", "'lo'", "'12'", "'é'", "('<' | safe)"]
NUMBERS = ["n", "x", "0", "1", "2", "(-1)", "(-3)", "7", "0.5", "true"]
LISTS = ["numbers", "words", "people", "[]", "(1, 'a')", "d.values()", "plain.items()", "d.keys()", "range(n)"]
OTHERS = ["d", "plain", "none", "nothing", "false"]

# In these forms, S stands for a string, N for a number, L for a list, and X for anything. What is sliced depends on a
# variable, because Jinja computes constants as it compiles, and there a slice that fails is undefined and no error.
FORMS = {
    "S": """S + S; X ~ X; S * N; S[N]; (S if n)[N:]; (S if n)[:N]; (S if n)[N:N:N]; (S if n)[::-1]; S.strip()
        S.lstrip(S); S.rstrip(S); S | trim; S.replace(S, S); S.replace(S, S, N); S | replace(X, X); X | upper
        S.lower(); S | title; S.title(); S | capitalize; X | string; X | tojson; X | tojson(indent=N | int)
        L | join(S); S.join(L); S.removeprefix(S); S.removesuffix(S); S | indent(N); S | reverse; S | last; X | e
        '%s' % X; '{}'.format(X)""",
    "N": """N + N; N - N; N * N; N / N; N // N; N % N; -N; n ** N; X | length; X | int; X | float; N | abs; N | round
        S.find(S); S.rfind(S, N); S.find(S, N, N); S.index(S); S.count(S); S.count(S, N, N); L.count(X); L.index(X)
        L | sum""",
    "L": """L + L; L * N; (L if n)[N:]; (L if n)[N:N]; (L if n)[N:N:N]; [X, X]; (X, X); X | list
        S.split(); S.split(S); S.split(S, N)
        S.rsplit(S, N); S.rsplit(none, N); S.split(none, N); S.splitlines(); S.partition(S); S.rpartition(S); L | sort
        L | sort(true, true); X | dictsort; L | reverse | list; L | unique | list; L | select | list; X | items | list
        L | reject('string') | list; L | select('lt', N) | list; L | map('string') | list; range(N, N) | list
        L | selectattr('n', 'eq', N) | list; L | rejectattr('tags') | list; L | map(attribute='name') | list""",
    "X": """X == X; X != X; S < S; N <= N; L > L; X >= X; X in L; S in S; X not in d; X and X; X or X; not X; X if X
        X if X else X; L[N]; X[X]; X.n; d.get(X); d.get(S, X); {S: X}; dict(plain, a=X); X | default(X); L | first
        X | default(X, true); L | last; L | min; L | max; S.startswith(S); S.endswith((S, S)); S.startswith(S, N, N)
        S.isdigit(); S.isspace(); X is defined; X is none; X is string; X is number; X is integer; X is float
        X is boolean; X is mapping; X is sequence; X is iterable; X is true; X is false; X is callable; N is odd
        N is divisibleby N; X is sameas false; X is escaped""",
}
FORMS = {kind: [form.strip() for form in forms.replace("\n", ";").split(";")] for kind, forms in FORMS.items()}
ATOMS = {"S": STRINGS, "N": NUMBERS, "L": LISTS, "X": OTHERS}


def table():
    return [line.replace("¶", "\n").replace("¬", "\r") for line in TABLE.strip("\n").split("\n")]


def expression(rng, kind, depth):
    """Now and then an operand is of the wrong kind, so that errors are compared too."""
    if kind == "X" or rng.random() < 0.06:
        kind = rng.choice("SNLX")
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(ATOMS[kind])
    form = rng.choice(FORMS[kind])
    filled = "".join(expression(rng, letter, depth - 1) if letter in FORMS else letter for letter in form)
    return f"({filled})"


def random_expression(rng):
    """The brackets make it print the value's repr, which shows its kind."""
    return f"{{{{ [{expression(rng, 'X', rng.choice([1, 1, 2, 3]))}] }}}}"


def random_statements(rng, depth=0):
    """Blocks that set and print a few variables, with all kinds of white space around their tags."""

    def space():
        return rng.choice(["", "", " ", "\n", "\n  ", " \n\t", ".\n", "\xa0"])

    def tag(inside):
        return f"{space()}{{%{rng.choice(['', '', '-', '+'])} {inside} {rng.choice(['', '', '-', '+'])}%}}{space()}"

    def block(opening, closing):
        return tag(opening) + random_statements(rng, depth + 1) + tag(closing)

    def name():
        return rng.choice(["a", "b", "n"])

    simple = [
        lambda: f"{{{{{rng.choice(['', '-'])} {name()} {rng.choice(['', '-'])}}}}}",
        lambda: tag(f"set {name()} = {rng.choice([name() + ' ~ 1', '0', '2'])}"),
        lambda: f"{space()}{{# c #}}{space()}",
    ]
    nested = [
        lambda: block(f"if {name()}", "else") + random_statements(rng, depth + 1) + tag("endif"),
        lambda: block(f"for {name()} in [0, 1]{rng.choice(['', ' if ' + name()])}", "endfor"),
        lambda: block(f"set {name()}", "endset"),
        lambda: block(f"macro m{depth}({rng.choice(['', name()])})", "endmacro") + tag(f"set b = m{depth}()"),
        lambda: block("generation", "endgeneration"),
    ]
    makers = simple * 2 + (nested if depth < 3 else [])
    return "".join(rng.choice(makers)() for _ in range(rng.randint(1, 4)))
