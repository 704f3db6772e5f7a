"""The type of what `rate_limited` returns, for type checkers alone."""

from collections.abc import Callable, Coroutine
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, overload

from typing_extensions import TypeVar

from .._engine.config import Mode

M = TypeVar("M", bound=Mode, default=Literal["raise"])
_M = TypeVar("_M", bound=Mode, covariant=True)
_F = TypeVar("_F", bound=Callable[..., Any] | classmethod[Any, ..., Any])
_P = ParamSpec("_P")
_R = TypeVar("_R")

_Skipping: TypeAlias = Decorator[Literal["skip", "latest"]]

class Decorator(Generic[_M]):
    """Keeps a function's type, with None added to its result if the mode may skip a call."""

    @overload
    def __call__(
        self: _Skipping, target: Callable[_P, Coroutine[Any, Any, _R]], /
    ) -> Callable[_P, Coroutine[Any, Any, _R | None]]: ...
    @overload
    def __call__(self: _Skipping, target: Callable[_P, _R], /) -> Callable[_P, _R | None]: ...
    @overload
    def __call__(self, target: _F, /) -> _F: ...
