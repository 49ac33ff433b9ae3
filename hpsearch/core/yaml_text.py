"""A YAML loader that keeps values as the text that was typed. PyYAML would read 0:30:00 as 1800, and 0.20 as 0.2."""

import re
from typing import Any, ClassVar

import yaml

_MOST_VALUES = 100_000  # after aliases are expanded
# Text in another code page decodes to these characters, which PyYAML rejects even in a comment. They are swapped for
# private-use characters during parsing.
_UNPRINTABLE = (*range(0x80, 0xA0), 0xFFFE, 0xFFFF)
_HIDE = {code: 0x10F000 + index for index, code in enumerate(_UNPRINTABLE)}
_RESTORE = {private: code for code, private in _HIDE.items()}


def parse_yaml(text: str) -> Any:
    if sum(map(text.count, ",\n")) > _MOST_VALUES or re.search(r"[\[{]{100}|(- ){100}", text):
        raise yaml.YAMLError(f"it is beyond the limits of {_MOST_VALUES:,} values and 100 levels")
    return yaml.load(text.translate(_HIDE), _TextLoader)


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_constructors: ClassVar = {"tag:yaml.org,2002:null": lambda loader, node: None}  # any other scalar is text

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values, self._checked = 0, set[yaml.Node]()

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        return str(node.value).translate(_RESTORE)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise yaml.YAMLError(f"it has more than {_MOST_VALUES:,} values")
        self.constructed_objects.pop(node, None)  # so that an alias is built, and counted, at each use
        return super().construct_object(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Rejects duplicate keys, of which PyYAML would silently keep the last."""
        if node not in self._checked:  # once `<<` is merged in, keys may repeat
            self._checked.add(node)
            names = set()
            for key, _ in node.value:
                if (name := str(key.value)) in names:
                    line = key.start_mark.line + 1
                    raise yaml.YAMLError(f"the key {name} is given twice, the second time on line {line}")
                names.add(name)
        super().flatten_mapping(node)
