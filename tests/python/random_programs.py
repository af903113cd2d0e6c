"""Generates programs from a seed. Each defines `main(x, y, n, items, table, box)` and the state that it uses.

Variables keep their kind, so that most statements succeed; those that raise are part of the test.
"""

import random
import re
import textwrap

PRELUDE = """
import collections, contextlib, dataclasses, io, itertools, os, random, torch, warnings
import numpy as np

total = 0
offset = torch.ones(3)
events = []
places = torch.tensor([2, 0, 1])  # out of range on some calls
stream = io.StringIO()  # closed on some calls
pause = os.sched_yield  # a C function that no tracer can know, so it breaks the graph

class Box:
    shared = 1
    def __init__(self, tensor, count):
        self.tensor, self.count = tensor, count
    @property
    def twice(self):
        return self.count * 2
    def bump(self, by):
        self.count = (self.count + by) % 7
        return self.count

@dataclasses.dataclass(frozen=True)
class Key:
    number: int

class Scope:
    def __init__(self, swallows):
        self.swallows = swallows
    def __enter__(self):
        events.append("enter")
    def __exit__(self, kind, error, traceback):
        events.append(kind and kind.__name__)
        return self.swallows

class Resource:
    def __del__(self):
        events.append("freed")

@contextlib.contextmanager
def noting(label):
    events.append(label)
    try:
        yield
    finally:
        events.append(-label)

def counting(limit):
    try:
        for step in range(limit):
            events.append(step)
            yield step
    finally:
        events.append("closed")
"""

PARAMETERS = "x, y, n, items, table, box"

# Each paragraph has a name and its templates, separated by semicolons. <name> in a template is replaced by
# one of that name's templates. The first two of an expression's don't recurse.
RULES = r"""
t: x; y; z; x; y; box.tensor; offset

var: x; y; z

ivar: n; m

small: 0; 1; 2; 3; -1

key: 'a'; 'b'; 'c'; <small>; <int> % 3; (n % 2, 'a'); Key(m % 2)

int: n; <small>; m; total; box.count; box.twice; box.shared; len(items); len(table); (<int> + <int>);
    (<int> * <int> % 5); (<int> // <int>); max(<int>, <int>); box.bump(<int>); (<int> if <test> else <int>);
    int(<t>.sum() > 0); random.randrange(3); sum(k for k in <numbers>); len({k % 3 for k in <numbers>});
    getattr(box, 'extra', 2); (pause() or <int>); next(iter(<numbers>), 1); (m := <int> % 4);
    <t>.argmax().item(); len(<t>[<t> > 0]); int(<t>.max()) % 7; <t>.long().tolist()[<small>] % 7;
    random.randint(0, 2); int(np.sum([<int>, 1])); (<t> < 1).nonzero().shape[1]; torch.arange(3).sum().item()

tensor: <t>; (<t> + <int>); (<tensor> - <tensor>); (<tensor> * <tensor>).clamp(-9, 9); <tensor>.flip(0);
    <tensor>.abs(); <t>.view(3); <t>[:]; <t>.detach(); <t>.clone(); <t>.add_(<int>);
    torch.randint(3, (3,)).float(); items[<small>]; items.pop(); table[<key>]; table.get(<key>, <t>);
    table.setdefault(<key>, <t>); table.pop(<key>, <t>); (<tensor> if <test> else <tensor>);
    sum(<tensors>, <t>); (lambda v, k=<int>: v - k + m)(<tensor>); torch.where(<t> > 0, <tensor>, <t>);
    <t>[torch.tensor([0, 1, 2]) + <int> % 2]; <t> + <t>[<t> > 0].sum();
    <t>[: <int> % 3 + 1].sum().expand(3).clone();
    <call>; <call>; <risky>; <risky>; <risky>

risky: <t>[places]; <tensor>.index_select(0, places); <t>.index_add_(0, places, <t> + 1);
    (<t>.long() // (<tensor>.long() + 2)).to(x.dtype); torch.ops.random_programs.checked(<tensor>);
    <tensor>.gather(0, <t>.long().abs()); (<t>[:1].std(), <t>)[1]

test: n > 1; <t>.sum() > 0; <int> < <int>; <int> % 2; items; <key> in table; <t> is <t>; not (<test>);
    (<test> and <test>); (<test> or <test>); 0 <= <int> < 3; hasattr(box, 'extra')

numbers: range(2); (2, 0, 1); range(<int> % 3); counting(<small>); sorted([<int>, <int>]);
    (k + m for k in <numbers>); [<int> for k in <numbers>]; map(abs, <numbers>); {n % 3, 1};
    itertools.islice(<numbers>, 2); reversed([<int>, 1]); collections.deque(<numbers>, 2)

tensors: items[:2]; (x, y); [<tensor>, <tensor>]; list(table.values())[:3];
    [<tensor> * k for k in <numbers>]; (v + 1 for v in <tensors>); [v for v in <tensors> if <test>]

error: ValueError; KeyError; IndexError; ZeroDivisionError; (LookupError, ValueError); Exception;
    RuntimeError; (IndexError, RuntimeError)

scope: Scope(False); noting(<int>); torch.no_grad()

manager: <scope>; <scope>; Scope(True); contextlib.suppress(<error>)

simple: <var> = <tensor>; <ivar> = <int> % 9; <var> = <tensor>; <ivar> = <int> % 9; <var> = <tensor>;
    <ivar> = <int> % 9; <var> += <tensor>; <t>.mul_(-1); <t>[<small>] = <int>; <t>[1:].sub_(1);
    <t>.copy_(<tensor>); x, y = y, <tensor>; <var>, *_ = <tensors>; total = <int> % 9; offset = <tensor>;
    items.append(<tensor>); items[<small>] = <tensor>; items.reverse(); del items[:1];
    items = [*items[:2], <tensor>]; items += <tensors>; table[<key>] = <tensor>; del table[<key>];
    table = {**table, <key>: <t>}; box.tensor = <tensor>; box.count = <int> % 9; box.extra = <int> % 9;
    del box.extra; Box.shared = <int> % 9; box = Box(<tensor>, <int>); events.append(<int>);
    print(<int>, <t>); print(f'{<int>} {<t>.sum():.1f} {<t>}'); pause(); pause(); held = Resource();
    held = None; assert <test>, <int>; events.append(len(events)); <var> = <risky>; <var> = <risky>;
    <t>[places] = <tensor>; <t>[1:].copy_(<t>[:2]); events.append(<tensor>); warnings.warn(str(<int>));
    print(<int>, file=stream); assert (<t> > -3).all(), <int>; torch._check(<t>.max().item() < 5);
    <t>[<t> > 1] *= 2; <t>.data = <t> + 1

exit: return <tensor>; raise ValueError(<int>); raise KeyError(n) from None

compound:
    if <test>:\n<block>;
    if <test>:\n<block>\nelse:\n<block>;
    if <test>:\n\t<exit>;
    for m in <numbers>:\n<loop>;
    for m in <numbers>:\n<loop>\nelse:\n<block>;
    for m, z in enumerate(<tensors>):\n<loop>;
    for z, n in zip(<tensors>, <numbers>):\n<loop>;
    for _, z in table.items():\n\t<var> = <var> + z\n\t<simple>;
    fuel = iter(range(2))\nwhile <test> and next(fuel, None) is not None:\n\t<simple>;
    try:\n<block>\nexcept <error>:\n<block>;
    try:\n<block>\nexcept <error> as error:\n\tevents.append(type(error).__name__)\nelse:\n<block>;
    try:\n<block>\nexcept <error>:\n\t<simple>\n\traise;
    try:\n<block>\nfinally:\n\t<simple>;
    <t>.add_(1)\ntry:\n<block>\n\t<var> = <risky>\nexcept Exception:\n<block>;
    with <manager>:\n<block>;
    with <manager>, <manager>:\n<block>;
    match <int>, <int>:\n\tcase 0, m:\n\t\t<simple>\n\tcase _, 1 | 2 if <test>:\n\t\t<simple>;
    def f():\n\tnonlocal x, m\n\tx = <tensor>\n\tm = <int> % 9\n\treturn <tensor>\n<simple>\ny = f();
    def gen():\n\twith <scope>:\n\t\tyield <tensor>\n\tyield from <tensors>\nfor z in gen():\n<loop>
"""
GRAMMAR = {
    name.strip(): [text.strip().replace(r"\n", "\n").replace(r"\t", "    ") for text in templates.split(";")]
    for name, templates in (paragraph.split(":", 1) for paragraph in RULES.split("\n\n"))
}


class Generator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.helpers = 0  # how many functions are defined so far, and may be called
        self.breaks = self.random.random() < 0.7  # the rest test long traces

    def program(self) -> str:
        functions = []
        for name in ("helper0", "helper1", "main"):
            start = "global total, offset\nz, m = y, 1\n"
            body = start + self.statements(depth=2, most=6 if name == "main" else 3)
            result = f"{PARAMETERS}, z, m" if name == "main" else self.expand("<tensor>", 1)
            functions.append(
                f"def {name}({PARAMETERS}):\n" + textwrap.indent(f"{body}\nreturn {result}", "    ")
            )
            self.helpers += 1
        return "\n\n".join(functions) + "\n"

    def statements(self, depth: int, most: int) -> str:
        kinds = ["<simple>", "<compound>"] if depth > 0 else ["<simple>"]
        count = self.random.randint(1, most)
        return "\n".join(self.expand(self.random.choice(kinds), 3, depth) for _ in range(count))

    def expand(self, template: str, budget: int, depth: int = 0) -> str:
        return re.sub(r"<(\w+)>", lambda found: self.replacement(found[1], budget, depth), template)

    def replacement(self, name: str, budget: int, depth: int) -> str:
        if name in ("block", "loop"):
            body = self.statements(depth - 1, most=2)
            if name == "loop" and self.random.random() < 0.4:
                body = self.expand(f"if <test>:\n    {self.random.choice(['break', 'continue'])}\n", 1) + body
            return textwrap.indent(body, "    ")
        if name == "call":
            callee = f"helper{self.random.randrange(self.helpers)}" if self.helpers else None
            return self.expand(
                f"{callee}(<t>, <t>, <int>, items, table, box)" if callee else "<t>", budget - 1
            )
        is_leaf = budget <= 0 and name in ("int", "tensor", "test", "numbers", "tensors", "key")
        templates = GRAMMAR[name][:2] if is_leaf else GRAMMAR[name]
        if not self.breaks:
            templates = [
                text for text in templates if not re.search(r"pause|sum\(\) >|Resource|random\.", text)
            ]
        return self.expand(self.random.choice(templates), budget - 1, depth)


def generate(seed: int) -> str:
    """A program that compiles: a few don't, such as those with `:=` in a comprehension's iterable."""
    generator = Generator(seed)
    while True:
        generator.helpers = 0
        source = generator.program()
        try:
            compile(source, "<program>", "exec")
        except SyntaxError:
            continue
        return source
