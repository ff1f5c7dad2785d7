import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tensorlike import Schema, Spec, SpecError

PINNED = Path(__file__).parents[2] / "fixtures/schema_v1.yaml"
TRANSITION = Schema(
    {
        "obs": Spec("batch _ 2", dtype=torch.float32, finite=True, low=[-1.5, -torch.inf], high=4),
        "action": Schema(Spec("batch _", dtype="integer", one_of=range(3)), coerce=True),
        "policy": Spec("batch _ n | batch _ k n", optional=True, probabilities=True, atol=1e-3),
        ("a.b",): Spec(dtype=(torch.float16, torch.float32), library="numpy"),
        "next": Schema({"done": Spec("*rows", dtype=torch.bool)}, optional=True),
    },
    batch_size=("batch", None),
    device="cpu",
    strict=True,
    name="transition",
    title="One step",
    description="What the replay buffer holds.",
    metadata={"tags": ["rl"], "rate": 0.5},
)
HEAD = "format: tensorlike-schema\nversion: 1\n"


def test_version_1_is_read_and_written_as_it_always_was():
    document = yaml.safe_load(PINNED.read_text())
    assert Schema.load(PINNED) == Schema.from_json(json.dumps(document)) == TRANSITION
    assert yaml.safe_load(TRANSITION.to_yaml()) == json.loads(TRANSITION.to_json()) == document


words = st.text(max_size=4) | st.sampled_from(
    ["on", "010", "null", "<<", "a.b", "\\", "keys", "spec", "1e3", "="]
)
numbers = st.floats(allow_nan=False) | st.integers()
specs = st.builds(
    Spec, st.sampled_from(["", "*b #n", "_ n+1"]), low=st.none() | numbers, optional=st.booleans()
)
options = {"coerce": st.booleans(), "description": st.none() | words}
schemas = st.recursive(
    st.builds(Schema, specs, **options),
    lambda inner: st.builds(
        Schema,
        st.dictionaries(st.tuples(words), inner, max_size=3),
        batch_size=st.sampled_from([None, (), 8, (None, "t")]),
        metadata=st.none() | st.dictionaries(words, words | st.floats(-1e30, 1e30), max_size=2),
        **options,
    ),
    max_leaves=4,
)


@given(schemas)
def test_any_schema_round_trips(schema):
    assert Schema.from_json(schema.to_json()) == Schema.from_yaml(schema.to_yaml()) == schema


@pytest.mark.parametrize("suffix", [".json", ".YML"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(suffix, encoding, tmp_path):
    path, schema = tmp_path / f"schema{suffix}", Schema({"größe": "f32[n]"})
    schema.save(path)
    typed = path.read_text().replace("\\u00f6\\u00df", "öß").replace("\\xF6\\xDF", "öß")
    path.write_text("\n" + typed.rstrip(), encoding, newline="\r\n")
    assert Schema.load(path) == schema
    path.write_text(typed, "cp1252")
    with pytest.raises(SpecError, match=r"schema\..*not UTF-8"):
        Schema.load(path)


def test_yaml_as_people_type_it():
    text = """
    format: tensorlike-schema   # a comment
    version: "1"
    batch_size: [32, null]
    keys:
      on: &flag {spec: "bool[ n ]", coerce: yes}
      010: {<<: *flag, coerce: no}
      next.obs: float32[n 4]  low=1e-3
    """
    keys = {"on": Schema("bool[n]", coerce=True), "010": "bool[n]", "next.obs": "f32[n 4] low=0.001"}
    assert Schema.from_yaml(text) == Schema(keys, batch_size=(32, None))


def test_a_pandera_file_typed_without_its_header():
    assert Schema.from_yaml("keys: {x: {dtype: float32, shape: [null, 2]}}") == Schema({"x": "f32[_ 2]"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a schema is a mapping"),
        ("format: tensorlike-schema\nversion: 2\nkeys: {}", "version must be 1"),
        ("version: 1\nkeys: {}", "format must be 'tensorlike-schema'"),
        ("keys:\n  x: f32[n]", "read in pandera's format, since it has no 'format'"),
        (HEAD + "strcit: true\nkeys: {}", "did you mean 'strict'"),
        (HEAD + "strict: 'no'\nkeys: {}", "strict must be true or false"),
        (HEAD + "keys:\n  x: f32[n]\n  x: f32[m]", "line 5: the key 'x' appears twice"),
        (HEAD + "keys:\n  a:\n    keys:\n      x: flaot32[n]", r"a\.x: unknown dtype 'flaot32'"),
        (HEAD + "keys:\n  x: f32[n] low=1,5", "x: cannot read the value of 'low=1,5'"),
        (HEAD + "keys:\n  x: batch #n", "x: expected a Spec .* holds '#'"),
        (HEAD + "keys:\n  x: [batch 4]", r"x: expected a Spec .* starts with '\['"),
        (HEAD + "keys:\n  x:", "x: expected a Spec .*got nothing"),
        (HEAD + "keys:\n  a:\n    x: f32[n]", "a: unknown option 'x'"),
        (HEAD + "keys:\n\tx: f32[n]", "(?s)not valid YAML.*line 4"),
        (HEAD + "keys:\n  x: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (HEAD + "keys:\n  x: f32[exit()]", "x: bad axis"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(SpecError, match=message):
        Schema.from_yaml(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "the text is empty"),
        ("// mine\n{}", "line 1 column 1.*'// mine"),
        ('{"keys": {}, "keys": {}}', "the key 'keys' appears twice"),
    ],
)
def test_a_mistake_in_json_is_named(text, message):
    with pytest.raises(SpecError, match=message):
        Schema.from_json(text)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (Schema.from_json, " " * (8 * 2**20 + 1), "at most 8 MiB"),
        (Schema.from_json, "[" * 200 + "]" * 200, "more than 100 levels"),
        (Schema.from_json, "[" * 10**6, "more than 100 levels"),
        (Schema.from_yaml, "[" * 10**6, "more than 100 levels"),
        (Schema.from_yaml, "- " * 10**5, "more than 100 levels"),
        (Schema.from_yaml, ALIASES, "more than 1,000,000 values"),
        (Schema.from_yaml, HEAD + "keys:\n  x: f32[] low=" + "[" * 10**5 + "]", "x: .*at most 32 brackets"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:12],
)
def test_limits(read, text, message):
    with pytest.raises(SpecError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (Schema({"a.x": Schema("n", checks=torch.isfinite)}), r"a\.x: the custom check isfinite"),
        (Schema({}, metadata={"size": (1, 2)}), "metadata can be saved only if"),
    ],
)
def test_what_would_be_lost_is_an_error_and_keeps_the_old_file(schema, message, tmp_path):
    path = tmp_path / "schema.json"
    TRANSITION.save(path)
    with pytest.raises(SpecError, match=message):
        schema.save(path)
    assert Schema.load(path) == TRANSITION


def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "schema.json", resource.getrlimit(resource.RLIMIT_FSIZE)
    Schema({}).save(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"schema\.json"):
            TRANSITION.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Schema.load(path) == Schema({}) and os.listdir(tmp_path) == ["schema.json"]


def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.yaml", tmp_path / "link.yaml"
    real.touch(0o600)
    link.symlink_to(real)
    TRANSITION.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and Schema.load(real) == TRANSITION
    with pytest.raises(SpecError, match=r"ends in \.json"):
        TRANSITION.save(tmp_path / "schema.txt")


def test_nothing_optional_is_needed_or_loaded_early():
    script = """
import sys
sys.modules.update(yaml=None, tensordict=None, gymnasium=None, pandera=None)
import tensorlike
assert not any("_schemas" in name or "_plan" in name for name in sys.modules if name.startswith("tensorlike"))
import tensorlike.tensordict
schema = tensorlike.Schema.from_json(tensorlike.Schema({"x": "n"}).to_json())
schema.validate(schema.example())
for use in (schema.to_yaml, lambda: schema.from_gymnasium(None)):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install PyYAML" in output and "pip install gymnasium" in output


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_other_alphabets_are_written_as_they_are(suffix, tmp_path):
    path = tmp_path / f"schema.{suffix}"
    schema = Schema({"награда": "f32[批]", "a\x85b\u2028": "[]", "\ud800": "[]"}, description="für 🤖")
    schema.save(path)
    assert all(word in path.read_text(encoding="utf-8") for word in ("награда", "批", "für 🤖"))
    assert Schema.load(path) == schema
