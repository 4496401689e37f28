"""Recognises PyTorch's objects without importing it: whoever has one has imported it already."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from lowp_sycl.errors import LowpValueError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_tensor_type(array_type: type) -> bool:
    return issubclass(array_type, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_device(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "device", ()))


def dtype_name(x: Any) -> str | None:
    """The name of a torch dtype, which is ours for the same type. None for anything else."""
    is_dtype = isinstance(x, getattr(sys.modules.get("torch"), "dtype", ()))
    return str(x).removeprefix("torch.") if is_dtype else None


def is_forward_mode() -> bool:
    """Whether any tensor may have a tangent."""
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def has_tangent(tensor: Any) -> bool:
    """Whether forward-mode autograd follows it. Inside an operator, that has been seen to."""
    if not is_forward_mode():
        return False
    torch = sys.modules["torch"]
    autograd = torch._C.DispatchKey.AutogradFunctionality
    return (
        not torch._C._dispatch_tls_is_dispatch_key_excluded(autograd)
        and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def refuse_gradient(tensor: Any, name: str) -> None:
    """Raise if autograd is recording what is done with `tensor`, in either of its modes."""
    torch = sys.modules["torch"]
    if (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor):
        raise LowpValueError(
            f"{name} requires a gradient, which lowp_sycl's functions do not compute; use its "
            ".detach() or torch.no_grad(), or lowp_sycl.nn, which passes gradients on"
        )


def transform() -> str | None:
    """The tracer or transform of torch's under which this thread runs, if there is one. None of
    them could see what our kernels do."""
    torch = sys.modules["torch"]
    state, keys = torch._C, torch._C._TorchDispatchModeKey
    if state._is_tracing():
        return "torch.jit.trace"
    if state._are_functorch_transforms_active():
        return "torch.vmap or another transform of torch.func"
    before_dispatch = state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)
    if before_dispatch or state._len_torch_dispatch_stack():
        if before_dispatch or state._get_dispatch_mode(keys.PROXY):
            return "make_fx or torch.export"
        if state._get_dispatch_mode(keys.FAKE) or state._get_dispatch_mode(keys.FUNCTIONAL):
            return "fake or functional tensors"
    return None


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes torch.compile end its graph at a call of `function`, and run it as it is.

    It would otherwise trace into our code, and take NumPy's arrays there for tensors.
    """
    disabled: list[Callable[_Arguments, _Result]] = []

    @functools.wraps(function)
    def wrapper(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not hasattr(sys.modules.get("torch._dynamo"), "disable"):
            return function(*arguments, **keywords)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*arguments, **keywords)

    return wrapper
