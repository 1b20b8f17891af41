import pytest

from retinue_registry.common import limits
from retinue_registry.expressions.templates import ExpressionError, render

VARIABLES = {"input": {"n": 3, "items": [{"a": 2, "ok": True}, {"a": 1}], "text": "{{ 7 * 7 }}", "big": "x" * 100_000}}


def evaluate(template):
    """Evaluate with 1 MiB of the size limit left, so that an expression which grows reaches the limit quickly."""
    return render(template, VARIABLES, limits.EXPRESSION_BYTES - limits.MIB)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ input.n }}", 3),
        (" {{ input.n + 1 }}\n", 4),
        ("n={{ input.n }}, {{ input.items[1] }}, {{ none }}\n", 'n=3, {"a": 1}, null\n'),
        ({"list": ["{{ input.n > 2 and not false }}", 5]}, {"list": [True, 5]}),
        ("{{ input.text }} {{ input.text | upper }}", "{{ 7 * 7 }} {{ 7 * 7 }}"),
        ("{{ '{{' }} {% for %} {# #}", "{{ {% for %} {# #}"),
        ("{{ input.items | pluck('a') | sort | join('-') }}", "1-2"),
        ("{{ input.items | where('ok') | length }}", 1),
        ("{{ input.missing.deeper | default('none') }}", "none"),
        ("{{ 'yes' if input.missing is defined else input.items[:1] }}", [{"a": 2, "ok": True}]),
        ("{{ '[1, 2]' | fromjson | sum }}", 3),
    ],
)
def test_expressions_give_json_and_data_is_never_expanded(template, expected):
    assert evaluate(template) == expected


@pytest.mark.parametrize(
    "expression",
    [
        *("input.__class__", "input['__class__']", "input.text.upper", "input.text.upper()", "input | attr('keys')"),
        *("self", "range(9)", "lipsum", "cycler.__init__.__globals__", "input.keys", "[input.missing]"),
        *("9 ** 9 ** 9", "'x' * 99999999999", "[1] * 99999999999", "'%99999999999s' % 1", "'x' | center(99999999999)"),
        "input.big | replace('x', input.big)",
        "input.big | replace('x', 'x ') | split | join(input.big)",
        "'\"'" + " | tojson" * 60,
        "(" * 2000 + "1" + ")" * 2000,
        " + ".join(["1"] * 500),
        *("1 if false", "'%99999999999d' is even", "1 / 0", "'nan' | float", "1 +"),
    ],
    ids=lambda expression: expression[:40],
)
def test_an_expression_can_neither_reach_python_nor_grow_without_bound(expression):
    with pytest.raises(ExpressionError):
        evaluate(f"{{{{ {expression} }}}}")
