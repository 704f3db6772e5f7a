"""Keeping pickles good from one release to the next."""

import sys
from typing import TypeVar

T = TypeVar("T", bound=type)


def loads_older_pickles(cls: T) -> T:
    """Let a dataclass with slots load a pickle that lacks its last fields, which have defaults."""
    cls.__setstate__ = lambda self, fields: self.__init__(*fields)  # type: ignore[attr-defined]
    return cls


def pickle_under(module: str, *values: object, formerly: tuple[str, ...] = ()) -> None:
    """Have pickles name `module` for `values`, and have those that name its former parts load."""
    for value in values:
        value.__module__ = module
    for part in formerly:
        sys.modules[f"{module}.{part}"] = sys.modules[module]
