"""Safe YAML, in which a key may not have two values."""

from typing import Any

import yaml

from accel.config.clashes import without_clashes
from accel.config.excerpts import brief, first_line, shorten
from accel.config.limits import MAX_DIGITS
from accel.config.yaml_size import check_yaml_size


def parse(text: str) -> Any:
    """The value that YAML text holds. Raises ValueError if it is not valid."""
    try:
        check_yaml_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ValueError(f"{shorten(error.problem, 160)}{place}.{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(first_line(error)) from None


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, ValueError) and not isinstance(node, yaml.ScalarNode):
                raise  # a key that is given twice
            # PyYAML lets these out for text that does not fit its type, such as 2024-13-45 or `!!bool maybe`.
            what = brief(node.value) if isinstance(node, yaml.ScalarNode) else "the value"
            problem = f"{what} cannot be read as {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # which says what is wrong
        without_clashes(
            (key.value, self.construct_object(value, deep=True))
            for key, value in node.value
            if isinstance(key, yaml.ScalarNode) and key.value != "<<"
        )
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Reads digits as decimal. YAML 1.1 would read `seed: 042` as octal, and so as 34."""
        if node.value.count(":") > MAX_DIGITS:  # in base 60, which takes quadratic time
            raise OverflowError
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
