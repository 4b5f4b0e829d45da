"""Works out a template's intrinsic functions and conditions, for one way in which it may be deployed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Callable

from agent.config.problems import Position
from agent.config.reader import Map, Seq
from agent.steps.options import is_null
from agent.tools.wiring.symbols import PARTITION, SYMBOL, is_known, shown, symbol
from agent.tools.wiring.text import Piece, Text, text_of_scalar
from agent.tools.wiring.values import Content, Value

_VARIABLE = re.compile(r"\$\{([^}]*)\}")
_DYNAMIC_REFERENCE = re.compile(r"\{\{resolve:([^}]*)\}\}")


class Resolver:
    """A comparison that cannot be decided takes the next of `choices`, or true once those are used up."""

    def __init__(self, top: Map, file_lines: Sequence[str], choices: Sequence[bool], *, uses_defaults: bool) -> None:
        self.top = top
        self.assumed: dict[object, bool] = {}  # These are the undecided comparisons, in the order in which they came.
        self.conditions: dict[str, bool] = {}
        self._file_lines = file_lines
        self._choices = choices
        self._uses_defaults = uses_defaults
        self._begun_conditions: set[str] = set()

    def resolve(self, written: object, position: Position) -> Value:
        if is_null(written):
            return self._value(None, position)
        if isinstance(written, str):
            return self._value(self._scalar(written, position), position)
        if isinstance(written, Seq):
            items = [self.resolve(item, written.positions[index]) for index, item in enumerate(written)]
            return self._value([item for item in items if not item.is_absent], position)

        assert isinstance(written, Map)
        function = _function_of(written)
        if not function:
            return self._value(written, position)
        result = self._call(function, written[function], written.positions[function])
        if result is None:
            return self._symbol(f"{function}-at-line-{position.line}.{position.column}", position)
        return result

    def holds(self, condition: str) -> bool:
        if condition in self.conditions:
            return self.conditions[condition]
        if condition in self._begun_conditions:
            # Its test has begun and not ended, so it is defined by itself.
            return self._assume(condition)

        self._begun_conditions.add(condition)
        self.conditions[condition] = self._test(section(self.top, "Conditions").get(condition), condition)
        return self.conditions[condition]

    def _call(self, function: str, argument: Any, position: Position) -> Value | None:
        """Return None if the result cannot be told."""
        functions: dict[str, Callable[[Any, Position], Value | None]] = {
            "Ref": self._ref,
            "Fn::Base64": self._base64,
            "Fn::FindInMap": self._find_in_map,
            "Fn::GetAtt": self._get_att,
            "Fn::If": self._if,
            "Fn::ImportValue": self._import_value,
            "Fn::Join": self._join,
            "Fn::Select": self._select,
            "Fn::Split": self._split,
            "Fn::Sub": self._sub,
        }
        if function not in functions:
            return None
        return functions[function](argument, position)

    def _ref(self, name: Any, position: Position) -> Value | None:
        if not isinstance(name, str):
            return None
        if name == "AWS::NoValue":
            return self._value(None, position)

        parameter = section(section(self.top, "Parameters"), name)
        default = parameter.get("Default")
        kind = str(parameter.get("Type"))
        # The default of such a parameter is only the name under which Parameter Store has the value.
        is_looked_up = kind.startswith("AWS::SSM::Parameter::Value")
        if not self._uses_defaults or not isinstance(default, str) or is_looked_up:
            return self._symbol(name, position)
        if "List" in kind:
            return self._value([self._plain(item.strip(), position) for item in default.split(",")], position)
        if _DYNAMIC_REFERENCE.search(default):
            return self._symbol(name, position)
        return self._plain(default, position)

    def _get_att(self, argument: Any, position: Position) -> Value | None:
        name = ".".join(self.resolve(argument, position).strings())
        resource, _, attribute = name.partition(".")
        is_bucket = section(section(self.top, "Resources"), resource).get("Type") == "AWS::S3::Bucket"
        if is_bucket and attribute == "Arn":
            # A role names a bucket by its ARN, and the userdata by its name. The two must be seen to agree.
            return self._plain(f"arn:{PARTITION}:s3:::{symbol(resource)}", position)
        return self._symbol(name, position)

    def _import_value(self, argument: Any, position: Position) -> Value:
        name = shown(self.resolve(argument, position).string)
        return self._symbol(f"Fn::ImportValue:{name}", position)

    def _base64(self, argument: Any, position: Position) -> Value:
        plain = self.resolve(argument, position).text
        encoded = symbol(f"Fn::Base64-at-line-{position.line}.{position.column}")
        # A wait handle is the same to the agent in base64, so a lone symbol stays itself.
        if SYMBOL.fullmatch(plain.string):
            encoded = plain.string
        return self._value(Text([Piece(encoded, position, before_base64=plain)]), position)

    def _if(self, arguments: Any, _position: Position) -> Value | None:
        if not _is_list_of(arguments, 3) or not isinstance(arguments[0], str):
            return None
        if self.holds(arguments[0]):
            return self._argument(arguments, 1)
        return self._argument(arguments, 2)

    def _join(self, arguments: Any, position: Position) -> Value | None:
        if not _is_list_of(arguments, 2):
            return None
        separator = self._argument(arguments, 0)
        items = self._argument(arguments, 1).content
        if not isinstance(items, list):
            return None

        pieces = [Piece("", position)]
        for index, item in enumerate(items):
            if index:
                pieces += separator.text.pieces
            pieces += item.text.pieces
        return self._value(_without_dynamic_references(Text(pieces)), position)

    def _split(self, arguments: Any, position: Position) -> Value | None:
        if not _is_list_of(arguments, 2):
            return None
        separator = self._argument(arguments, 0).string
        whole = self._argument(arguments, 1).string
        if not separator or not is_known(separator + whole):
            return None
        return self._value([self._plain(part, position) for part in whole.split(separator)], position)

    def _select(self, arguments: Any, _position: Position) -> Value | None:
        if not _is_list_of(arguments, 2):
            return None
        index = self._argument(arguments, 0).whole_number()
        items = self._argument(arguments, 1).content
        if index is None or not isinstance(items, list) or index >= len(items):
            return None
        return items[index]

    def _find_in_map(self, arguments: Any, _position: Position) -> Value | None:
        if not isinstance(arguments, Seq) or len(arguments) < 3:
            return None
        name, first_key, second_key = [self._argument(arguments, index).string for index in range(3)]
        row = section(section(section(self.top, "Mappings"), name), first_key)
        # A mapping can hold no function, and one that did could lead back here.
        if second_key not in row or _holds_mapping(row[second_key]):
            return None
        return self.resolve(row[second_key], row.positions[second_key])

    def _sub(self, argument: Any, position: Position) -> Value | None:
        variables = Map(position)
        if _is_list_of(argument, 2) and isinstance(argument[1], Map):
            variables = argument[1]
            position = argument.positions[0]
            argument = argument[0]
        if not isinstance(argument, str):
            return None

        def pieces_of_variable(name: str, where: Position) -> list[Piece]:
            if name.startswith("!"):
                return [Piece("${" + name[1:] + "}", where)]
            if name in variables:
                return self.resolve(variables[name], variables.positions[name]).text.pieces
            value = self._get_att(name, where) if "." in name else self._ref(name.strip(), where)
            assert value
            return [Piece(value.string, where)]

        pattern = text_of_scalar(argument, position, self._file_lines)
        filled = pattern.replaced(_VARIABLE, pieces_of_variable)
        return self._value(_without_dynamic_references(filled), position)

    def _test(self, written: Any, condition: str) -> bool:
        if not isinstance(written, Map) or len(written) != 1:
            return self._assume(condition)
        [(function, arguments)] = written.items()

        if function in ("Condition", "Fn::Condition") and isinstance(arguments, str):
            return self.holds(arguments)
        if function == "Fn::Not" and _is_list_of(arguments, 1):
            return not self._test(arguments[0], condition)
        if function == "Fn::And" and isinstance(arguments, Seq):
            return all(self._test(argument, condition) for argument in arguments)
        if function == "Fn::Or" and isinstance(arguments, Seq):
            return any(self._test(argument, condition) for argument in arguments)
        if function == "Fn::Equals" and _is_list_of(arguments, 2):
            return self._are_equal(self._argument(arguments, 0).string, self._argument(arguments, 1).string)
        return self._assume(written.position)

    def _are_equal(self, left: str, right: str) -> bool:
        if left == right:
            return True
        if is_known(left) and is_known(right):
            # YAML's True reaches CloudFormation as "true".
            return left.lower() == right.lower() and left.lower() in ("true", "false")
        return self._assume(frozenset([left, right]))

    def _assume(self, comparison: object) -> bool:
        if comparison not in self.assumed:
            index = len(self.assumed)
            self.assumed[comparison] = self._choices[index] if index < len(self._choices) else True
        return self.assumed[comparison]

    def _argument(self, arguments: Seq, index: int) -> Value:
        return self.resolve(arguments[index], arguments.positions[index])

    def _scalar(self, written: str, position: Position) -> Text:
        return _without_dynamic_references(text_of_scalar(written, position, self._file_lines))

    def _symbol(self, name: str, position: Position) -> Value:
        return self._plain(symbol(name or "?"), position)

    def _plain(self, text: str, position: Position) -> Value:
        return self._value(Text([Piece(text, position)]), position)

    def _value(self, content: Content, position: Position) -> Value:
        return Value(content, position, self.resolve)


def section(parent: Map, key: str) -> Map:
    """Return the mapping under that key as it is written, or an empty one."""
    written = parent.get(key)
    return written if isinstance(written, Map) else Map(parent.position)


def _function_of(mapping: Map) -> str:
    if len(mapping) != 1:
        return ""
    [key] = mapping
    return key if key == "Ref" or key.startswith("Fn::") else ""


def _is_list_of(written: object, length: int) -> bool:
    return isinstance(written, Seq) and len(written) == length


def _holds_mapping(written: object) -> bool:
    if isinstance(written, Seq):
        return any(_holds_mapping(item) for item in written)
    return isinstance(written, Map)


def _without_dynamic_references(text: Text) -> Text:
    def pieces_of_reference(name: str, where: Position) -> list[Piece]:
        return [Piece(symbol(f"resolve:{shown(name)}"), where)]

    return text.replaced(_DYNAMIC_REFERENCE, pieces_of_reference)
