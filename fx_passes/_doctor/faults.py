"""The kinds of fault that the stock tracer has, each with its effect and its cure."""

from fx_passes._sandbox.code.diagnostics import CAUGHT_EXCEPTION, LEAVES_TORCH, Diagnostic
from tensorlike._internal import Site

_TRACE = "Trace with fx_passes.trace, which keeps it."
OR_TRACE = " Or trace with fx_passes.trace."
_OR_BOTH_SIDES = ' Or trace with fx_passes.trace, which keeps both sides of a branch with paths="all".'
_OUTSIDE = "Move it into a submodule, and trace with fx_passes.trace(..., leaves=[that module])."

# The problem and the cure, for each kind of fault that stops the tracer and each that it keeps quiet about.
_STOPPING: dict[str, tuple[str, str]] = {
    "size decision": (
        "Python decides on a traced rank, size or other property",
        "For a check, use tl.assert_shape, tl.assert_rank or tl.check(condition). "
        "Before a branch, fix the rank or size with one of the first two." + _OR_BOTH_SIDES,
    ),
    "value decision": (
        "Python reads the values of a traced tensor",
        "For a check, use tl.assert_finite, tl.assert_in_range or tl.check(condition). "
        "For a branch, use torch.where." + _OR_BOTH_SIDES,
    ),
    "dtype or device decision": (
        "Python decides on a traced dtype or device",
        "For a check, use tl.assert_dtype or tl.assert_device. "
        "For a branch, test `x.dtype == ...` after fixing it with the first, or call x.to(...) in any case."
        + OR_TRACE,
    ),
    "gradient decision": (
        "Python decides on whether a traced tensor needs gradients",
        "For a check, use tl.assert_detached or tl.assert_requires_grad." + OR_TRACE,
    ),
    "layout decision": (
        "Python decides on a traced tensor's strides or its number of elements",
        "For a check, use tl.check(condition). For a branch, test x.shape after fixing it with "
        "tl.assert_shape, or call x.contiguous() in any case." + _OR_BOTH_SIDES,
    ),
    "validation": (
        "a distribution validates traced values",
        "Give it validate_args=False. Or trace with fx_passes.trace, which keeps the validation.",
    ),
    "value as number": (
        "Python needs the value of a traced tensor as a plain number",
        "Leave it a tensor, or use x.item()." + OR_TRACE,
    ),
    "type check": ("a Proxy fails this check of its type", "Use tl.assert_is_tensor_like(x)." + OR_TRACE),
    "class check": (
        "a Proxy fails this check of a class that is not Tensor",
        "Skip it under `if not tl.is_tracing():`, and check a container's entries with a tl.Schema."
        + OR_TRACE,
    ),
    "flag": (
        "Python decides on an argument, which is a Proxy",
        "Fix it with concrete_args." + _OR_BOTH_SIDES,
    ),
    "size as int": (
        "Python needs a traced size as a plain number",
        "Fix that size with tl.assert_shape and take its int(). Compute with math or torch, not NumPy. "
        "Or trace with fx_passes.trace, which keeps a loop of any length.",
    ),
    "len": (
        "len() of a traced value",
        "Use x.size(0) or x.dim(), or fix it with tl.assert_shape." + OR_TRACE,
    ),
    "iteration": (
        "Python walks through a traced tensor, shape or container",
        "Index it, or fix the rank of a shape with tl.assert_rank. "
        "Or trace with fx_passes.trace, which keeps a loop of any length.",
    ),
    "factory": (
        "a factory gets traced sizes one by one",
        "Pass them as a tuple: torch.zeros((n, 2))." + OR_TRACE,
    ),
    "traced argument": (
        "this torch function takes no Proxy in that place",
        "Make its tensor depend on an input, as with table.to(x.device), x.new_zeros or x.new_tensor. "
        "To convert a tensor, use x.to(...)." + OR_TRACE,
    ),
    "setitem": ("a Proxy has no item assignment", "Use torch.where or torch.cat." + OR_TRACE),
    "module built in forward": ("this layer is not a submodule", "Build it in __init__." + OR_TRACE),
    "annotation": (
        "FX cannot write this annotation into code",
        "Decorate the function with @tl.checked." + OR_TRACE,
    ),
    "vmap": ("vmap takes no Proxy", _TRACE),
    "library": ("", "Call it from a function marked with torch.fx.wrap." + OR_TRACE),
    LEAVES_TORCH: ("", _OUTSIDE),
    "error": ("", "Trace with fx_passes.trace."),
}
_SILENT: dict[str, tuple[str, str]] = {
    "isinstance": (
        "a Proxy gives another answer, so the other branch is traced",
        "For a tensor use tl.is_tensor_like(x)." + OR_TRACE,
    ),
    "None test": (
        "a Proxy is never None, so the other branch is traced",
        "Fix the argument with concrete_args." + OR_TRACE,
    ),
    "identity test": (
        "a Proxy is never that very object",
        "For a dtype, compare with == after tl.assert_dtype." + OR_TRACE,
    ),
    "size as key": ("a Proxy is found in no dict or set", "Fix that size with tl.assert_shape." + OR_TRACE),
    "in-place operator": (
        "this is traced as a new tensor, so what shares the old one's memory does not change",
        "Compute the whole tensor anew, as with torch.cat or torch.where, and use that." + OR_TRACE,
    ),
    "unused in-place result": (
        "dead-code elimination deletes this update, since nothing uses its result",
        "Use the result: x = x.clamp_(0, 1). If x is a view or has another name, trace with fx_passes.trace.",
    ),
    "constant overwritten": (
        "this tensor depends on no input, so every call would update one and the same constant",
        "Make it from an input, as with x.new_zeros." + OR_TRACE,
    ),
    "state update": ("this changes the model once, while tracing, and never again", _TRACE),
    "Python state": ("", "Trace with fx_passes.trace, which follows such state."),
    "random draw": (
        "this depends on no input, so it is drawn once and for all",
        "Make it depend on an input, as with torch.randn(n, device=x.device)." + OR_TRACE,
    ),
    "Python random": ("", "Trace with fx_passes.trace, which draws on each call."),
    CAUGHT_EXCEPTION: ("", "Use an operation that does not raise. Or: " + _OUTSIDE),
    "training flag": (
        "the mode is frozen, so train() and eval() stop working here",
        "Use a layer, such as nn.Dropout." + OR_TRACE,
    ),
    "grad or autocast region": ("the region vanishes", "For no_grad use detach()." + OR_TRACE),
    "autograd.Function": (
        "only its forward is traced, so its backward is lost",
        "Call it from a function marked with torch.fx.wrap." + OR_TRACE,
    ),
    "hook": ("the hooks of the root module are dropped", _TRACE),
    "wrong result": ("", "Trace with fx_passes.trace."),
}


def fault(kind: str, site: Site, detail: str = "") -> Diagnostic:
    """`detail` says what the problem is, in place of the kind's own words."""
    problem, cure = _SILENT.get(kind) or _STOPPING[kind]
    return Diagnostic(site, detail or problem, kind, "silent" if kind in _SILENT else "stops", cure)
