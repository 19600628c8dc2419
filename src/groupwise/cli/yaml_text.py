"""YAML as people type it."""

import re
from typing import Any

import yaml

from groupwise.errors import GroupwiseError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := key_name(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e-6 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def key_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise GroupwiseError(f"{source}{line} is not valid YAML: {error.problem}.{advice}") from error
    except yaml.YAMLError as error:
        raise GroupwiseError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
