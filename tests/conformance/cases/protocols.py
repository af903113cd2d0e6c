"""Built-in types and functions, used in ways that a model of them could get wrong."""

import collections
import collections.abc
import functools
import operator

import torch
from harness import case, opaque_call, outcome

X = torch.ones(2)


@case("whole")
def a_subscripted_class_is_called(opt):
    made = []

    class Stack(list):
        def __init__(self):
            made.append("Stack")

    of_ints = Stack[int]

    def f(x):
        stack = of_ints()
        return (
            list[torch.Tensor]((x, x + 1)),
            [*collections.deque[torch.Tensor]([x])],
            str(stack.__orig_class__),
        )

    return opt(f)(X), made


@case("whole")
def a_class_attribute_is_read_through_an_alias_and_a_template(opt):
    class Config(list):
        rate = 1

    alias = Config[int]
    g = opt(lambda x: (x + alias.rate, "{0.rate}".format(Config)))
    first = g(X)
    Config.rate = 2
    return first, g(X)


class Loader:
    epoch = position = 0

    def __iter__(self):
        self.epoch, self.position = self.epoch + 1, 0
        return self

    def __next__(self):
        if self.position == 3:
            raise StopIteration
        self.position += 1
        return self.position


@case("whole")
def enumerate_and_reduce_start_an_iterable_once(opt):
    def f(x, loader):
        for index, batch in enumerate(loader):
            x = x + index * batch * loader.epoch
        return x, functools.reduce(operator.add, loader), loader.epoch

    return opt(f)(X, Loader())


@case("any")
def a_method_of_one_built_in_type_is_given_another(opt):
    calls = (
        lambda: type({}.keys()).__len__({1: 2}),
        lambda: list.__len__((1, 2)),
        lambda: tuple.__getitem__([1], 0),
        lambda: BaseException.__str__(X),
    )
    return [outcome(opt(call)) for call in calls]


@case("partial", max_graphs=1, min_ops=1)
def the_keywords_of_a_new_partial_are_changed(opt):
    def f(x):
        add = functools.partial(torch.add, alpha=1, other=x)
        add.keywords["alpha"] = 5
        del add.keywords["other"]
        opaque_call()
        return add(x, x), add.keywords

    return opt(f)(X)


@case("any")
def a_proxy_claims_a_class_that_an_abstract_one_accepts(opt):
    class Proxy:
        __class__ = property(lambda self: dict)

    return opt(lambda proxy: isinstance(proxy, collections.abc.Mapping))(Proxy())


@case("any")
def the_fields_of_an_exception_are_those_that_cpython_sets(opt):
    def caused():
        error = ValueError()
        error.__cause__ = KeyError()
        return error.__suppress_context__

    def with_args():
        error = ValueError()
        error.args = ["a"]
        return error.args

    return opt(caused)(), opt(with_args)(), opt(lambda: (ImportError("no").msg, ImportError().msg))()


@case("any")
def a_class_becomes_callable(opt):
    class Thing:
        pass

    g = opt(lambda thing: callable(thing))
    before = g(Thing())
    Thing.__call__ = lambda self: 1
    return before, g(Thing())


@case("any")
def a_length_is_negative(opt):
    class Odd:
        def __len__(self):
            return -1

    return outcome(opt(lambda odd: len(odd)), Odd())


@case("any")
def views_of_dicts_follow_their_dicts(opt):
    def summed_backwards():
        totals = {1: 1, 2: 2, 3: 3}
        for key, value in reversed(totals.items()):
            if key > 1:
                totals[key - 1] += value
        return totals, [*reversed(totals)], [*reversed(totals.values())], [*reversed(totals.keys())]

    compared = opt(lambda a, b: (a.items() == b.items(), a.keys() != b.keys()))
    return opt(summed_backwards)(), compared({1: torch.ones(())}, {1: torch.ones(())})


@case("any")
def a_set_made_from_a_dict_has_cpythons_order(opt):
    many, few = dict.fromkeys(range(40)), dict.fromkeys([0, 17, 33, 9, 20])
    dropped = set(many) - {1, 8, 33}
    return opt(lambda: ([*(many.keys() - dropped)], [*set(few)]))()


@case("any")
def a_list_is_emptied_and_refilled_under_its_iterator(opt):
    def f(items):
        seen = []
        for item in items:
            seen.append(item)
            if item == 2:
                items.clear()
                opaque_call()
                items.extend([7, 8, 9])
        return seen

    return opt(f)([1, 2, 3])


@case("any")
def a_container_is_changed_harmlessly_under_the_callers_iterator(opt):
    def double(queue, index):
        queue[index] *= 2

    queue, ordered = collections.deque([1, 2, 3]), collections.OrderedDict(a=1, b=2)
    doubled, moved = opt(double), opt(lambda mapping: mapping.move_to_end("b"))
    return (
        [doubled(queue, index) for index, _ in enumerate(queue)],
        [*queue],
        [moved(ordered) for _ in ordered],
    )


@case("any")
def every_short_sequence_of_edits_reaches_an_outside_list_and_deque(opt):
    edits = (
        lambda items: items.append("new"),
        lambda items: items.insert(1, items[-1]),
        lambda items: items.pop(),
        lambda items: items.__delitem__(0),
        lambda items: items.__setitem__(1, items[0]),
        lambda items: items.reverse(),
        lambda items: items.extend([*items][:2]),
    )

    def f(items, first, second):
        first(items)
        second(items)

    seen = []
    for kind in (list, collections.deque, functools.partial(collections.deque, maxlen=5)):
        for first in edits:
            for second in edits:
                items = kind("abcd")
                seen.append((outcome(opt(functools.partial(f, items, first, second))), [*items]))
    return seen
