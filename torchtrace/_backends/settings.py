"""What `mode` and `options` mean to each backend."""

from collections.abc import Mapping
from typing import Any

from torchtrace._backends import Backend, registry

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
_NATIVE_DEFAULTS = {"cuda_graphs": True, "freezing": False}


def _native(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name not in _NATIVE_DEFAULTS:
            known = " and ".join(_NATIVE_DEFAULTS)
            raise ValueError(f'unknown option {name!r}; those of "native" are {known}')
        if not isinstance(value, bool):
            raise TypeError(f"the option {name} must be True or False, not {value!r:.80}")
    chosen = {**_NATIVE_DEFAULTS, "cuda_graphs": mode != "max-autotune-no-cudagraphs", **options}
    return {"uses_cuda_graphs": chosen["cuda_graphs"], "freezes_weights": chosen["freezing"]}


def _inductor(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    from torch import _inductor

    known = _inductor.list_options()
    patches = {name.replace("-", "_"): value for name, value in options.items()}
    if unknown := [name for name in patches if name not in known]:
        raise ValueError(f'unknown option {unknown[0]!r}; those of "inductor" are {", ".join(sorted(known))}')
    return {"options": {**_inductor.list_mode_options(mode or "default"), **patches}}


def fields_for(backend: Backend, mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Of `Options`. A backend of the user's own gets the two as keywords, if they are given."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {options!r:.80}")
    mode = None if mode == "default" else mode
    if backend not in registry.BUILT_IN.values():
        given = {"mode": mode, "options": dict(options or {})}
        return {"backend_settings": {name: value for name, value in given.items() if value}}
    if mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; the known ones are {', '.join(MODES)}")
    if backend is registry.native:
        return _native(mode, options or {})
    if backend is registry.inductor and (mode or options):
        return {"backend_settings": _inductor(mode, options or {})}
    if options:
        raise ValueError('of the built-in backends, only "native" and "inductor" take options')
    return {}
