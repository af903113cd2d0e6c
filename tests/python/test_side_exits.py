"""Leaving a graph early, on backends other than the two that the conformance cases run on."""

import threading
import types

import pytest
import torch

import torchtrace


def update_and_pick(cache, index, events):
    before = cache * 2
    events.append("started")
    cache.add_(1)
    try:
        return (before + 1).sum() + cache[index]
    except IndexError:
        return before


def with_generated_code(gm, example_inputs):
    assert "add_" in gm.code
    return lambda *inputs: gm(*inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": with_generated_code},
        {"backend": "eager", "passes": [lambda gm: gm]},
        {"backend": "native", "passes": [lambda gm: gm]},
        {"backend": "native", "passes": [torchtrace.passes.tap_all()]},
        {"backend": "aot_eager"},
    ],
    ids=["generated code", "eager with a pass", "native with a pass", "taps", "aot_eager"],
)
def test_a_handler_runs_after_one_write(options):
    cache, events = torch.arange(3.0), []
    result = torchtrace.optimize(**options)(update_and_pick)(cache, torch.tensor([9]), events)
    assert (result.tolist(), cache.tolist(), events) == ([0, 2, 4], [1, 2, 3], ["started"])


def with_a_thread_meanwhile(action):
    """A backend whose graphs wait for a new thread, which outlives them."""
    is_over = threading.Event()

    def backend(gm, example_inputs):
        def run(*inputs):
            has_acted = threading.Event()
            threading.Thread(target=lambda: (action(), has_acted.set(), is_over.wait())).start()
            has_acted.wait()
            return gm(*inputs)

        return run

    return backend, is_over.set


def test_a_job_that_plain_python_takes_meanwhile_is_not_done_twice():
    jobs, taken = [torch.tensor(1.0), torch.tensor(2.0), torch.tensor(3.0)], []
    backend, finish = with_a_thread_meanwhile(lambda: taken.append(jobs.pop().item()))
    taken.append(torchtrace.optimize(backend, nopython=True)(lambda: jobs.pop() * 1)().item())
    finish()
    assert (sorted(taken), jobs) == ([2, 3], [1])


def test_a_count_that_plain_python_raises_meanwhile_is_kept():
    stats = types.SimpleNamespace(calls=0)
    backend, finish = with_a_thread_meanwhile(lambda: setattr(stats, "calls", stats.calls + 100))

    @torchtrace.optimize(backend)
    def step(x):
        y = x + 1
        stats.calls += 1
        return y

    for _ in range(4):
        step(torch.ones(2))
    finish()
    assert stats.calls == 404
