"""A backend of Python functions that have the names and the arguments of lp's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

import lowp_sycl as lp
from lowp_sycl.check.backends.base import Foreign
from lowp_sycl.check.backends.kinds import Kind
from lowp_sycl.check.request import Blank, Job, NotApplicable, Outputs, Packed, Request
from lowp_sycl.check.rounding import Tensor
from lowp_sycl.dtypes.formats import BY_NUMPY, DType
from lowp_sycl.errors import LowpError
from lowp_sycl.quant.quantized import assemble


class WrongResult(Exception):
    """A function returned something other than what was asked for."""


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | Packed)


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    """The cases spell out what a plain call would leave out."""
    if isinstance(value, DType):
        return bool(value.name == parameter.default)
    return not _is_array(value) and bool(value == parameter.default)


def _needed(request: Request) -> tuple[list[Any], dict[str, Any]]:
    """The request's arguments, without those that have lp's default."""
    parameters = inspect.signature(getattr(lp, request.function)).parameters
    arguments = list(request.arguments)
    if _is_default(arguments[-1], list(parameters.values())[len(arguments) - 1]):
        arguments.pop()
    given = request.keywords.items()
    return arguments, {name: x for name, x in given if not _is_default(x, parameters[name])}


def _checked(result: Tensor, blank: Blank, name: str) -> Tensor:
    is_bits = result.dtype == np.uint8 and blank.dtype.itemsize == 1 and name != "output"
    if result.shape != blank.shape or not (result.dtype == blank.dtype.numpy or is_bits):
        raise WrongResult(
            f"its {name} is {result.dtype} of shape {result.shape}, and must be {blank.dtype} of "
            f"shape {blank.shape}"
        )
    return result.view(blank.dtype.numpy)


class Functions(Foreign):
    """A function says that it lacks a case by raising NotImplementedError, or by not taking the
    case's arguments."""

    def __init__(
        self, name: str, functions: Mapping[str, Any], kind: Kind, dtypes: Collection[DType] = ()
    ) -> None:
        """`dtypes` are the float types that they take, if not all."""
        self.name, self.context = name, kind.context
        self._functions, self._kind, self._dtypes = functions, kind, dtypes

    def may_have(self, function: str) -> bool:
        return callable(self._functions.get(function))

    def wait(self) -> None:
        self._kind.wait()

    def fitted(
        self, function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """What the function is called with."""
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise NotApplicable(
                f"{self.name}'s function does not take this call: {error}"
            ) from None
        except ValueError:
            # A compiled function may not tell its signature.
            pass
        return arguments, keywords

    def _converted(self, x: Any) -> Any:
        if isinstance(x, Packed):
            # Codes of 4 bits have no type outside NumPy, and go as their bytes.
            bytewise = {
                k: a.view(np.uint8) if BY_NUMPY[a.dtype].width == 4 else a
                for k, a in x.arrays.items()
            }
            arrays = {name: self._kind.put(array) for name, array in bytewise.items()}
            return assemble(x.layout, arrays, self.context.queue)
        if isinstance(x, DType):
            return self._kind.dtype(x)
        if not isinstance(x, np.ndarray):
            return x
        if self._dtypes and (dtype := BY_NUMPY[x.dtype]).is_float and dtype not in self._dtypes:
            raise NotApplicable(f"{dtype} is not among the DTYPES of {self.name}")
        return self._kind.put(x)

    def _outputs(self, request: Request, result: Any) -> Outputs:
        """A quantizer gives a Quantized, or its arrays: as a dict, a tuple, or its data alone."""
        names = list(request.results)
        if names == ["output"]:
            result = {"output": result}
        elif isinstance(result, lp.Quantized):
            result = result._arrays
        elif not isinstance(result, dict):
            result = dict(
                zip(names, result if isinstance(result, tuple) else [result], strict=False)
            )
        outputs = {}
        for name, blank in request.results.items():
            try:
                array = self._kind.get(result.get(name))
            except LowpError:
                raise WrongResult(
                    f"its {name} is {type(result.get(name)).__name__}, and no array"
                ) from None
            outputs[name] = _checked(array, blank, name)
        return outputs

    def job(self, request: Request) -> Job:
        function = self._functions[request.function]
        arguments, keywords = self.fitted(function, *_needed(request))
        arguments = [self._converted(x) for x in arguments]
        keywords = {name: self._converted(x) for name, x in keywords.items()}
        last = [None]

        def call() -> None:
            try:
                with np.errstate(all="ignore"):
                    last[0] = function(*arguments, **keywords)
            except NotImplementedError as error:
                raise NotApplicable(
                    str(error).partition("\n")[0] or "it is not implemented"
                ) from error

        def read() -> Outputs:
            self.wait()
            return self._outputs(request, last[0])

        return request.job(call, read)
