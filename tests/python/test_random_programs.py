"""Random programs do the same optimized as eagerly, while their state changes between calls."""

import contextlib
import io
import random
import traceback
import warnings

import pytest
import torch
from random_programs import PRELUDE, generate

import torchtrace

CALLS = 5
PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")

operator_calls = []


@torch.library.custom_op("random_programs::checked", mutates_args=())
def checked(x: torch.Tensor) -> torch.Tensor:
    operator_calls.append(x.tolist())
    if x[0] > 2:
        raise ValueError("too large")
    return x.flip(0)


checked.register_fake(torch.empty_like)

# What happens between two calls. `state` has main's arguments, and `names` its globals.
CHANGES = [
    lambda state, names: None,
    lambda state, names: state.update(x=-state["x"]),
    lambda state, names: state.update(y=state["x"]),
    lambda state, names: state.update(y=state["x"].view(3)),
    lambda state, names: state.update(y=state["y"].double()),
    lambda state, names: state.update(n=state["n"] + 1),
    lambda state, names: state.update(n=0),
    lambda state, names: state["items"].append(state["x"]),
    lambda state, names: state["items"].clear(),
    lambda state, names: state["table"].update(c=state["y"]),
    lambda state, names: state["table"].pop("a", None),
    lambda state, names: vars(state["box"]).update(extra=1, tensor=state["x"]),
    lambda state, names: vars(state["box"]).update(shared=4),
    lambda state, names: setattr(names["Box"], "twice", 3),
    lambda state, names: names.update(total=5, offset=state["y"]),
    lambda state, names: names.update(max=min),
    lambda state, names: names["places"].copy_(torch.tensor([1, 7, 0])),
    lambda state, names: names["places"].copy_(torch.tensor([0, 1, 3])),
    lambda state, names: names["places"].copy_(torch.tensor([0, 2, 1])),
    lambda state, names: names["stream"].close(),
    lambda state, names: names.update(helper0=lambda x, *others: x + 1),
]


def picture(value, seen):
    """Plain data that shows values, and which objects and which memory are shared."""
    if not isinstance(value, (torch.Tensor, list, tuple, dict)) and type(value).__name__ != "Box":
        return repr(value)
    if isinstance(value, tuple):
        return [picture(item, seen) for item in value]
    if id(value) in seen:
        return "object", seen[id(value)]
    seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor):
        memory = seen.setdefault(("memory", value.untyped_storage().data_ptr()), len(seen))
        return str(value.tolist()), value.dtype, value.stride(), memory
    if isinstance(value, list):
        return [picture(item, seen) for item in value]
    entries = value if isinstance(value, dict) else vars(value)
    return [(repr(key), picture(item, seen)) for key, item in entries.items()]


def call(main, state):
    try:
        return main(**state)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [(frame.name, frame.lineno) for frame in frames if frame.filename == "<program>"]
        return type(error).__name__, str(error), repr(error.__context__), lines


def observe(code, seed, wrap):
    names = {"__name__": __name__}
    exec(PRELUDE_CODE, names)
    exec(code, names)
    main, chooser = wrap(names["main"]), random.Random(seed)
    torch.manual_seed(seed)
    random.seed(seed)
    x, y, first, second, third = torch.randint(-3, 4, (5, 3)).float().unbind()
    state = {"x": x.clone(), "y": y.clone(), "n": 2, "items": [first, second, first + 1]}
    state.update(table={"a": third, "b": y, 1: x}, box=names["Box"](third * 2, 1))
    observations = []
    for _ in range(CALLS):
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", ".*recompile_limit")
            result = call(main, state)
        shared = [names[name] for name in ("total", "offset", "events")]
        draws = torch.rand(()).item(), random.random()
        whole = picture((result, state, *shared, names["Box"].shared), {})
        output = printed.getvalue(), names["stream"].closed or names["stream"].getvalue(), str(operator_calls)
        messages = [str(each.message) for each in warned]
        observations.append((whole, output, messages, draws, torch.is_grad_enabled()))
        operator_calls.clear()
        names["events"].clear()
        del state["items"][6:]
        chooser.choice(CHANGES)(state, names)
    return observations


def check(seed, backend):
    source = generate(seed)
    code = compile(source, "<program>", "exec")
    torchtrace.reset()
    expected = observe(code, seed, lambda main: main)
    actual = observe(code, seed, torchtrace.optimize(backend))
    for number, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        assert ours == eagers, f"call {number} of program {seed}:\n{source}"


@pytest.mark.parametrize(("backend", "seeds"), [("eager", range(150)), ("native", range(150, 750))], ids=str)
def test_random_programs_match_eager(backend, seeds):
    for seed in seeds:
        check(seed, backend)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 21000, 1000))
def test_many_random_programs_match_eager(first):
    for seed in range(first, first + 1000):
        check(seed, "native" if seed % 5 else "eager")
