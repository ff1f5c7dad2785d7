"""The vocabulary of generated programs, by topic. A program uses a few topics.

`x` is [time, batch, 3] and `y` is [batch, 3]. The variables `a`, `b` and `c` are shaped like `y`, and may
share memory. `s` has any shape, `n` and `m` are small integers, `r` is a float, and `rows` and `pair` are
lists. In a form, `{a}`, `{b}` and `{c}` each stand for any of the three, `{n}` and `{m}` for an integer,
`{t}` for any tensor, `{test}` for a test, `{i}` for the index of the innermost loop and `{row}` for its item.
"""

from typing import NamedTuple


class Topic(NamedTuple):
    """Forms, one to a line. In a statement, `;` starts the next line."""

    statements: str = ""
    tests: str = ""
    loops: str = ""
    in_loops: str = ""  # statements that need an index or an item


BASICS = Topic(
    statements="""
        {c} = {a} * {b} - 1
        {c} = ({a} + {b}).tanh()
        {c} = {a} + 1
        {c} = self.fc({a}).relu()
        {c} = {a}.sigmoid() * x.sum(0)
        {c} = torch.where({a} > 0, {b}, -{a})
        {c} = {a}.softmax(-1)
        {a}, {b} = {b}, {a}
    """,
    tests="""
        {a}.sum() > 0
        ({a} > 1).any()
        {a}.shape[0] > 2
        x.shape[0] % 2
        x.shape[0] == {a}.shape[0]
    """,
)
TOPICS = {
    "views": Topic("""
        {c} = {a}
        {c} = {a}[...]
        {c} = x[-1]
        {c} = {a}.float()
        {c} = {a}.contiguous()
        {c} = {a}.detach()
        {c} = {a}.clone()
        {c} = {a}.reshape(-1).view({b}.shape)
        {c} = {a}.t().contiguous().t()
        {c} = {a}[:1].expand_as({b})
        {c} = self.same({a})
        s = {a}[:, 1:]
    """, tests="{a} is {b}\n{a}.is_contiguous()"),
    "writes": Topic("""
        {a} += 1
        {a} *= {b}.detach().sign()
        {a}.mul_(0.5)
        {c} = {a}.neg_()
        {a}[:, 0] = {n}
        {a}[: abs({n})] = 2
        {a}[-1].sub_({b}[0].clone())
        {a}[{a} > 1] = 0
        {a}.copy_({b} * 2)
        {c} = F.relu({a}, inplace=True)
        x[0] += 1
        s.add_(1)
    """, in_loops="x[{i} % len(x)] = {a} * 2\n{row}.mul_(2)\n{a}[:, {i} % 3] += 1"),
    "sizes": Topic("""
        {n} = len({t})
        {n} = x.size(-2) * 2 - {m}
        {n} = int(x.shape[0] / 2)
        {n} = max({m}, {a}.shape[0])
        {n} = math.ceil(math.sqrt({t}.numel()))
        {n} = ({m} - x.shape[0]) // 2
        {n} = x.shape[:-1].numel() % 4
        {n} = int(({a} > 0).sum()) % 3
        {n} += 1
        n, m, _ = x.shape
        r = r / 2 + {n}
        r = round({a}.sum().item(), 1)
        {c} = {a} * r - {n}
        {c} = {a}.flip(0) / (abs({n}) + 1)
        {c} = {a}.roll({n}, 0)
        {c} = {a} + torch.arange({b}.size(0), dtype={b}.dtype)[:, None]
        {c} = x[: {n}].sum(0)
        {c} = torch.zeros(len({a}), 3) + {b}
    """, tests="{n} > 2\n{n} == {m}\n{n}\n1 < len(x) <= 3\nr > 1.5\n{n} in (1, 3)"),
    "shapes": Topic("""
        s = {t}
        s = s.squeeze()
        s = s[None]
        s = s.transpose(0, -1)
        s = s[1:]
        s = s[:2]
        s = s[::2]
        s = s.flatten()
        s = s.sum(0)
        s = s.double()
        s = s[s > 0]
        s = s + {t}
        s = torch.cat([s, {a}])
        s = {a} @ {b}.t()
        s = s.argmax(-1)
        s = s.new_zeros(({a}.shape[0] // 2, 3))
        s = s.clone(); s.unsqueeze_(0)
        {c} = {a} + s.sum()
    """, tests="s.dim() == 2\ns.numel() > 4\ns.dtype == torch.float32\ns.shape == {a}.shape\ny.dim() == 1"),
    "guards": Topic("""
        tl.assert_shape({a}, "batch 3")
        tl.assert_shape({t}, "... 3")
        tl.assert_shape({t}, "k k")
        tl.assert_shape({t}, "#2 _ | _")
        tl.assert_shape(x, "_ 2*k 3")
        tl.assert_shape({t}, (y.shape[0], ...))
        tl.assert_shape({t}, ({n}, ...))
        dims.check({t}, "batch 3")
        dims.check({t}, "batch ...")
        dims.check({t}, "time ...")
        dims.check({t}, "batch-1 _")
        dims.check({t}, "*lead 3")
        tl.assert_rank({t}, 2)
        tl.assert_dtype({t}, torch.float32)
        tl.assert_same_shape({t}, {a})
        tl.assert_broadcastable({t}, {a})
        {c} = tl.assert_finite({a})
        tl.assert_in_range({a}, -2, 3)
        tl.assert_in_range({a}, 0)
        {c} = {a}.abs(); tl.assert_in_range({c}, 0)
        {c} = tl.assert_probabilities({a}.softmax(-1))
        tl.assert_index({a}.argmax(0), 3)
        tl.assert_mask({a} > -0.5)
        tl.check({t}.shape[0] > 1)
        tl.check({n} <= x.shape[0])
        tl.check(({a} < 3).all())
        assert {test}
    """, in_loops='tl.check({i} < 4)\ntl.assert_shape({row}, "_ 3")\ntl.assert_in_range({row}, -2.5)'),
    "lists": Topic("""
        rows.append({a})
        rows.append({a} * 2)
        rows += [{a}, {b}]
        rows.insert(0, {a})
        rows = rows[-2:]
        rows = [{a} + row for row in x]
        rows = [row * 2 for row in x if row.sum() > 0]
        rows.reverse()
        s = torch.stack(rows)
        s = torch.cat([{a}, *rows])
        {c} = rows[-1] if rows else {a}
        {c} = rows.pop()
        {c} = sum(rows, {a})
        {c} = {a} + sum(row.mean() for row in x)
        {n} = len(rows)
        rows[-1] = {a}
        rows.clear()
        kept = rows; kept.append({a})
        rows.extend(x)
        {a}, {b} = (sum(part) for part in zip(*[(row, row * {c}) for row in x]))
        notes["best"] = {a}
        notes["count"] = notes.get("count", 0) + 1; {n} = notes["count"]
        {c} = notes.get("best", {b})
    """, tests="rows\nlen(rows) > 2\nany(row.sum() > 1 for row in x)\n'best' in notes",
        loops="for {i}, {row} in enumerate(rows[:4]):",
        in_loops="rows.append({row})\nrows.append({a} + {i})"),
    "pairs": Topic("""
        pair[0] = {a}
        pair[1] = pair[0] * 0.5 + {a}
        pair[{n} % 2] = {a}
        pair[-1] += 1
        pair.pop(0); pair.append({a})
        pair.reverse()
        pair = [pair[1], {a}]
        pair = [item * 0.5 for item in pair]
        same = pair; same[0] = {a}
        {c} = pair[{n} % 2]
        {a}, {b} = pair
        {c} = torch.stack(pair).sum(0)
    """, tests="pair[0].sum() > 0", loops="for {i}, {row} in enumerate(pair):",
        in_loops="pair[{i} % 2] = {a}\npair[0] = pair[0] + {row}"),
    "state": Topic("""
        self.steps += 1
        self.rate *= 0.9
        {n} = self.steps % 3
        {c} = {a} * self.rate
        {c} = {a} * CONFIG["gain"]
        {c} = {a} + self.total
        self.total += 1
        self.total.add_({a}.detach().sum(0))
        self.total = {a}.detach().sum(0)
        self.last = {a}
        self.history.append({a}.detach())
        self.history.append({a}.detach().sum()); self.history = self.history[-2:]
        {n} = len(self.history) % 4
        {c} = {a} + self.history[-1].sum() if self.history else {b}
        self.hidden = {a}.detach().sum(0) if self.hidden is None else self.hidden * 0.5
        {c} = {a} if self.hidden is None else {a} + self.hidden
        self.hidden = None
        {c} = {a} if self.last is None else {a} + self.last.sum()
        {c} = {a} + self.history.pop().sum() if self.history else {b}
        self.steps = {n}
        self.counts["calls"] += 1
        self.greedy = not self.greedy
    """, tests="""
        self.steps % 2 == 0
        self.steps > 2
        self.hidden is None
        self.greedy
        self.rate > 0.4
        len(self.history) > 1
    """, loops="for {i} in range(self.steps % 3):\nfor {i} in range(self.depth):"),
    "draws": Topic("""
        r = random.random()
        {n} = random.randrange(4)
        {c} = random.choice([{a}, {b}])
        {n} = random.randint(0, len(x))
        {n} = self.generator.choice([1, 2, 3])
        {c} = {a} + float(np.random.normal())
        {c} = {a} + torch.randn_like({a})
        {c} = torch.rand(len({a}), 3)
        torch.rand(abs({n}))
        random.random()
    """, tests="random.random() < 0.5\nnp.random.rand() < 0.5\ntorch.rand(()) < 0.5",
        loops="for {i} in range(random.randint(1, 3)):"),
    "layers": Topic("""
        {c} = self.cell({a}, {b})
        {c} = self.norm({a})
        {c} = F.dropout({a}, 0.5, self.training)
        {c} = self.experts[{n} % 2]({a})
        {c} = self.experts[int({a}.sum() > 0)]({b})
        {c} = {a} @ self.fc.weight
    """, tests="self.training", in_loops="{c} = self.cell({row}, {c})"),
    "options": Topic("""
        {c} = {a} if mask is None else {a} * mask[:, None]
        {c} = {a} * k
        {n} = k
    """, tests="mask is None\nmask is not None and mask.any()\nflag\nnot flag\nk > 2",
        loops="for {i} in range(k):"),
    "calls": Topic("""
        {c} = self.helper(x, y, {a}, {b}, {n})
        {c} = self.helper(x[1:], y, {a}, {b}, {n})
        {c} = {a} + self.helper(x, y, {a}, {b}, {n})
        later = lambda: {a} * 2; {a} = {b} + 1; {c} = later()
        def bump():;     nonlocal n;     n += 1; bump()
        try:;     {c} = {a} * 2; finally:;     {n} += 1
    """),
    "branches": Topic("""
        {c} = {a} * 2 if {test} else {b}
        {n} = 1 if {test} else {m}
    """),
    "loops": Topic(
        statements="{c} = row0\n{n} = i0\n{c} = {a} + {b}",  # what a loop has left behind
        loops="""
            for {i} in range(x.shape[0]):
            for {i} in range(len(x)):
            for {i} in range(1, len(x)):
            for {i} in range(len(x) - 1, -1, -1):
            for {i} in reversed(range(x.size(0))):
            for {i} in range(0, len(x), 2):
            for {i} in range({n} % 4):
            for {i} in range(2):
            for {row} in x:
            for {row} in x.unbind(0):
            for {row} in x.split(2):;     {row} = {row}.sum(0)
            for {row} in ({a}, {b}):
            for {i} in ({a}[:, 0] > 0).nonzero().flatten().tolist():
            for {i}, {row} in enumerate(x):
            for {i}, {row} in zip(range(1, 4), x.flip(0)):
            for {row} in itertools.islice(x, 1, abs({n}) + 1):
            for {row}, _ in itertools.pairwise(x):
            for {i}, {row} in itertools.product(range(2), x):
            for {i}, {row} in zip(itertools.count({n}), x):
            for {i} in itertools.count():;     if {i} >= len(x):;         break
            {i} = 0; while {i} < len(x):;     {i} += 1
            {i} = 0; while True:;     {i} += 1;     if {i} > len(x):;         break
            {i} = 0; while {i} < 3 and {test}:;     {i} += 1
        """,
        in_loops="""
            {c} = {c} + x[{i} % len(x)]
            {c} = {a} * 0.5 + {row}
            {c} = ({c} + {row}).tanh()
            {c} = {row}
            {c} = {a} + {i}
            {n} = {i}
            {i} += 1
            x = x * 0.5
            {n} = ({n} + {i}) % 5
        """,
    ),
    "regions": Topic(),
}  # fmt: skip
TESTS_IN_LOOPS = "{i} == 0\n{i} % 2\n{i} > 1\n{i} == len(x) - 1\n{row}.sum() > 0"
COMPOUND_TESTS = "not ({test})\n({test}) and ({test})\n({test}) or ({test})"
REGIONS = "with torch.no_grad():\nwith torch.enable_grad():\nwith torch.set_grad_enabled(self.training):"
INPUT_GUARDS = """
    dims.check(x, tl.Spec("time batch 3", dtype="f32")); dims.check(y, tl.Spec("batch 3", dtype="f32"))
    dims.check(x, "time batch 3"); dims.check(y, "#batch 3")
    dims.check(y, tl.Spec("batch 3", finite=True))
"""

# What a body may use without having set it. Only the lines for names that it uses are written.
VARIABLES = {
    "s": "s = y - 1",
    "m": "m = 1",
    "r": "r = 0.5",
    "rows": "rows = []",
    "pair": "pair = [a, b]",
    "notes": "notes = {}",
    "dims": "dims = tl.Dims()",
}
ATTRIBUTES = {
    "fc": "self.fc = nn.Linear(3, 3)",
    "same": "self.same = nn.Identity()",
    "cell": "self.cell = nn.GRUCell(3, 3)",
    "norm": "self.norm = nn.BatchNorm1d(3)",
    "experts": "self.experts = nn.ModuleList([nn.Linear(3, 3), nn.Tanh()])",
    "total": 'self.register_buffer("total", torch.zeros(3))',
    "steps": "self.steps = 0",
    "depth": "self.depth = 2",
    "rate": "self.rate = 0.5",
    "greedy": "self.greedy = False",
    "last": "self.last = None",
    "hidden": "self.hidden = None",
    "history": "self.history = []",
    "counts": 'self.counts = {"calls": 0}',
    "generator": "self.generator = random.Random(1)",
    "gain": 'CONFIG["gain"] = 1.5',
}
# What a user does to the model between calls, by the attribute that makes it matter.
CHANGES = {
    "fc": """
        next(self.fc.parameters()).data.mul_(2)
        self.fc = nn.Linear(3, 3)
        self.fc = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
        self.fc = nn.Linear(3, 1)
        self.fc.register_forward_hook(lambda layer, args, result: result[:1])
    """,
    "same": "self.same = nn.ReLU(inplace=True)\nself.same = nn.Flatten(0)",
    "norm": "self.train(not self.training)\nself.norm.eval()",
    "training": "self.train(not self.training)",
    "experts": "self.experts[1] = nn.Sigmoid()",
    "total": "self.total.zero_()\nself.total = torch.ones(3)\nself.total = torch.ones(2, 1)",
    "steps": "self.steps = 0\nself.steps += 5",
    "depth": "self.depth = 3\nself.depth = 0",
    "rate": "self.rate = 0.25\nself.rate = 2\nself.rate = torch.tensor(0.75)",
    "greedy": "self.greedy = not self.greedy",
    "hidden": "self.hidden = None\nself.hidden = torch.ones(3)",
    "history": "self.history.clear()\nself.history = [torch.ones(())]",
    "counts": 'self.counts = {"calls": 7}',
    "generator": "self.generator.seed(5)\nself.generator = random.Random(2)",
    "gain": 'CONFIG["gain"] = -1.0',
}

USUAL_INPUTS = "draw({time}, {batch}, 3), draw({batch}, 3)"
ODD_INPUTS = """
    (x := draw({time} + 1, {batch}, 3)), x[0]
    draw({batch}, {time}, 3).transpose(0, 1), draw(3, {batch}).t()
    draw({time}, {batch}, 3).double(), draw({batch}, 3).double()
    draw({time}, {batch}, 3), draw({batch} + 1, 3)
    draw({time}, {batch}, 3), draw(1, 3)
    draw({time}, 3), draw(3)
    draw({time}, {batch}, 3), draw({batch}, 3).log()
    draw({time}, {batch}, 3) * 4, draw({batch}, 3) * 4
"""
OPTIONS = {"mask": "mask=draw({batch}) > 0", "flag": "flag=True", "k": "k={time}"}


def lines(*texts: str) -> list[str]:
    return [line.strip() for text in texts for line in text.splitlines() if line.strip()]
