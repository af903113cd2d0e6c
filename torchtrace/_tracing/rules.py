"""What the tracer needs to know about PyTorch's and Python's namespaces. It asks once for each callable."""

import contextlib
import enum
import functools
import itertools
import os
import sys
import types
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _use_grad_for_differentiable

from torchtrace._base import control
from torchtrace._fx import data, transforms


class Owner(enum.IntEnum):
    """Whose code a file is; see csrc/trace/values/frame.h."""

    USER = 0
    PLUMBING = 1
    LIBRARY = 2
    STAND_IN = 3


class Role(enum.IntEnum):
    """What a call means to the tracer; see csrc/trace/rules.h."""

    ORDINARY = 0
    OPERATION = 1
    QUESTION = 2
    READING = 3
    READS_DATA = 4
    DISABLED = 5
    KEPT_OUT = 6
    BREAK = 7
    IGNORED = 8
    LOOKUP = 9
    NUMPY = 10
    NUMPY_DRAW = 11
    ASSUMED_CONSTANT = 12
    SYMBOL_QUESTION = 13
    COMPILED = 14


def _folder(file: str | None, *parts: str) -> str:
    return os.path.join(os.path.dirname(file or ""), *parts)


_PACKAGE = os.path.dirname(_folder(__file__))
_PYTORCH = _folder(torch.__file__, "")

_PLUMBING = ("methods", "twin")  # between the call of an optimized module and the original

# The first prefix that matches decides.
_OWNERS = (
    (_folder(__file__, "standins", ""), Owner.STAND_IN),
    *((os.path.join(_PACKAGE, "_capture", f"{name}.py"), Owner.PLUMBING) for name in _PLUMBING),
    (os.path.join(_PACKAGE, ""), Owner.LIBRARY),
    (_folder(torch.__file__, "nn", "modules", "module.py"), Owner.PLUMBING),
    (_folder(torch.__file__, "nn", "modules", ""), Owner.USER),
    (_PYTORCH, Owner.LIBRARY),
    (_folder(os.__file__, "site-packages", ""), Owner.USER),
    (_folder(os.__file__, ""), Owner.LIBRARY),
    ("<frozen ", Owner.LIBRARY),
    ("<eval_with_key>", Owner.USER),
)


@functools.lru_cache(maxsize=4096)
def owner_of(filename: str) -> int:
    return next((owner for prefix, owner in _OWNERS if filename.startswith(prefix)), Owner.USER)


def is_pytorch(filename: str) -> bool:
    return filename.startswith(_PYTORCH)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Those that depend on nothing but the metadata that is guarded.
TENSOR_ATTRIBUTES = _names("""
    H T data device dtype imag is_cpu is_cuda is_ipu is_leaf is_maia is_meta is_mkldnn is_mps is_mtia
    is_nested is_quantized is_sparse is_sparse_csr is_vulkan is_xla is_xpu itemsize layout mH mT names nbytes
    ndim real requires_grad shape
""")
_QUESTIONS = _names("""
    _has_compatible_shallow_copy_type dim element_size get_device has_names is_complex is_conj is_contiguous
    is_floating_point is_inference is_neg is_same_size is_signed ndimension nelement numel result_type size
    stride type
""")
# The questions and attributes whose answers change with a tensor's sizes.
SIZE_QUESTIONS = _names("is_contiguous is_same_size nbytes nelement numel shape size stride")
# Operations whose operands' sizes decide how many results they have, or their rank.
SIZE_SENSITIVE = _names("""
    chunk dsplit hsplit split split_copy squeeze squeeze_ squeeze_copy tensor_split unbind unbind_copy
    unsafe_chunk unsafe_split vsplit
""")
# Those whose operand's sizes decide whether they copy it.
MAY_RETURN_OPERAND = _names("contiguous flatten ravel reshape reshape_as sum_to_size")
SCALED_BY_FLOATS = _names("interpolate upsample upsample_bilinear upsample_nearest")
_READS_DATA = _names("""
    __bool__ __complex__ __float__ __index__ __int__ allclose equal is_nonzero item numpy tolist
""")
# They reach past a tensor's values, to its memory, its class or the autograd engine.
_NOT_OPERATIONS = _names("""
    _is_view _make_subclass _make_wrapper_subclass apply_ as_subclass data_ptr detach_ from_file from_numpy
    frombuffer is_pinned is_set_to map2_ map_ pin_memory record_stream retain_grad set_ storage_offset
    untyped_storage
""")
# Tensor's other methods in Python are inlined.
_PYTHON_METHODS = _names("norm split stft istft unflatten unique unique_consecutive")
PYTHON_NAMESPACES = ("torch.nn.functional", "torch.functional", "torch.masked._ops")
_C_NAMESPACES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
_DEVICE_QUESTIONS = _names("current_device get_device_capability get_device_name is_bf16_supported")
_READING_PREFIXES = ("_get_", "get_", "_is_", "is_", "_has_", "_cuda_is", "_cuda_getDeviceCount")

_DISABLED_CODE = control.disabled_function(print).__code__
_DISPATCH_CODE = functools.singledispatch(print).dispatch.__code__


# What a builtin may call on an enum member, when the tracer runs that builtin for real.
FOLDED_METHODS = tuple(
    sys.intern(f"__{name}__")
    for name in sorted(_names("bool eq float format ge gt hash index int le lt ne repr str"))
)

# These put back a mode, if anything, and let every exception pass.
PASSING_EXITS = tuple(
    manager.__exit__
    for manager in (
        torch.no_grad,
        torch.enable_grad,
        torch.set_grad_enabled,
        torch.inference_mode,
        torch.autocast,
        torch.cpu.amp.autocast,
        torch.cuda.amp.autocast,
        contextlib.nullcontext,
    )
)


# What torch.optim wraps a step in. Both only pass exceptions on. The first asks for Dynamo's breaks.
AROUND_STEP = (
    _use_grad_for_differentiable(print).__code__,
    Optimizer.profile_hook_step(print).__code__,
)


def is_dynamo_wrapper(code: types.CodeType) -> bool:
    """What runs under one is not ours to capture: Dynamo's compiler, compiled code, or disabled code."""
    return (
        code.co_name in ("compile_wrapper", "_fn")
        and code.co_filename == _folder(torch.__file__, "_dynamo", "eval_frame.py")
        and code.co_varnames[:2] == ("args", "kwargs")
    )


def is_left_to_pytorch(target: object) -> bool:
    """Whether torch.compile must get it. Only Inductor has a GPU kernel for flex_attention."""
    module = str(getattr(target, "__module__", None)) if isinstance(target, types.FunctionType) else ""
    return module.startswith("torch._higher_order_ops") or (
        module == "torch.nn.attention.flex_attention" and torch.cuda.is_available()
    )


def _only_wraps(wrapper: types.FunctionType) -> bool:
    """Whether the function under one of Dynamo's wrappers loses nothing as part of our graph."""
    target = vars(wrapper).get("_torchdynamo_orig_callable")
    if wrapper.__code__.co_name == "_fn":
        # Once torch.compile has run, parts of each optimizer are disabled for Dynamo's sake.
        module = str(wrapper.__module__)
        return target is not None and module.startswith("torch.optim.") and module != Optimizer.__module__
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    backend: Any = getattr(cells["self"].cell_contents, "callback", None) if "self" in cells else None
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    compiler = getattr(backend, "compiler_fn", backend)
    is_built_in = getattr(backend, "compiler_name", None) in ("inductor", "eager", "aot_eager", "torchtrace")
    is_built_in &= str(getattr(compiler, "__module__", None)).partition(".")[0] in ("torch", "torchtrace")
    return is_built_in and target is not None and not is_left_to_pytorch(target)


def _role_of_operation(name: str) -> Role:
    if name in _QUESTIONS:
        return Role.QUESTION
    if name in _READS_DATA:
        return Role.READS_DATA
    return Role.ORDINARY if name in _NOT_OPERATIONS else Role.OPERATION


def _is_hint_on_sizes(function: types.FunctionType) -> bool:
    return (function.__module__, function.__name__) == ("torch._dynamo.decorators", "mark_static")


def _role_of_function(function: types.FunctionType) -> Role:
    module, name = function.__globals__.get("__name__"), function.__name__
    if is_dynamo_wrapper(function.__code__) and _only_wraps(function):
        return Role.COMPILED
    if function.__code__ is _DISABLED_CODE or function.__dict__.get("_torchdynamo_disable"):
        return Role.KEPT_OUT if str(function.__module__).startswith("torch.") else Role.DISABLED
    if function.__dict__.get("_dynamo_marked_constant"):
        return Role.ASSUMED_CONSTANT
    if function.__code__ is _DISPATCH_CODE:
        return Role.LOOKUP
    if is_dynamo_wrapper(function.__code__):
        return Role.DISABLED
    if function is control.graph_break or (module, name) == ("torch._dynamo.decorators", "graph_break"):
        return Role.BREAK
    # Once torch.compile has run, every Module.__init__ reports to it through this.
    if (module, name) == ("torch._dynamo.mutation_guard", "tag") or _is_hint_on_sizes(function):
        return Role.IGNORED
    if (module, name) == ("torch.fx.experimental.symbolic_shapes", "has_free_unbacked_symbols"):
        return Role.SYMBOL_QUESTION
    if module == "torch.cuda" and name in _DEVICE_QUESTIONS:
        return Role.READING
    is_public_operation = (
        function.__module__ in PYTHON_NAMESPACES
        and owner_of(function.__code__.co_filename) == Owner.LIBRARY
        and vars(sys.modules[function.__module__]).get(name) is function
        and not name.startswith("_")
    )
    if (
        is_public_operation
        or function in transforms.TARGETS
        or (module == "torch._tensor" and name in _PYTHON_METHODS)
    ):
        return Role.OPERATION
    return Role.ORDINARY


def _role_of_builtin(function: types.BuiltinFunctionType) -> Role:
    name = function.__name__
    if name == "__new__":
        return Role.ORDINARY
    if function.__module__ in _C_NAMESPACES or getattr(torch._C._VariableFunctions, name, None) is function:
        return _role_of_operation(name)
    if name.startswith(_READING_PREFIXES) and getattr(torch._C, name, None) is function:
        return Role.READING
    return Role.ORDINARY


def _is_allowed_in_graph(callee: object) -> bool:
    dynamo = sys.modules.get("torch._dynamo.trace_rules")
    allowed = getattr(getattr(dynamo, "_allowed_callable_ids", None), "function_ids", None) or ()
    return id(callee) in control.allowed_in_graph or id(callee) in allowed


def _is_numpys(callee: Any) -> bool:
    if type(callee) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        callee = callee.__objclass__
    kind = type(callee)
    names_module = kind in (type, types.FunctionType, types.BuiltinFunctionType) or "cython" in kind.__name__
    return str((callee if names_module else kind).__module__).partition(".")[0] == "numpy"


def role_of(callee: Any) -> int:
    kind = type(callee)
    if _is_allowed_in_graph(callee) or issubclass(kind, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return Role.OPERATION
    if kind is torch.jit.ScriptFunction:
        return Role.OPERATION
    if _is_numpys(callee):
        from torchtrace._tracing import arrays

        if arrays.is_draw(callee):
            return Role.NUMPY_DRAW
        return Role.NUMPY if arrays.is_pure(callee) else Role.ORDINARY
    if kind is types.FunctionType:
        return _role_of_function(callee)
    if kind is types.BuiltinFunctionType:
        return _role_of_builtin(callee)
    if (
        kind in (types.MethodDescriptorType, types.WrapperDescriptorType)
        and callee.__objclass__ is torch._C.TensorBase
    ):
        return _role_of_operation(callee.__name__)
    return Role.ORDINARY


def has_substitute(target: object) -> bool:
    """Whether torchtrace._tracing.substitutes has one."""
    return target is data.replace or isinstance(
        target, (torch._ops.HigherOrderOperator, torch.jit.ScriptFunction)
    )


def name_of(callee: Any) -> str:
    """For the reason of a break. It runs none of the program's code."""
    kind = type(callee)
    is_function = kind.__module__.startswith(("builtins", "numpy", "_cython")) and hasattr(callee, "__name__")
    if not is_function:
        return f"a {kind.__name__}"
    name = str(getattr(callee, "__qualname__", callee.__name__))
    if name.startswith(("pybind11_", "PyCapsule.", "_VariableFunctionsClass.")):
        return f"{callee.__module__ or 'torch'}.{callee.__name__}()"
    if _is_numpys(callee):
        return f"numpy.{name.replace('RandomState.', 'random.')}()"
    module = getattr(callee, "__module__", None) if kind is types.BuiltinFunctionType else None
    if module in sys.stdlib_module_names and module != "builtins" and not module.startswith(("_", "posix")):
        return f"{module}.{name}()"
    return f"{name.replace('TensorBase.', 'Tensor.')}()"


def name_of_library_call(code: types.CodeType, module: dict[str, Any]) -> str:
    """By the module in which users find it, which PyTorch's functions name."""
    if code in AROUND_STEP:
        return "torch.optim.Optimizer.step()"
    function = code.co_qualname.partition(".<locals>")[0].removesuffix(".__init__").removesuffix(".__new__")
    home = getattr(module.get(function.partition(".")[0]), "__module__", None) or module.get("__name__")
    public = itertools.takewhile(lambda part: not part.startswith("_"), str(home).split("."))
    return ".".join([*public, function]) + "()"


def makes_type_hints(generic: Any) -> bool:
    """Whether subscripting it only describes a type."""
    home = generic if isinstance(generic, type) else type(generic)
    is_class_or_special = home is generic or home.__module__ == "typing"
    return is_class_or_special and home.__module__ in ("builtins", "collections", "collections.abc", "typing")
