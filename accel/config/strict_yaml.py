"""Safe YAML, in which a key may not have two values."""

from typing import Any

import yaml

from accel.config.clashes import without_clashes


def parse(text: str) -> Any:
    """The value that YAML text holds. Raises ValueError if it is not valid."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ValueError(f"{error.problem}{place}.{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        without_clashes(
            (key.value, self.construct_object(value, deep=True))
            for key, value in node.value
            if isinstance(key, yaml.ScalarNode) and key.value != "<<"
        )
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Reads digits as decimal. YAML 1.1 would read `seed: 042` as octal, and so as 34."""
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
