"""Programs that would cost a trace too much. Run as a script, it tries those named, each under a memory cap.

Each is `f(x)`, with the limit that it must meet. None means that it must be captured or break quietly.
"""

import collections
import json
import os
import resource
import signal
import sys
import time
import warnings

import torch

import torchtrace

MEGABYTES = 1200
CPU_SECONDS = 60
PROGRAMS = {}


def meets(limit):
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, limit))[0]


@meets("instruction_limit")
def endless_loop(x):
    while torch.compiler.is_compiling():
        pass
    return x + 1


@meets("node_limit")
def endless_operations(x):
    while torch.compiler.is_compiling():
        x = x + 1
    return x + 1


@meets("node_limit")
def endless_generator(x):
    def ones():
        while torch.compiler.is_compiling():
            yield 1

    return x + len(list(ones()))


@meets("instruction_limit")
def ten_million_iterations(x):
    total = 0
    for index in range(10_000_000):
        total += index % 3
    return x + total


def _identity(value):
    return value


@meets("instruction_limit")
def ten_million_calls(x):
    for _ in range(10_000_000):
        x = _identity(x)
    return x + 1


@meets("instruction_limit")
def endless_exceptions(x):
    while torch.compiler.is_compiling():
        try:
            raise KeyError
        except KeyError:
            continue
    return x + 1


@meets("instruction_limit")
def growing_copies_of_a_list(x):
    items = []
    for index in range(20_000):
        items = [*items, index]
    return x + len(items)


@meets("instruction_limit")
def growing_text(x):
    text = ""
    for _ in range(100_000):
        text += "word "
    return x + len(text)


@meets("instruction_limit")
def growing_number(x):
    number = 1
    for _ in range(50_000):
        number <<= 20
    return x + number % 7


@meets("instruction_limit")
def growing_copies_of_a_set(x):
    seen = set()
    for index in range(8_000):
        seen = seen | {index}
    return x + len(seen)


@meets("instruction_limit")
def searches_of_a_long_list(x):
    items = list(range(100_000))
    return x + sum(0 in items for _ in range(100_000))


@meets("instruction_limit")
def tuple_that_doubles(x):
    tree = ()
    for _ in range(60):
        tree = (tree, tree)
    return x + (tree in [tree])


RECORDED = {}


@meets("node_limit")
def a_million_side_effects(x):
    for index in range(1_000_000):
        RECORDED[index % 10] = index
    return x + RECORDED[9]


@meets("node_limit")
def a_million_results(x):
    return x + 1, [[] for _ in range(1_000_000)]


HUGE_LIST = [1] * 1_000_000
HUGE_DICT = dict.fromkeys(range(300_000), 1)


@meets("node_limit")
def huge_list(x):
    return x + sum(item for item in HUGE_LIST)


@meets("node_limit")
def huge_dict(x):
    return x + sum(value for value in HUGE_DICT.values())


@meets(None)
def one_item_of_huge_containers(x):
    return x + HUGE_LIST[-1] + HUGE_DICT[7] + len(HUGE_LIST)


@meets(None)
def long_queue(x):
    queue = collections.deque(range(50_000))
    return x + sum(item for item in queue)


@meets(None)
def many_results(x):
    return x + 1, [[index] for index in range(50_000)]


@meets(None)
def many_side_effects(x):
    for index in range(50_000):
        RECORDED[index % 10] = index
    return x + RECORDED[9]


SELF_LIST = [1]
SELF_LIST.append(SELF_LIST)
SELF_DICT = {}
SELF_DICT["self"] = SELF_DICT


@meets(None)
def containers_that_hold_themselves(x):
    own = [x]
    own += [own, own]
    return x + len(repr(SELF_LIST) + f"{SELF_DICT}") + (SELF_LIST == SELF_LIST) + len(own[1][2][1])


@meets(None)
def deeply_nested_containers(x):
    nest = ()
    for _ in range(100_000):
        nest = (nest,)
    return x + 1, len(nest), nest[0][0] is nest


def _count_down(x, count):
    return x if count == 0 else _count_down(x + 1, count - 1)


@meets("inline_depth_limit")
def deep_recursion(x):
    return _count_down(x, 500)


def _report(name):
    program, x = PROGRAMS[name][0], torch.ones(2)
    with open("/proc/self/statm") as pages:
        used = int(pages.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEGABYTES * 2**20, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, resource.RLIM_INFINITY))
    start, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimized = torchtrace.optimize()(program)
        first = optimized(x)
        cost = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
        second = optimized(x)
    return {
        "name": name,
        "is_right": repr(first) == repr(second) == repr(program(x)),
        "warnings": [str(warning.message) for warning in caught],
        "seconds": round(cost[0], 1),
        "megabytes": cost[1] // 1024,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or PROGRAMS:
        if os.fork() == 0:
            print(json.dumps(_report(name)), flush=True)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.wait()[1])) < 0:
            print(json.dumps({"name": name, "killed_by": signal.Signals(-code).name}), flush=True)
