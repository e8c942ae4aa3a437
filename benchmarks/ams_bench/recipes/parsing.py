"""Reads YAML and `KEY=VALUE` assignments, within limits."""

from pathlib import Path
from typing import Any

import yaml

from ams_addon.contract.errors import UserError

Settings = dict[str, Any]

MAX_BYTES = 2**18
MAX_VALUES = 10_000
MAX_DEPTH = 20


def parse_yaml(text: bytes | str, source: str) -> Any:
    """The plain values in `text`. `source` says what it is, for messages."""
    try:
        _check_shape(yaml.compose(text, yaml.SafeLoader), source)
        return yaml.safe_load(text)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three from tagged values
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())[:300]}") from None


def read_yaml(path: Path) -> Settings:
    """The settings in a file."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, so it is not a recipe.")
    settings = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return settings


def parse_assignment(assignment: str) -> Settings:
    """`ams.weight=0.5` becomes {"ams": {"weight": 0.5}}."""
    key, equals, text = assignment.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names) or len(names) > MAX_DEPTH:
        raise UserError(f"Expected KEY=VALUE, such as epochs=10, not {assignment!r}.")
    value = parse_yaml(text, f"The value of {key}")
    for name in reversed(names):
        value = {name: value}
    return value


def _check_shape(root: yaml.Node | None, source: str) -> None:
    """Aliases let a short file stand for a huge one, and PyYAML silently keeps the last of two equal keys."""
    pending = [(root, 0)]
    count = 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise UserError(f"{source} has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                    line = key.start_mark.line + 1
                    raise UserError(f"{source} has, on line {line}, a key that is repeated or is not a name.")
                seen.add(key.value)
                pending.append((value, depth + 1))
        elif isinstance(node, yaml.SequenceNode):
            pending.extend((item, depth + 1) for item in node.value)
