"""Reads YAML and `KEY=VALUE` assignments, within limits."""

from pathlib import Path
from typing import Any

import yaml

Settings = dict[str, Any]
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**18, 10_000, 20


def parse_yaml(text: bytes | str, source: str) -> Any:
    try:
        if not (fault := _shape_fault(yaml.compose(text, yaml.SafeLoader))):
            return yaml.safe_load(text)
    except RecursionError:
        raise ValueError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three from tagged values
        raise ValueError(f"{source} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    raise ValueError(f"{source} {fault}.")


def read_yaml(path: Path) -> Settings:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 1024} KiB, so it is not a recipe.")
    settings = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold `key: value` lines.")
    return settings


def parse_assignment(assignment: str) -> Settings:
    """`ams.weight=0.5` becomes {"ams": {"weight": 0.5}}."""
    key, equals, text = assignment.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names) or len(names) > MAX_DEPTH:
        raise ValueError(f"Expected KEY=VALUE, such as epochs=10, not {assignment!r}.")
    value = parse_yaml(text, f"The value of {key}")
    for name in reversed(names):
        value = {name: value}
    return value


def _shape_fault(root: yaml.Node | None) -> str | None:
    """Aliases let a short file stand for a huge one, and PyYAML silently keeps the last of two equal keys."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            return f"has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels"
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                    return f"has, on line {key.start_mark.line + 1}, a key that is repeated or is not a name"
                seen.add(key.value)
                pending.append((value, depth + 1))
        elif isinstance(node, yaml.SequenceNode):
            pending.extend((item, depth + 1) for item in node.value)
    return None
