"""id(), and what the copy module and caches build on it."""

import collections
import copy
import dataclasses
import functools

import torch
from harness import case, opaque_call

Box = collections.namedtuple("Box", "item")


@case("any")
def tuples_that_were_one_object_are_two_in_the_next_call(opt):
    box, pair = Box([1]), (1, [2])
    copied, compared = opt(lambda value: copy.deepcopy(value)), opt(lambda a, b: id(a) == id(b))
    copies = [copied({"a": box, "b": box}), copied({"a": Box([1]), "b": Box([2])})]
    return copies, compared(pair, pair), compared(pair, (1, [2]))


@case("any")
def an_id_is_found_in_a_copy_of_saved_ones(opt):
    a, b = torch.ones(1), torch.ones(1)
    saved, names = {id(a)}, {id(a): "a"}
    searches = (
        lambda x: id(x) in set([*saved]),
        lambda x: dict(names).get(id(x)),
        lambda x: len({id(x)} - saved),
        lambda x: saved.isdisjoint([id(x)]),
    )
    return [opt(search)(x) for search in searches for x in (a, b)]


@case("any")
def an_id_from_before_a_break_is_found(opt):
    def f(tensors):
        first = [id(tensors[0])]
        opaque_call()
        seen = set(first)
        return [id(x) in seen for x in tensors]

    return opt(f)([torch.ones(1), torch.ones(1)])


@case("any")
def an_id_that_an_earlier_call_stored_is_not_stored_twice(opt):
    x, cache, seen = torch.ones(1), {}, set()

    def store(x):
        cache[id(x)] = x
        return len(cache)

    def update(x):
        seen.update(map(id, [x]))
        return len(seen)

    return [g(x) for g in (opt(store), opt(update)) for _ in range(3)]


@case("any")
def lru_cache_hashes_a_key_as_it_is_after_a_write(opt):
    @dataclasses.dataclass(unsafe_hash=True)
    class Size:
        n: int

    @functools.lru_cache
    def square(size):
        return size.n * size.n

    def f(size):
        size.n = 3
        return square(size)

    return square(Size(2)), opt(f)(Size(2))


@case("any")
def the_id_of_a_number_is_compared_with_that_of_a_literal(opt):
    g = opt(lambda x, number: x + (id(number) == id(5)))
    return [g(torch.ones(1), number) for number in (5, 6, 5)]


@case("whole", max_graphs=2)
def numbers_are_copied_whichever_of_them_are_equal(opt):
    g = opt(lambda x, numbers: (x + 1, copy.deepcopy(numbers)))
    return [g(torch.ones(1), [2 + (pattern >> bit & 1) for bit in range(3)]) for pattern in range(8)]
