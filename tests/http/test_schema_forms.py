import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue._http.console.approvals.schema_forms import SchemaForm
from retinue_registry.common import json_values
from retinue_registry.common.field_errors import InvalidValue

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)
SCHEMAS = st.sampled_from(
    [
        True,
        {},
        {"type": "string"},
        {"type": ["number", "null"]},
        {"enum": [1, "a"]},
        {"$ref": "#"},
        {"items": {"type": "string"}},
    ]
)


@given(st.fixed_dictionaries({"a": VALUES, "b": VALUES, "other": VALUES}), SCHEMAS)
def test_changing_one_field_leaves_every_other_exactly_as_it_was(args, schema):
    form = SchemaForm("args", {"properties": {"a": schema, "b": schema, "n": {"type": "integer"}}}, {**args, "n": 1})
    typed = {field.name: field.initial for field in [*form.parts, form.whole]}
    [number] = [field for field in form.parts if field.label == "n"]

    assert json_values.same(form.read(typed | {number.name: "2"}), {**args, "n": 2})


@pytest.mark.parametrize("text", ["1,000", "50 euros", "", "NaN", "1e999", "true", '"50"'])
def test_what_is_not_plainly_a_number_is_refused(text):
    form = SchemaForm("args", {"properties": {"amount": {"type": "number"}}, "required": ["amount"]}, {"amount": 349})

    with pytest.raises(InvalidValue) as refusal:
        form.read({form.parts[0].name: text})

    assert refusal.value.problems == [("amount", "Write a number, such as 1250 or 49.5")]


@pytest.mark.parametrize(
    ("schema", "text", "meant"),
    [
        ({"type": "array", "items": {"type": "string"}}, '["a", "b"]', ["a", "b"]),
        ({"type": "array", "items": {"type": "string"}}, "[urgent]\n12", ["[urgent]", "12"]),
        ({}, "yes", "yes"),
        ({"type": ["string", "integer"]}, "soon", "soon"),
        ({"type": ["string", "null"]}, "", None),
    ],
)
def test_an_answer_is_read_as_it_was_meant(schema, text, meant):
    assert SchemaForm("answer", schema).read({"answer": text}) == meant


def test_constants_are_choices_and_a_lists_choices_are_named():
    either = {"oneOf": [{"const": "a"}, {"const": 2}]}
    one, several = SchemaForm("answer", {"properties": {"one": either, "several": {"items": either}}}).parts
    assert (one.choices, several.hint) == (("a", 2), 'Each is one of ["a", 2].')


def test_an_optional_argument_that_is_cleared_is_left_out_and_its_default_is_shown():
    form = SchemaForm("args", {"properties": {"days": {"type": "integer", "default": 9}}}, {"days": 3, "id": 1})
    assert (form.read({form.parts[0].name: ""}), form.parts[0].hint) == ({"id": 1}, "Left empty, it is 9.")
