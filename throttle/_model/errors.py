"""The exceptions that the package raises."""


class ThrottleError(Exception):
    """The base of this package's exceptions."""


class LimiterRuleInvalidError(ThrottleError, ValueError):
    """A rule, option or cost that cannot work. The message says how to mend it."""


class StoreUnavailable(ThrottleError):
    """A shared store gave no answer. The driver's own error is the `__cause__`."""
