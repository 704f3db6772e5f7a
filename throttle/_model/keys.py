"""The digest under which a shared store files a key. It is part of the stored formats."""

from enum import Enum
from numbers import Number
from sys import modules

_DEEPEST = 32  # tuples within tuples


class Digest(bytes):
    """Stands for a key of which only the digest is known."""


def check_hashable(key: object, what: str = "key") -> None:
    """Refuse a key that a dict cannot hold or could not find again, without showing it."""
    if type(key) is not str:
        _check_parts(key, what, _DEEPEST)
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f"the {what} is an unhashable {type(key).__name__}: "
            "use a str, an int or a tuple of them"
        ) from None


def _check_parts(key: object, what: str, depth: int) -> None:
    if isinstance(key, tuple):
        if not depth:
            raise TypeError(f"the {what} has tuples over {_DEEPEST} deep: use a flatter one")
        for part in key:
            _check_parts(part, what, depth - 1)
    elif isinstance(key, Number) and key != key:
        raise TypeError(f"the {what} has NaN in it, so no two calls would share it: use None")


def digest_of(key: object, what: str = "key") -> bytes:
    """Return 16 bytes that are the same for equal keys, in every process."""
    if isinstance(key, tuple):
        _check_parts(key, what, _DEEPEST)
    return key if type(key) is Digest else hashed(_encode(key, what), 16)


def hashed(data: bytes, size: int) -> bytes:
    """Return a digest of `size` bytes."""
    import hashlib  # A limit in memory needs none, and should not pay to load it.

    return hashlib.blake2b(data, digest_size=size).digest()


def _encode(key: object, what: str) -> bytes:
    # Whatever is one key in a dict is one here: True and 1, a StrEnum member and its value.
    if isinstance(key, str):
        tag, body = b"s", key.encode("utf-8", "surrogatepass")
    elif key is None:
        tag, body = b"n", b""
    elif isinstance(key, int):
        tag, body = b"i", b"%x" % int(key)
    elif isinstance(key, bytes):
        tag, body = b"b", key
    elif isinstance(key, tuple):
        tag, body = b"t", b"".join(_encode(part, what) for part in key)
    elif "uuid" in modules and isinstance(key, modules["uuid"].UUID):  # which is slow to import
        tag, body = b"u", key.bytes
    elif isinstance(key, Enum):
        # No module: a script is __main__ to itself and __mp_main__ to its workers.
        tag, body = b"e", f"{type(key).__qualname__}.{key.name or key.value}".encode()
    else:
        check_hashable(key, what)
        raise TypeError(
            f"the {what} has a {type(key).__name__} in it, which other processes cannot recognise: "
            "use a str, bytes, int, None, UUID, Enum or a tuple of them"
        )
    return b"%b%d:%b" % (tag, len(body), body)
