"""The `throttle` command, which sees and steers the limiters on a shared store."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .._model.errors import ThrottleError
from .._model.rule import as_rules
from .._model.rule_text import seconds_in
from . import _text
from ._fleet import Fleet

__all__: list[str] = []

_WATCH_EVERY = 2  # seconds
_CLEAR_SCREEN = "\033[H\033[2J"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    logging.getLogger("throttle").addHandler(logging.NullHandler())  # An error is one line.
    try:
        options = _parser().parse_args(arguments)
        if not (url := vars(options).get("store") or os.environ.get("THROTTLE_STORE", "").strip()):
            raise ThrottleError("there is no store: pass --store URL, or set THROTTLE_STORE")
        where = {
            name: value for name, value in vars(options).items() if name in ("prefix", "table")
        }
        with Fleet(url, where) as fleet:
            options.run(fleet, options)
    except (ThrottleError, ImportError) as error:
        print(f"throttle: {_text.plain(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0 if "--watch" in (arguments or sys.argv) else 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _list(fleet: Fleet, options: Any) -> None:
    limiters = fleet.limiters()
    print(json.dumps(limiters, indent=2) if options.json else _text.of_list(limiters))


def _status(fleet: Fleet, options: Any) -> None:
    while True:
        status = fleet.status(options.name, options.key)
        if options.json:
            print(json.dumps(status, indent=None if options.watch else 2), flush=True)
        else:
            clear = _CLEAR_SCREEN if options.watch and sys.stdout.isatty() else ""
            print(clear + _text.of_status(status), flush=True)
        if not options.watch:
            return
        time.sleep(_WATCH_EVERY)


def _set(fleet: Fleet, options: Any) -> None:
    rules = as_rules(" ".join(options.rules), "RULES")
    seconds = None if options.duration is None else seconds_in(options.duration)
    fleet.override(options.name, rules, seconds, options.reason)
    until = "until it is unset" if seconds is None else f"for {_text.span(seconds)}"
    _say(options, f"{'; '.join(map(str, rules))} for every key, {until}")


def _unset(fleet: Fleet, options: Any) -> None:
    fleet.limiter(options.name).clear_override()
    _say(options, "back to its own rules")


def _pause(fleet: Fleet, options: Any) -> None:
    seconds = seconds_in(" ".join(options.duration))
    fleet.pause(options.name, options.key, seconds, options.reason)
    _say(options, f"{_which(options)} paused for {_text.span(seconds)}")


def _resume(fleet: Fleet, options: Any) -> None:
    fleet.resume(options.name, options.key)
    _say(options, f"{_which(options)} resumed")


def _reset(fleet: Fleet, options: Any) -> None:
    fleet.limiter(options.name)
    if not options.yes:
        raise ThrottleError("a reset lets a full quota of calls through at once: add --yes")
    fleet.reset(options.name, options.key, options.slots)
    _say(options, f"{_which(options)} reset{', and its slots freed' * options.slots}")


def _which(options: Any) -> str:
    return "every key" if options.key is None else "the key"


def _say(options: Any, what: str) -> None:
    print(_text.plain(f"{options.name}: {what}"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # What it did not understand may be a key, or a URL with a password.
        known = (
            message.partition(": ")[0] if "unrecognized" in message or "://" in message else message
        )
        raise ThrottleError(f"{known}: see {self.prog} --help")


def _parser() -> argparse.ArgumentParser:
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--store", metavar="URL", help="as in store=; by default, $THROTTLE_STORE")
    common.add_argument("--prefix", help="that of a RedisStore")
    common.add_argument("--table", help="that of a PostgresStore")
    parser = _Parser("throttle", description="See and steer a store's limiters.", parents=[common])
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        run: Callable[[Fleet, Any], None], summary: str, *flags: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__[1:], help=summary, parents=[common])
        command.set_defaults(run=run)
        for flag in flags:
            command.add_argument(flag, **_FLAGS[flag])
        return command

    add(_list, "show each limiter", "--json")
    add(_status, "show a limiter's busiest keys", "name", "--key", "--watch", "--json")
    add(_set, "override its rules for every key", "name", "rules", "--for", "--reason")
    add(_unset, "end the override", "name")
    add(_pause, "stop every key, or one", "name", "duration", "--key", "--reason")
    add(_resume, "end that pause", "name", "--key")
    add(_reset, "forget usage and what was learned", "name", "--key", "--slots", "--yes")
    return parser


_FLAGS: dict[str, dict[str, Any]] = {
    "name": {"metavar": "NAME", "help": "the limiter's"},
    "rules": {"metavar": "RULES", "nargs": "+", "help": "such as 2/second"},
    "duration": {"metavar": "DURATION", "nargs": "+", "help": "such as 10m"},
    "--for": {"dest": "duration", "help": "such as 1h; by default, until it is unset"},
    "--key": {"help": "the start of its digest, as status shows it, or its text, or host:port"},
    "--reason": {"default": "", "help": "shown to those who are stopped"},
    "--json": {"action": "store_true"},
    "--watch": {"action": "store_true", "help": f"again every {_WATCH_EVERY} s"},
    "--slots": {"action": "store_true", "help": "free every max_in_flight slot too"},
    "--yes": {"action": "store_true", "help": "confirm it"},
}
