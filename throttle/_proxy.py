"""The object that stands in for a decorated function: wrapt's, made to pickle and copy."""

from __future__ import annotations

from copy import deepcopy
from types import MethodType
from typing import Any, NoReturn

from wrapt import BoundFunctionWrapper, FunctionWrapper

from ._site import Site


class BoundLimited(BoundFunctionWrapper):  # type: ignore[type-arg]
    """A limited method, looked up on an instance or a class."""

    def __reduce__(self) -> tuple[Any, ...]:
        owner = getattr(self.__wrapped__, "__self__", self._self_instance)
        return getattr, (self._self_owner if owner is None else owner, self.__name__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.__reduce__()

    def __copy__(self) -> BoundLimited:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        lookup, (owner, name) = self.__reduce__()
        return lookup(deepcopy(owner, memo), name)

    @property
    def __kwdefaults__(self) -> Any:
        return self._self_parent.__kwdefaults__


class Limited(FunctionWrapper):  # type: ignore[type-arg]
    """A limited function."""

    __bound_function_wrapper__ = BoundLimited

    def __init__(self, wrapped: Any, wrapper: Any, site: Site) -> None:
        super().__init__(wrapped, wrapper)
        self._self_site = site  # Without the prefix, wrapt would set it on `wrapped`.

    def __reduce__(self) -> str:
        if not hasattr(self, "__qualname__"):
            _refuse_pickling()
        return str(self.__qualname__)

    def __reduce_ex__(self, protocol: object) -> str:
        return self.__reduce__()

    def __copy__(self) -> Limited:
        return self

    def __deepcopy__(self, memo: object) -> Limited:
        return self

    @property
    def __kwdefaults__(self) -> Any:
        # cloudpickle takes the proxy for a plain function and copies the code inside, which would
        # drop the limit without a word. It copies this attribute too, so this is where to object.
        return _Unpicklable(self.__wrapped__.__kwdefaults__ or {})


class _Unpicklable(dict[str, Any]):
    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse_pickling()


def _refuse_pickling() -> NoReturn:
    raise TypeError(
        "a rate-limited function can be pickled only by name, or it would lose its limit: "
        "define it at the top level of a module that can be imported"
    )


def outermost_layer(function: object) -> Limited | BoundLimited | None:
    """Find the first limited layer of `function`, through any other decorators."""
    seen = set()
    while function is not None and id(function) not in seen:
        if issubclass(type(function), (Limited, BoundLimited)):
            return function  # type: ignore[return-value]
        seen.add(id(function))
        bound = getattr(function, "__func__", None) if type(function) is MethodType else None
        function = bound or getattr(function, "__wrapped__", None)
    return None
