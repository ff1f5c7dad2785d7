"""Code written for pandera runs with `tensorlike.tensordict`, and none of pandera's faults carries over."""

import io
import pickle

import pandera
import pandera.tensordict
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass
from torch import fx

import tensorlike
import tensorlike.tensordict as pa
from tensorlike import GuardError, Schema, SpecError

both_libraries = pytest.mark.parametrize("lib", [pa, pandera.tensordict], ids=["tensorlike", "pandera"])


def batch(**changes):
    entries = {
        "obs": torch.rand(4, 3),
        "action": torch.tensor([0, 1, 2, 1]),
        "next": {"done": torch.zeros(4) > 0},
    }
    return TensorDict({**entries, **changes}, batch_size=[4])


def one(values, dtype=None):
    return TensorDict(x=torch.tensor(values, dtype=dtype), batch_size=[len(values)])


def accepts(schema, data):
    try:
        schema.validate(data)
    except (pa.SchemaError, pandera.errors.SchemaError):
        return False
    return True


def object_form(lib):
    keys = {
        "obs": lib.Tensor(dtype=torch.float32, shape=(None, 3), checks=pandera.Check.in_range(0, 1)),
        "action": lib.Tensor(
            "int64", (None,), [pandera.Check.isin([0, 1, 2]), pandera.Check(lambda t: t.sum() < 8)]
        ),
        ("next", "done"): lib.Tensor(dtype=torch.bool),
    }
    return lib.TensorDictSchema(keys=keys, batch_size=(4,))


def class_form(lib):
    class Step(lib.TensorDictModel):
        obs: torch.float32 = lib.Field(shape=(None, 3), ge=0, le=1)
        action: torch.int64 = lib.Field(
            shape=(None,), isin=[0, 1, 2], checks=pandera.Check(lambda t: t.sum() < 8)
        )
        done: torch.bool = lib.Field(alias=("next", "done"))

        class Config:
            batch_size = (4,)

    return Step


@both_libraries
@pytest.mark.parametrize("form", [object_form, class_form])
def test_the_same_code_gives_the_same_verdicts(lib, form):
    schema = form(lib)
    assert accepts(schema, batch())
    for bad in (
        batch(obs=torch.rand(4, 2)),
        batch(obs=torch.rand(4, 3).double()),
        batch(obs=torch.full((4, 3), torch.nan)),
        batch(action=torch.tensor([0, 0, 0, 3])),
        batch(action=torch.full((4,), 2)),
        batch()[:2],
        batch().exclude("obs"),
    ):
        assert not accepts(schema, bad)


@both_libraries
def test_the_same_code_reads_the_same_errors(lib):
    schema = lib.TensorDictSchema({"x": lib.Tensor(checks=pandera.Check.gt(0)), "y": lib.Tensor()})
    with pytest.raises(lib.SchemaErrors) as caught:
        schema.validate(one([1, -2, 3, -4]), lazy=True)
    assert caught.value.error_counts == {"COLUMN_NOT_IN_DATAFRAME": 1, "CHECK_ERROR": 1}
    assert {error.column_name: error.failure_cases for error in caught.value.schema_errors} == {
        "x": {"index": [1, 3], "failure_case": [-2, -4], "n_failure_cases": 2},
        "y": {"failure_case": ["y"]},
    }
    assert caught.value.message["SCHEMA"]["COLUMN_NOT_IN_DATAFRAME"][0]["column"] == "y"


@both_libraries
def test_the_same_code_infers_coerces_and_saves(lib, tmp_path):
    data = batch().exclude("next")
    schema = lib.infer_schema(data)
    assert (schema.keys["obs"].shape, schema.keys["obs"].dtype.type) == ((4, 3), torch.float32)
    assert (schema.batch_size, schema.coerce, len(schema.keys["action"].checks)) == ((4,), True, 0)
    lib.to_yaml(schema, tmp_path / "s.yaml")
    for again in (schema, lib.from_yaml(tmp_path / "s.yaml"), lib.from_json(lib.to_json(schema))):
        assert not accepts(again, batch(obs=data["obs"] + 1))
        narrow = batch(obs=data["obs"], action=data["action"].int())
        assert (again.validate(narrow)["action"].dtype, narrow["action"].dtype) == (torch.int64, torch.int32)
    assert schema.validate(narrow, inplace=True) is narrow and narrow["action"].dtype == torch.int64


@both_libraries
def test_a_batch_saved_with_its_schema_is_validated_on_loading(lib, tmp_path):
    pytest.importorskip("tensordict", "0.15", reason="torch.load refuses an older TensorDict")
    schema, path = lib.TensorDictSchema({"x": lib.Tensor(torch.int64)}), tmp_path / "new" / "batch.pt"
    lib.save(schema, one([1]), path)
    assert pa.load(path)["x"] == 1
    lib.save(schema, one([0.5]), path)
    with pytest.raises(pa.SchemaError, match="expected dtype i64"):
        pa.load(path)


@pytest.mark.parametrize("syntax", ["yaml", "json"])
def test_reads_the_files_that_pandera_writes(syntax, tmp_path):
    def build(lib):
        checks = [
            pandera.Check.in_range(0, 9, include_max=False),
            pandera.Check.ge(1e-9),
            pandera.Check.le(torch.inf),
            pandera.Check.notin([3]),
            pandera.Check.ne(4),
        ]
        keys = {"a.b": lib.Tensor(torch.float32, (None, 2), checks), "on": lib.Tensor(nullable=True)}
        nested = {("next", "x"): lib.Tensor("uint8")} if syntax == "yaml" else {}
        return lib.TensorDictSchema(keys | nested, batch_size=(None,), coerce=True)

    path = tmp_path / f"schema.{syntax}"
    getattr(pandera.tensordict, f"to_{syntax}")(build(pandera.tensordict), path)
    assert Schema.load(path) == getattr(pa, f"from_{syntax}")(str(path)).schema == build(pa).schema
    assert str(Schema.load(path).specs[r"a\.b"]) == "f32[_ 2] low=1e-09 high=Infinity below=9 none_of=[3,4]"


def test_a_callable_in_a_pandera_file_is_an_error():
    theirs = pandera.tensordict
    text = theirs.to_yaml(
        theirs.TensorDictSchema({"x": theirs.Tensor(checks=pandera.Check(lambda t: t > 0))})
    )
    with pytest.raises(SpecError, match="x: the check '<lambda>' is not built in"):
        pa.from_yaml(text)


def test_schema_level_checks_and_dtype_are_honoured():
    whole = pa.TensorDictSchema(["x"], checks=pa.Check(lambda td: td["x"].sum() > 0))
    assert accepts(whole, one([2, -1])) and not accepts(whole, one([-1]))
    assert not accepts(pa.TensorDictSchema(["x"], checks=pa.Check.ge(0)), one([2, -1]))
    typed = pa.TensorDictSchema(["x"], dtype=torch.float32)
    assert accepts(typed, one([1.0])) and not accepts(typed, one([1]))


@pytest.mark.parametrize("decorators", [pa, pandera], ids=["ours", "pandera's"])
def test_config_fields_check_methods_and_inheritance_are_honoured(decorators):
    from pandera.api.dataframe import model_components

    decorators = model_components if decorators is pandera else decorators

    class Parent(pa.TensorDictModel):
        x: torch.Tensor = pa.Field(dtype=torch.int64)

        class Config:
            batch_size = (2,)

        @decorators.check("x")
        def even(cls, x):
            return x % 2 == 0

    class Child(Parent):
        class Config:
            strict = True

        @decorators.dataframe_check
        def rising(cls, td):
            return td["x"][0] < td["x"][1]

    good = one([0, 2])
    assert Child(good) is good and Child.x == "x"
    for bad in (one([0.0, 2.0]), one([0, 2, 4]), one([0, 1]), one([2, 0]), good.clone().set("y", good["x"])):
        assert not accepts(Child, bad)


def model(**body):
    return type("Model", (pa.TensorDictModel,), body)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: model(Config=type("Config", (), {"batchsize": (2,)})), "did you mean 'batch_size'"),
        (lambda: model(Config=type("Config", (), {"strict": "filter"})), "strict must be true or false"),
        (lambda: model(x=pandera.tensordict.Field()), "expected a tensorlike.tensordict.Field"),
        (lambda: model(f=pa.check("y")(lambda cls, y: True)), "'y', which is not a field"),
        (lambda: model(__annotations__={"x": torch.int64}, x=pa.Field(dtype="float32")), "its Field says"),
        (lambda: pa.Field(shap=(1,)), "no option 'shap'"),
        (lambda: pa.Field(unique=True), "does not support unique=True"),
        (lambda: pa.Check.gt(0, ignore_na=True), "does not support ignore_na=True"),
        (lambda: pa.Check.gt(0, eror="x"), "no option 'eror'"),
        (lambda: pa.Tensor(checks=pandera.Check.str_length(1, 2)), "'str_length' is not built in"),
        (lambda: pa.Check.gt(None), "needs a value"),
        (lambda: pa.Tensor(dtype="flaot32"), "expected a torch dtype"),
        (lambda: pa.TensorDictSchema(["x"]).validate(one([1]), head=1), "does not support head=1"),
        (lambda: pa.to_json(object_form(pa)), "action: the custom check <lambda> .*cannot be saved"),
    ],
)
def test_what_is_not_supported_raises(misuse, message):
    with pytest.raises(SpecError, match=message):
        misuse()


def test_the_global_switch_is_honoured():
    with tensorlike.set_level("off"):
        assert accepts(object_form(pa), one([1]))


@pytest.mark.parametrize(
    ("check", "good", "bad", "dtype"),
    [
        (pa.Check.eq(1), 1, 2, None),
        (pa.Check.ne(1), 2, 1, None),
        (pa.Check.notin([1, 2]), 3, 2, None),
        (pa.Check.isin([True]), True, False, torch.bool),
        (pa.Check.isin(0.1, 0.2), 0.1, 0.3, torch.float64),
        (pa.Check.between(0, 1, include_min=False), 1.0, 0.0, None),
        (pa.Check.lt(3, error="too large"), 2, 3, None),
        (pandera.Check.lt(3, name="small"), 2, 3, None),
        (pa.Check(lambda x: 0 < x < 1, element_wise=True), 0.5, 1.5, None),
        (pandera.Check(lambda x, least: x >= least, least=2), 2, 1, None),
    ],
)
def test_checks(check, good, bad, dtype):
    schema = pa.TensorDictSchema({"x": pa.Tensor(checks=check)})
    assert accepts(schema, one([good, good], dtype)) and not accepts(schema, one([good, bad], dtype))


def test_bounds_do_not_wrap():
    assert not accepts(
        pa.TensorDictSchema({"x": pa.Tensor(checks=pa.Check.gt(256))}), one([200], torch.uint8)
    )
    assert accepts(pa.TensorDictSchema({"x": pa.Tensor(checks=pa.Check.le(300))}), one([200], torch.uint8))


def test_no_nan_no_inf_and_warnings():
    no_nan, no_inf = model(x=pa.Field(no_nan=True)), model(x=pa.Field(no_inf=True))
    assert [accepts(m, one([v])) for m in (no_nan, no_inf) for v in (torch.nan, -torch.inf)] == [0, 1, 1, 0]
    with pytest.warns(pa.errors.SchemaWarning, match="greater_than failed"):
        assert accepts(model(x=pa.Field(gt=0, raise_warning=True)), one([0]))


def test_lazy_stacks_are_checked_member_by_member():
    schema = pa.TensorDictSchema({"x": pa.Tensor(torch.float32, (2, None))})
    assert not accepts(
        schema, LazyStackedTensorDict(TensorDict(x=torch.ones(1)), TensorDict(x=torch.ones(1).long()))
    )
    assert accepts(schema, LazyStackedTensorDict(TensorDict(x=torch.ones(1)), TensorDict(x=torch.ones(3))))


@pytest.mark.parametrize("value", [1.9, torch.nan])
def test_coercion_never_changes_a_value(value):
    assert not accepts(pa.TensorDictSchema({"x": pa.Tensor(torch.int64, coerce=True)}), one([value]))


def test_absent_keys_tensorclasses_dicts_and_nested_keys():
    @tensorclass
    class Outer:
        next: TensorDict

    schema = pa.TensorDictSchema({("next", "x"): pa.Tensor(torch.int64), "y": pa.Tensor(required=False)})
    for good in (Outer(next=one([1]), batch_size=[1]), {"next": {"x": torch.tensor([1])}}):
        assert schema.validate(good) is good
    with pytest.raises(pa.SchemaErrors) as caught:
        schema.validate(batch(), lazy=True)
    assert [error.column_name for error in caught.value.schema_errors] == [("next", "x")]
    assert pickle.loads(pickle.dumps(caught.value)).error_counts == {"COLUMN_NOT_IN_DATAFRAME": 1}
    assert ("next", "done") in pa.from_json(pa.to_json(pa.infer_schema(batch()))).keys


def test_files_lose_nothing():
    tensor = pa.Tensor(torch.int64, (), pa.Check.ge(0), coerce=True, required=False, description="steps")
    schema = pa.TensorDictSchema({"x": tensor}, batch_size=(), name="counts")
    stream = io.StringIO()
    pa.to_yaml(schema, stream)
    for loaded in (
        pa.from_yaml(io.StringIO(stream.getvalue())),
        pa.from_json(pa.to_json(schema, indent=None)),
    ):
        x = loaded.keys["x"]
        assert loaded == schema
        assert (loaded.name, loaded.batch_size, x.shape, x.coerce, x.required) == (
            "counts",
            (),
            (),
            True,
            False,
        )


def test_a_schema_pickles():
    checks = [pa.Check.gt(0), pa.Check.lt(3, error="too large")]
    schema = pickle.loads(pickle.dumps(pa.TensorDictSchema({"x": pa.Tensor(torch.int64, checks=checks)})))
    assert [accepts(schema, one([value])) for value in (0, 1, 3)] == [False, True, False]


def test_a_built_in_check_with_the_users_words_reports_elements_and_traces():
    schema = pa.TensorDictSchema({"x": pa.Tensor(checks=pa.Check.gt(0, error="too small"))})
    with pytest.raises(pa.SchemaError, match="too small") as caught:
        schema.validate(one([1, -2]))
    assert caught.value.failure_cases == {"index": [1], "failure_case": [-2], "n_failure_cases": 1}
    traced = fx.symbolic_trace(lambda td: schema.validate(td)["x"])
    assert traced(one([1])) == 1
    with pytest.raises(GuardError, match="too small"):
        traced(one([0]))


def test_what_a_graph_cannot_do_raises():
    warning, casting = (
        model(x=pa.Field(gt=0, raise_warning=True)),
        model(x=pa.Field(dtype="int64", coerce=True)),
    )
    with pytest.raises(SpecError, match="raise_warning=True"):
        fx.symbolic_trace(lambda td: warning.validate(td))
    with pytest.raises(SpecError, match="coerced in place"):
        fx.symbolic_trace(lambda td: casting.validate(td, inplace=True))


def test_it_traces():
    schema = object_form(pa)
    traced = fx.symbolic_trace(lambda td: schema.validate(td)["obs"] * 2)
    assert traced(batch()).shape == (4, 3)
    with pytest.raises(GuardError, match="action"):
        traced(batch(action=torch.full((4,), 2)))


def meets(checks, data, lib=pa):
    try:
        lib.TensorDictSchema(keys={"x": lib.Tensor(checks=checks)}).validate(data)
    except (pa.SchemaError, pandera.errors.SchemaError):
        return False
    return True


@pytest.mark.parametrize("name", ["gt", "ge", "lt", "le"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_bound_for_each_element_means_what_it_does_to_pandera(name, dtype):
    bound = torch.tensor([0, 2], dtype=dtype)
    for row in ([0, 2], [1, 3], [1, 2], [-1, 1], [-1, 3]):
        data = one([row], dtype)
        expected = meets([getattr(pandera.Check, name)(bound)], data, pandera.tensordict)
        assert meets(getattr(pa.Check, name)(bound), data) == expected


def test_bounds_for_each_element_combine_exactly():
    checks = [
        pa.Check.gt([2**60, 0]),
        pa.Check.gt(0.5),
        pa.Check.between(-1, [[2**60 + 2]], include_max=False),
    ]
    verdicts = [
        meets(checks, one([row])) for row in ([2**60 + 1, 1], [2**60, 1], [2**60 + 2, 1], [2**60 + 1, 0])
    ]
    assert verdicts == [True, False, False, False]
    with pytest.raises(SpecError, match="cannot fit one tensor"):
        pa.Tensor(checks=[pa.Check.ge([0, 1]), pa.Check.ge([0, 1, 2])])


def test_a_value_for_each_element():
    check = pa.Check.eq(torch.tensor([0, 2]))
    assert meets(check, one([[0, 2]])) and not meets(check, one([[2, 0]]))


def test_a_built_in_check_of_the_whole_schema_may_have_its_own_words():
    schema = pa.TensorDictSchema(keys=["x"], checks=pa.Check.gt(0, error="not positive"))
    schema.validate(one([1]))
    with pytest.raises(pa.SchemaError, match="not positive"):
        schema.validate(one([0]))


def test_a_stream_that_is_not_unicode_gets_escapes(tmp_path):
    schema = pa.TensorDictSchema(keys=["größe", "状態"])
    with open(tmp_path / "schema.yaml", "w", encoding="cp1252") as stream:
        pa.to_yaml(schema, stream)
    assert pa.from_yaml(tmp_path / "schema.yaml") == schema
