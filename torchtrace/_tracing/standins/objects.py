"""Small objects written in C, and the part of pickling that the copy module uses."""

import copyreg
import functools
import operator
import types
import typing
from typing import Any

from torchtrace._tracing.standins.intrinsics import (
    DefaultDict,
    OrderedDict,
    evaluate,
    made_from,
    read,
    stands_in_for,
    unsupported,
)


@stands_in_for(types.SimpleNamespace.__init__)
def init_namespace(self: Any, /, **attributes: Any) -> None:
    vars(self).update(attributes)


@stands_in_for(functools.partial)
def nested_partial(inner: Any, /, *args: Any, **keywords: Any) -> Any:
    return functools.partial(inner.func, *inner.args, *args, **{**inner.keywords, **keywords})


@stands_in_for(functools.cached_property.__get__)
def get_cached(self: Any, instance: Any, owner: type | None = None) -> Any:
    """It is written in Python, but before 3.12 it takes a lock, which a trace can't."""
    if instance is None:
        return self
    if self.attrname not in vars(instance):
        vars(instance)[self.attrname] = self.func(instance)
    return vars(instance)[self.attrname]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _arguments_of(getter: Any) -> Any:
    made = made_from(getter)
    return read(type(getter).__reduce__, getter)[1] if made is None else made[0]


@stands_in_for(operator.itemgetter.__call__)
def get_items(self: Any, container: Any, /) -> Any:
    return _one_or_all([container[key] for key in _arguments_of(self)])


@stands_in_for(operator.attrgetter.__call__)
def get_attributes(self: Any, owner: Any, /) -> Any:
    return _one_or_all([functools.reduce(getattr, path.split("."), owner) for path in _arguments_of(self)])


@stands_in_for(operator.methodcaller.__call__)
def call_method(self: Any, owner: Any, /) -> Any:
    (name, *args), keywords = made_from(self) or unsupported("a methodcaller that exists already")
    return getattr(owner, name)(*args, **keywords)


@stands_in_for(operator.abs)
def absolute(value: Any, /) -> Any:
    return abs(value)


@stands_in_for(operator.concat)
def concatenate(left: Any, right: Any, /) -> Any:
    if type(left) not in (list, tuple, str) or type(right) is not type(left):
        unsupported("this concatenation")
    return left + right


@stands_in_for(types.MethodType.__eq__)
def methods_equal(self: Any, other: Any, /) -> Any:
    if type(other) is not types.MethodType:
        return NotImplemented
    return self.__self__ is other.__self__ and self.__func__ == other.__func__


@stands_in_for(types.MethodType.__ne__)
def methods_differ(self: Any, other: Any, /) -> Any:
    return not methods_equal(self, other) if type(other) is types.MethodType else NotImplemented


@stands_in_for(types.SimpleNamespace.__eq__)
def namespaces_equal(self: Any, other: Any, /) -> Any:
    return vars(self) == vars(other) if isinstance(other, types.SimpleNamespace) else NotImplemented


@stands_in_for(types.SimpleNamespace.__ne__)
def namespaces_differ(self: Any, other: Any, /) -> Any:
    return vars(self) != vars(other) if isinstance(other, types.SimpleNamespace) else NotImplemented


@stands_in_for(types.SimpleNamespace.__reduce__)
def reduce_namespace(self: Any, /) -> Any:
    return type(self), (), vars(self)


@stands_in_for(OrderedDict.__reduce__)
def reduce_ordered(self: Any, /) -> Any:
    return type(self), (), self.__getstate__(), None, iter(self.items())


@stands_in_for(DefaultDict.__reduce__)
def reduce_default(self: Any, /) -> Any:
    return (
        type(self),
        () if self.default_factory is None else (self.default_factory,),
        None,
        None,
        iter(self.items()),
    )


@stands_in_for(set.__reduce__, frozenset.__reduce__)
def reduce_set(self: Any, /) -> Any:
    return type(self), ([*self],), self.__getstate__()


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _slot_names(cls: type) -> list[str] | None:
    """None if its instances have state in C that `object` knows nothing of."""
    names: list[str] = []
    for base in cls.__mro__:
        is_python = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        if not is_python and base not in (object, tuple, list, dict, set, frozenset, OrderedDict):
            return None
        if is_python:
            names += [name for name, part in vars(base).items() if type(part) is types.MemberDescriptorType]
    return names


@stands_in_for(object.__getstate__)
def get_state(self: Any, /) -> Any:
    names = evaluate(_slot_names, type(self))
    if names is None:
        unsupported("copying this kind of object")
    attributes = (vars(self) or None) if type(self).__dictoffset__ else None
    slots = {name: getattr(self, name) for name in names if hasattr(self, name)}
    return (attributes, slots) if slots else attributes


@stands_in_for(object.__reduce_ex__)
def reduce_ex(self: Any, protocol: int, /) -> Any:
    cls: Any = type(self)
    if cls.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    if protocol < 2 or hasattr(cls, "__getnewargs_ex__") or evaluate(_slot_names, cls) is None:
        unsupported("copying this kind of object")
    return (
        copyreg.__newobj__,  # type: ignore[attr-defined]
        (cls, *self.__getnewargs__()) if hasattr(cls, "__getnewargs__") else (cls,),
        self.__getstate__(),
        iter(self) if isinstance(self, list) else None,
        iter(self.items()) if isinstance(self, dict) else None,
    )


@stands_in_for(BaseException.add_note)
def add_note(self: Any, note: str, /) -> None:
    if type(note) is not str or type(getattr(self, "__notes__", [])) is not list:
        unsupported("a note that is not a string")
    self.__notes__ = getattr(self, "__notes__", [])
    self.__notes__.append(note)


@stands_in_for(BaseException.with_traceback)
def with_traceback(self: Any, traceback: Any, /) -> Any:
    if traceback is not None and type(traceback) is not types.TracebackType:
        unsupported("a traceback that is not one")
    self.__traceback__ = traceback
    return self


if hasattr(typing, "_generic_class_getitem"):  # from Python 3.12, the method is a C shell around this
    stands_in_for(vars(typing.Generic)["__class_getitem__"])(typing._generic_class_getitem)


@stands_in_for(types.GenericAlias.__call__)
def call_alias(self: Any, /, *args: Any, **keywords: Any) -> Any:
    made = self.__origin__(*args, **keywords)
    if hasattr(made, "__dict__") or hasattr(type(made), "__orig_class__"):
        try:  # noqa: SIM105
            made.__orig_class__ = self
        except (AttributeError, TypeError):
            pass
    return made
