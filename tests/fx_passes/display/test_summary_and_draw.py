import io
import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch import fx, nn

import fx_passes
import tensorlike as tl
from fx_passes import draw, summary
from tools.draw_example import Critic

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")


def rows(traced, *specs):
    text = io.StringIO()
    summary(traced, *specs, file=text)
    table, *rest = text.getvalue().split("\n\n")
    return {cells[0]: cells[1:] for cells in (re.split(r"  +", line) for line in table.splitlines())}, rest


def test_summary_has_each_node_with_its_shape_or_status():
    traced = fx.symbolic_trace(Critic())
    table, (tally, fault) = rows(traced)
    assert list(table)[2:] == [node.name for node in traced.graph.nodes]
    assert table["body"] == ["Linear(state)", "f32[batch, 64]"]
    statuses = [table[guard.node.name][1] for guard in fx_passes.list_guards(traced)]
    assert statuses == ["kept", "proved", "kept", "failing"]
    assert tally == "guards: 2 kept, 1 proved, 1 failing"
    assert re.match(r"(?s)error: value: expected \[batch\], got f32\[batch, 1\].*draw_example.py:\d+", fault)
    assert not any("inferred" in node.meta for node in traced.graph.nodes)


def test_summary_prints_and_takes_specs(capsys):
    traced = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 2), nn.Linear(3, 1)))
    assert summary(traced, {"input": "f32[n 4]"}) is None
    assert re.search(r"f32\[n, 2\]\n_1 +Linear\(_0\) .*failing", capsys.readouterr().out)


def branches(x):
    x = x[None] if x.dim() == 1 else x
    return tl.assert_finite(x.sum(-1, keepdim=True))


def test_a_graph_from_trace_shows_its_assumptions():
    traced = fx_passes.trace(branches, (torch.ones(2, 3),))
    table, _ = rows(traced)
    assert ["assume x.dim() != 1", "kept"] in [cells[:2] for cells in table.values()]
    assert table["sum_1"][0] == "sum(x, -1, keepdim=True)"


def test_a_watch_that_is_not_listed_is_not_shown(tmp_path):
    traced = fx_passes.trace(nn.Sequential(nn.Linear(4, 2)), (torch.ones(3, 4),))
    assert "unchanged" in traced.code
    assert list(rows(traced)[0])[2:] == ["input_1", "has_type", "_0", "output"]
    assert "unchanged" not in draw(traced, tmp_path / "graph.dot").source


@pytest.mark.parametrize("show", [summary, lambda model: draw(model, "graph.dot")])
def test_an_untraced_model_is_refused(show):
    with pytest.raises(tl.SpecError, match="trace it first"):
        show(Critic())


def texts(svg, kind):
    """The words on each node or edge of a picture, by its title."""
    groups = ElementTree.fromstring(svg).findall(f".//{{*}}g[@class='{kind}']")
    return {
        group.findtext("{*}title"): " ".join(text.text for text in group.findall("{*}text")).strip()
        for group in groups
    }


@needs_dot
def test_the_picture_has_shapes_on_edges_and_marks_guards(tmp_path):
    drawing = draw(fx.symbolic_trace(Critic()), tmp_path / "graph.svg")
    svg = (tmp_path / "graph.svg").read_text(encoding="utf-8")
    assert drawing._repr_svg_() == svg
    assert texts(svg, "edge")["body->relu"] == "f32[batch, 64]"
    marks = [words.split()[0] for name, words in sorted(texts(svg, "node").items()) if "match" in name]
    assert marks == ["kept", "proved", "kept", "failing"]


@needs_dot
def test_a_condition_hangs_on_its_tensor_and_a_risky_broadcast_is_marked():
    def loss(value, reward):
        tl.check(value.shape[0] > 1)
        return value - reward

    svg = draw(fx.symbolic_trace(loss), specs=["batch 1", "batch"])._repr_svg_()
    assert set(texts(svg, "node")) == {"value", "reward", "require", "sub", "output"}
    assert "value->require" in texts(svg, "edge")
    assert "warning" in texts(svg, "node")["sub"]


@needs_dot
@pytest.mark.parametrize("name", ['a"]; x -> y [', "\\N\\l", "<b>&amp;</b>", "{a|b}", "größe", "\x07"])
def test_the_users_text_stays_text(name):
    graph = fx.Graph()
    graph.output(graph.create_node("call_module", name, (graph.placeholder("x"),), name="layer"))
    traced = fx.symbolic_trace(nn.ReLU())
    traced.add_module(name, nn.ReLU())
    vars(traced)["_graph"] = graph  # FX's own code generator cannot take these names
    nodes = texts(draw(traced)._repr_svg_(), "node")
    assert nodes == {"x": "x", "layer": name.replace("\x07", "\\x07") + ": ReLU", "output": "output"}


@needs_dot
@pytest.mark.parametrize(
    ("name", "start"), [("a.PNG", b"\x89PNG"), ("-a b.pdf", b"%PDF"), ("a.gv", b"digraph")]
)
def test_the_suffix_picks_the_format(tmp_path, name, start):
    draw(fx.symbolic_trace(nn.ReLU()), str(tmp_path / name))
    assert [file.read_bytes()[: len(start)] for file in tmp_path.iterdir()] == [start]


def test_without_graphviz_only_the_source_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    traced = fx.symbolic_trace(nn.ReLU())
    for path in (None, tmp_path / "graph.svg"):
        with pytest.raises(FileNotFoundError, match="Install Graphviz"):
            draw(traced, path)
    drawing = draw(traced, tmp_path / "graph.dot")
    assert [file.read_text() for file in tmp_path.iterdir()] == [drawing.source]


def test_a_bad_path_is_named(tmp_path):
    traced = fx.symbolic_trace(nn.ReLU())
    with pytest.raises(tl.SpecError, match=r"graph\.txt.*must end in \.svg"):
        draw(traced, tmp_path / "graph.txt")
    with pytest.raises(tl.SpecError, match="specs="):
        draw(traced, {"input": "n"})
    with pytest.raises(FileNotFoundError, match="missing"):
        draw(traced, tmp_path / "missing/graph.dot")
    assert list(tmp_path.iterdir()) == []


def test_a_summary_lists_the_sides_that_could_not_be_traced(capsys):
    def faulty(x):
        return x @ torch.ones(7, 2) if x.sum() > 0 else x

    fx_passes.summary(fx_passes.trace(faulty, (-torch.ones(2, 3),), paths="all"))
    place, why = capsys.readouterr().out.splitlines()[-2:]
    assert place.startswith("not traced: the other side of the test at") and "cannot be multiplied" in why
