"""One module serves the paths of all its examples."""

import torch

from tests.fx_passes.tracer.paths import Forms, assert_follows, batches, noise

FORMS = Forms()


POSITIVE, NEGATIVE = (torch.ones(4, 3), -torch.ones(4, 3))


def both_ways(f):
    FORMS.add((POSITIVE,), *batches(), also=[(NEGATIVE,)])(f)

    return FORMS.add((POSITIVE,), *batches(), paths="all")(f)


@both_ways
def early(x):
    if x.sum() > 0:
        return x * 2
    return x.sin()


@both_ways
def ternary(x):
    return (x * 2 if x.sum() > 0 else x.sin()).cos()


@both_ways
def and_or(x):
    return x + 1 if (x.sum() > 0 and x.mean() > 0) or x.max() > 100 else x


@both_ways
def kinds(x):
    if x.sum() > 0:
        return (x, None)
    return {"a": x}


@both_ways
def number(x):
    k = 2 if x.sum() > 0 else 0.5
    return (x * k, k)


@both_ways
def string(x):
    mode = "a" if x.sum() > 0 else "b"
    y = x.relu()
    return (y + 1 if mode == "a" else y - 1, mode)


@both_ways
def inplace(x):
    if x.sum() > 0:
        x.mul_(2)
    return x + 1


@both_ways
def alias(x):
    y = x if x.sum() > 0 else x.clone()
    y.add_(1)
    return x


@both_ways
def item(x):
    m = x.sum().item()
    if m > 0:
        x = x / m
    return x


@both_ways
def raising(x):
    if x.abs().max() > 8:
        raise ValueError("big")
    return x if x.sum() > 0 else -x


@FORMS.add((noise(4, 3),), (noise(1, 3),), (noise(9, 3),), (noise(3),), paths="all")
def sizes(x):
    if x.dim() == 1:
        x = x[None]
    if x.shape[0] > 1:
        x = x - x.mean(0)
    return x


@FORMS.add((noise(4, 3),), (noise(3),), (noise(7, 3),), also=[(noise(3),)])
def length_of_shape(x):
    if len(x.shape) == 1:
        x = x.unsqueeze(0)
    b, d = x.shape
    return x.view(b, d, 1)


@FORMS.add(
    (noise(4, 3),),
    (noise(4, 3).double(),),
    (torch.ones(2, 3, dtype=torch.uint8),),
    also=[(torch.ones(2, 3, dtype=torch.uint8),), (noise(4, 3).double(),)],
)
def dtypes(x):
    if x.dtype == torch.uint8:
        x = x / 255
    return x * 2


@FORMS.add((noise(4, 3), False), (noise(2, 3), True), (noise(2, 3), False), also=[(noise(4, 3), True)])
def flag(x, det=False):
    return x.argmax(-1) if det else x.softmax(-1).multinomial(1)


@FORMS.add(
    (noise(4, 3),), (noise(2, 3), True), (noise(2, 3), False), {"x": noise(2, 3), "det": True}, paths="all"
)
def flag_all(x, det=False):
    return x.argmax(-1) if det else x.softmax(-1).multinomial(1)


@FORMS.add(
    (noise(4, 3), "sum"),
    (noise(2, 3), "mean"),
    (noise(2, 3), "none"),
    (noise(2, 3),),
    also=[(noise(4, 3), "mean"), {"x": noise(3), "how": "none"}],
)
def strings(x, how="sum"):
    if how == "sum":
        return x.sum()
    if how == "mean":
        return x.mean()
    return x


@FORMS.add(
    (noise(4, 3),),
    (noise(2, 3), (noise(2, 3), noise(2, 3))),
    also=[(noise(4, 3), (noise(4, 3), noise(4, 3)))],
)
def optional_tuple(x, state=None):
    h, c = state if state is not None else (torch.zeros_like(x), torch.ones_like(x))
    return x + h * c


@FORMS.add(
    ({"o": noise(4, 3)},), ({"o": noise(2, 3), "m": noise(3)},), also=[({"o": noise(4, 3), "m": noise(3)},)]
)
def optional_key(d):
    return d["o"] * d["m"] if "m" in d else d["o"]


@FORMS.add((noise(4, 3),), ({"o": noise(2, 3)},), also=[({"o": noise(4, 3)},)])
def dict_or_tensor(d):
    return (d["o"] if isinstance(d, dict) else d) * 2


@FORMS.add((noise(4, 3),), (noise(2, 3), 0.5), (noise(2, 3), 2.0), also=[(noise(4, 3), 0.3)])
def optional_number(x, t=None):
    return x if t is None else x / t


@FORMS.add((noise(4, 3),), {"x": noise(2, 3), "m": noise(3)}, also=[{"x": noise(4, 3), "m": noise(3)}])
def kwargs(x, **kw):
    return x * kw["m"] if "m" in kw else x


@FORMS.add((noise(4, 3),), (noise(2, 3), noise(3)), also=[(noise(4, 3), noise(3))])
def stars(*xs):
    return sum(xs)


def ten_flags(x, a=False, b=False, c=False, d=False, e=False, f=False, g=False, h=False, i=False, j=False):
    if a:
        x = x + 1
    if b:
        x = x * 2
    if c:
        x = x.sin()
    if d:
        x = x - 3
    if e:
        x = x.cos()
    if f:
        x = x / 2
    if g:
        x = x.exp()
    if h:
        x = x + 7
    if i:
        x = x * x
    if j:
        x = -x
    return x


FORMS.add(
    (noise(3),),
    *[(noise(3), *[bool(bit) for bit in noise(10) > 0]) for _ in range(20)],
    also=[(noise(3), *[True] * 10)],
)(ten_flags)


@FORMS.add((torch.ones(10),), *[(noise(10),) for _ in range(20)], also=[(-torch.ones(10),)])
def ten_values(x):
    y = x
    for i in range(10):
        if x[i] > 0:
            y = y * 2 + i
        else:
            y = y.sin()
    return y


@FORMS.each()
def test_a_module_serves_each_path(form, calls, options):
    assert_follows(form, calls, options)
