"""The object that stands in for a decorated function: wrapt's, made to pickle and copy."""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from types import MethodType
from typing import Any, NoReturn

from wrapt import BoundFunctionWrapper, FunctionWrapper

from .factory import CallFactory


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

    def __init__(self, wrapped: Any, wrapper: Any, factory: CallFactory) -> None:
        super().__init__(wrapped, wrapper)
        self._self_factory = factory  # Without the prefix, wrapt would set it on `wrapped`.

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


def factory_of(function: Any) -> CallFactory | None:
    """Find the outermost limited layer of `function`, through any other decorators."""
    seen = set()
    while function is not None and id(function) not in seen:
        seen.add(id(function))
        kind = type(function)  # A proxy's __class__ is that of what it wraps.
        if kind is Limited:
            factory: CallFactory = function._self_factory
            return factory
        function = getattr(function, _INNER.get(kind, "__wrapped__"), None)
    return None


_INNER = {BoundLimited: "_self_parent", MethodType: "__func__", partial: "func"}
