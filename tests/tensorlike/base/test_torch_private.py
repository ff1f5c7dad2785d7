"""What this package takes for granted of torch's private APIs. The storage probes are in test_storage.py."""

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tensorlike._base import torch_private as private


def state_under(run):
    seen = []

    def probe(x):
        questions = (private.is_stock_tracing, private.is_intercepted, private.is_recording_operators)
        seen.append([question.__name__ for question in questions if question()])
        return x

    run(probe)
    return seen[0]


def test_who_is_running():
    x = torch.ones(2)
    assert state_under(lambda probe: probe(x)) == []
    assert state_under(fx.symbolic_trace) == ["is_stock_tracing"]
    assert state_under(lambda probe: torch.vmap(probe)(x)) == ["is_intercepted"]
    assert state_under(lambda probe: make_fx(probe)(x)) == ["is_intercepted", "is_recording_operators"]
    assert private.is_fake(FakeTensorMode().from_tensor(x))
    assert not private.is_fake(x.to("meta"))


def test_dynamo_runs_a_compile_time_function_and_shows_it_the_stack():
    @private.compile_time()
    def name_of_caller():
        return private.dynamo_stack()[-1].name

    def compiled_function(x):
        return x + 1, name_of_caller()

    assert (
        torch.compile(compiled_function, fullgraph=True, backend="eager")(torch.ones(1))[1]
        == "compiled_function"
    )


def test_an_inline_only_function_is_no_frame_of_its_own():
    graphs = []
    function = private.inline_only(lambda x: x + 1)
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs == []


def test_attribute_proxies_get_their_node_on_first_use():
    attribute = fx.Proxy(fx.Graph().placeholder("x")).shape
    assert private.has_no_node_yet(attribute)
    assert attribute.node.target is getattr
    assert not private.has_no_node_yet(attribute)


def test_a_root_function_takes_starred_arguments_last():
    def function(a, *rest, key, **more):
        return a, rest, key, more

    assert private.with_all_arguments_positional(function, 4)(1, 2, 3, 4) == (1, 3, 2, 4)


def test_module_tables_and_pytree_nodes():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1, affine=False))
    assert [list(table)[:1] for table in private.module_tables(module[0])] == [
        ["weight"],
        ["running_mean"],
        [],
    ]
    assert private.pytree_node(dict).flatten_fn({"a": 1})[0] == [1]
    assert private.pytree_node(int) is None
