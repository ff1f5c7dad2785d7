"""Safe YAML in which keys are always text and may not repeat."""

from collections.abc import Hashable

import yaml

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_DEPTH, MAX_VALUES, quoted


class _Loader(yaml.SafeLoader):
    merged = 0

    def fetch_flow_collection_start(self, TokenClass: type[yaml.Token]) -> None:
        # The scanner takes quadratic time over a run of brackets, so this cannot wait for the result.
        if self.flow_level >= MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)
        inherited: dict[Hashable, object] = {}
        own: dict[Hashable, object] = {}
        for key_node, value_node in node.value:
            value = self.construct_object(value_node, deep=True)
            if key_node.tag == "tag:yaml.org,2002:merge":
                for base in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(base, dict):
                        raise SpecError(f"line {key_node.start_mark.line + 1}: '<<' merges only mappings")
                    inherited.update(base)
                    self.merged += len(base)
                    if self.merged > MAX_VALUES:
                        raise SpecError(f"the text holds more than {MAX_VALUES:,} values")
            elif (key := _key(key_node)) in own:
                raise SpecError(f"line {key_node.start_mark.line + 1}: the key {quoted(key)} appears twice")
            else:
                own[key] = value
        return {**inherited, **own}


def _key(node: yaml.Node) -> str | tuple[str, ...]:
    """The key as typed: YAML would read `on`, `no` and `010` as True, False and 8. A list is a nested key."""
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise SpecError(f"line {node.start_mark.line + 1}: a key must be text")
    return tuple(part.value for part in parts) if isinstance(node, yaml.SequenceNode) else str(node.value)


def load(data: bytes) -> object:
    try:
        return yaml.load(data, _Loader)
    except yaml.reader.ReaderError as error:
        raise SpecError(f"not UTF-8 or UTF-16 text ({error.reason} at {error.position})") from None
    except yaml.YAMLError as error:
        raise SpecError("not valid YAML: " + str(error).replace('in "<byte string>", ', "at ")) from None
    except (LookupError, AttributeError) as error:  # PyYAML's own, on a value that does not fit its !!tag
        raise SpecError(f"not valid YAML: a value does not fit its tag ({error})") from None


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes have escapes. Elsewhere PyYAML writes U+0085 as it is, and reads it as a space.
        style = None if data.replace("\n", "").isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(document: object, ensure_ascii: bool) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=2**31, allow_unicode=not ensure_ascii)
