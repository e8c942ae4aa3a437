"""Options state their range or choices in their type annotation, and are checked against it here.

The Python API and the recipes read the same annotations, so they accept the same values.
"""

import dataclasses
import functools
import inspect
import math
import numbers
import types
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ams_addon.contract.errors import UserError, unknown

_cached_hints = functools.cache(get_type_hints)


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that an option takes. `wording` completes "it must be"."""

    wording: str
    accepts: Callable[[float], bool]


Count = Annotated[int, Range("a whole number of at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Range("a whole number of at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Range("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("a number of at least 0", lambda value: value >= 0)]
AtLeastOne = Annotated[float, Range("a number of at least 1", lambda value: value >= 1)]
Fraction = Annotated[float, Range("a fraction between 0 and 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Range("a fraction of at least 0 and below 1", lambda value: 0 <= value < 1)]
FractionOfRun = Annotated[float, Range("a fraction of the run, where 0.5 is halfway", lambda value: 0 <= value <= 1)]


def parse_number(value: float | str) -> float:
    """A number as people type it: 0.031, "1e-3" or "8/255"."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(value)
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise UserError(f"{value!r} is not a number or a fraction such as 8/255.") from None


def check_option(name: str, value: Any, annotation: Any) -> None:
    """Refuse a `value` that its annotation rules out. Types without a range or choices are not checked."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, types.UnionType):
        alternatives = [argument for argument in arguments if argument is not type(None)]
        omitted = value is None and type(None) in arguments
        if len(alternatives) == 1 and not omitted:
            check_option(name, value, alternatives[0])
    elif origin is Literal and value not in arguments:
        raise unknown(name, value, arguments)
    elif origin is tuple and arguments[-1] is Ellipsis:
        for item in value:
            check_option(name, item, arguments[0])
    elif origin is Annotated and isinstance(arguments[1], Range):
        if not (_is_number(value, whole=arguments[0] is int) and arguments[1].accepts(value)):
            raise UserError(f"{name} must be {arguments[1].wording}, not {value!r}.")
    elif annotation is bool and value not in (True, False):
        raise UserError(f"{name} must be True or False, not {value!r}.")


def check_fields(options: Any) -> None:
    """Check every field of a dataclass instance. Call it from `__post_init__`."""
    annotations = annotations_of(type(options))
    for field in dataclasses.fields(options):
        if field.init:
            check_option(field.name, getattr(options, field.name), annotations.get(field.name))


def checked[**Arguments, Returned](function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """A decorator that checks a function's arguments against their annotations."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def check_and_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            check_option(name, value, signature.parameters[name].annotation)
        return function(*args, **kwargs)

    return check_and_call


def annotations_of(owner: Any) -> dict[str, Any]:
    """The annotations of a class or function by name, ranges included."""
    return _cached_hints(owner, include_extras=True)


def _is_number(value: Any, *, whole: bool) -> bool:
    if getattr(value, "ndim", None) == 0:  # a tensor or array that holds one number
        value = value.item()
    if isinstance(value, bool):
        return False
    if isinstance(value, numbers.Integral):
        return True
    return not whole and isinstance(value, numbers.Real) and math.isfinite(value)
