"""Sections of settings, checked against the same annotations as the Python API's options."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
)

from ams_addon.contract.errors import UserError, unknown
from ams_addon.contract.options import annotations_of, check_option, parse_number


def _absolute(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise UserError(f"{path} is in the home folder of an unknown user.") from None


Location = Annotated[Path, AfterValidator(_absolute)]


class Section(BaseModel):
    """Settings that take numbers as people type them, and refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _check_like_an_option(cls, value: Any, convert: Callable[[Any], Any], info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].rebuild_annotation()
        types = list(_types_within(annotation))
        if isinstance(value, bool) and {int, float} & set(types):
            raise UserError(f"it must be a number, not {value}.")
        if float in types and isinstance(value, str | int):
            value = parse_number(value)
        if any(get_origin(each) is Literal for each in types):  # ours suggests the nearest choice
            check_option("choice", value, annotation)
        value = convert(value)
        check_option("it", value, annotation)
        return value


def section_for(kind: type, leave_out: tuple[str, ...] = ()) -> type[Section]:
    """A section with the options of a class's constructor, so that they are stated once."""
    annotations = annotations_of(kind) | annotations_of(kind.__init__)  # type: ignore[misc]
    fields: dict[str, Any] = {}
    for name, option in inspect.signature(kind).parameters.items():
        if name not in leave_out and option.kind not in (option.VAR_KEYWORD, option.VAR_POSITIONAL):
            fields[name] = (annotations.get(name, Any), ... if option.default is option.empty else option.default)
    return create_model(kind.__name__, __base__=Section, **fields)


def keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    """Every dotted key that the section takes."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in _types_within(field.annotation):
            if Section in getattr(kind, "__mro__", ()):
                yield from keys_of(kind, f"{prefix}{name}.")


def first_fault(errors: ValidationError, section: type[Section]) -> UserError:
    """The first of pydantic's errors, as a message that names its key."""
    error = errors.errors()[0]
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return unknown("key", key, keys_of(section))
    if error["type"] == "value_error":
        return UserError(f"{key}: {error['msg'].removeprefix('Value error, ')}")
    return UserError(f"{key}: {error['msg']} (got {error['input']!r:.80})")


def _types_within(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _types_within(get_args(annotation)[0])
        return
    yield annotation
    if get_origin(annotation) not in (Literal, tuple):
        for argument in get_args(annotation):
            yield from _types_within(argument)
