"""Tells whether a role's statements allow what `policy` asks for, where either may hold wildcards and symbols."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agent.tools.simulator.policy import matches_any
from agent.tools.wiring.symbols import SYMBOL, is_known
from agent.tools.wiring.values import Value

_TAKES_NO_RESOURCE = re.compile(r"(ec2|autoscaling|elasticloadbalancing):Describe\w+")
_TAG_KEY = re.compile(r"(?:aws|autoscaling):ResourceTag/(.+)", re.IGNORECASE)
# IAM fills in such a variable for each request. ${*} and its like are only escapes.
_POLICY_VARIABLE = re.compile(r"\$\{[^}*?$][^}]*\}")
_GROUP_ID = re.compile(r"(?<=^autoScalingGroup:)[^:]*(?=:autoScalingGroupName/)")
_ARN_FIELDS = 6


class Match(enum.IntEnum):
    """In this order, `min` is "and", and `max` is "or"."""

    NO = 0
    MAYBE = 1
    YES = 2

    @property
    def opposite(self) -> Match:
        return Match(Match.YES - self)


class Need(NamedTuple):
    action: str
    resource: str
    condition: Mapping[str, Any]  # This is the one that `policy` prints with it.
    tags: Mapping[str, str]  # The resource is known to have these.
    aliases: Mapping[str, str]  # Each of these symbols is another way to write that text.

    @property
    def takes_no_resource(self) -> bool:
        return bool(_TAKES_NO_RESOURCE.fullmatch(self.action))


def allows(statements: Sequence[Value], need: Need) -> Match:
    return _any_applies(statements, "Allow", need)


def denies(statements: Sequence[Value], need: Need) -> Match:
    return _any_applies(statements, "Deny", need)


def _any_applies(statements: Sequence[Value], effect: str, need: Need) -> Match:
    return _best(_applies(statement, effect, need) for statement in statements)


def _applies(statement: Value, effect: str, need: Need) -> Match:
    has_effect = _same(statement["Effect"].string, effect)
    if has_effect is Match.NO:
        return Match.NO

    has_action = _best(_covers(action.lower(), need.action.lower()) for action in _listed(statement, "Action"))
    if statement["Action"].is_absent:  # The statement has NotAction instead.
        has_action = has_action.opposite
    if has_action is Match.NO:
        return Match.NO

    has_resource = _best(_covers_resource(pattern, need) for pattern in _listed(statement, "Resource"))
    if statement["Resource"].is_absent:  # The statement has NotResource instead.
        has_resource = has_resource.opposite
    return min(has_effect, has_action, has_resource, _conditions_hold(statement["Condition"], need))


def _listed(statement: Value, key: str) -> list[str]:
    return statement[key].or_else(statement[f"Not{key}"]).strings()


def _covers_resource(pattern: str, need: Need) -> Match:
    if pattern == "*":
        return Match.YES
    if need.takes_no_resource:
        return Match.MAYBE if SYMBOL.fullmatch(pattern) else Match.NO

    for alias, text in need.aliases.items():
        pattern = pattern.replace(alias, text)
    return _covers(_without_place(pattern), _without_place(need.resource))


def _without_place(arn: str) -> str:
    """Drop the partition, the region and the account. The stack is taken to be deployed where its role says."""
    fields = arn.split(":", _ARN_FIELDS - 1)
    if fields[0] != "arn" or len(fields) < 3:
        return arn
    resource = fields[-1] if len(fields) == _ARN_FIELDS else "*"
    # A * for a group's random id would seem able to stand for any name as well.
    resource = _GROUP_ID.sub("ID", resource)
    return f"{fields[2]}:{resource}"


def _conditions_hold(conditions: Value, need: Need) -> Match:
    if conditions.is_absent:
        return Match.YES
    if not conditions.is_mapping:
        return Match.MAYBE

    results = [Match.YES]
    for operator in conditions.names():
        tests = conditions[operator]
        if not tests.is_mapping:
            results.append(Match.MAYBE)
        results += [_condition_holds(operator, key, tests[key].strings(), need) for key in tests.names()]
    return min(results)


def _condition_holds(operator: str, key: str, values: list[str], need: Need) -> Match:
    if key.lower() == "aws:securetransport" and operator == "Bool":
        return _best(_same(value.lower(), "true") for value in values)
    if operator not in ("StringEquals", "StringLike"):
        return Match.MAYBE
    if key.lower() == "aws:requestedregion":
        return Match.YES
    compare = _covers if operator == "StringLike" else _same

    printed = need.condition.get(operator, {}).get(key)
    tag = _TAG_KEY.fullmatch(key)
    if printed:
        wanted = printed if isinstance(printed, list) else [printed]
    elif tag and need.takes_no_resource:
        return Match.NO
    elif tag and tag[1] in need.tags:
        wanted = [need.tags[tag[1]]]
    else:
        # The stack may pass tags of its own to its resources.
        return Match.MAYBE
    return min(_best(compare(value, text) for value in values) for text in wanted)


def _same(left: str, right: str) -> Match:
    if left == right:
        return Match.YES
    return Match.MAYBE if _is_unknown(left) or _is_unknown(right) else Match.NO


def _is_unknown(text: str) -> bool:
    return not is_known(text) or bool(_POLICY_VARIABLE.search(text))


def _covers(pattern: str, wanted: str) -> Match:
    """`wanted` may have wildcards too. YES is for a pattern that matches all that it can stand for."""
    if matches_any([pattern], wanted):
        return Match.YES
    if _can_overlap(_with_unknowns_as_wildcards(pattern), _with_unknowns_as_wildcards(wanted)):
        return Match.MAYBE
    return Match.NO


def _with_unknowns_as_wildcards(text: str) -> str:
    return _POLICY_VARIABLE.sub("*", SYMBOL.sub("*", text))


def _can_overlap(left: str, right: str) -> bool:
    """Return whether any text matches both patterns."""
    # Each pair is an index into both patterns, up to which one text can match them both.
    reached = {(0, 0)}
    waiting = [(0, 0)]
    while waiting:
        in_left, in_right = waiting.pop()
        left_character = left[in_left : in_left + 1]
        right_character = right[in_right : in_right + 1]
        characters = (left_character, right_character)

        moves = []
        if "*" in characters:
            # A * either ends here, or takes the other pattern's character.
            moves = [(in_left + 1, in_right), (in_left, in_right + 1)]
        elif left_character == right_character or "?" in characters:
            moves = [(in_left + 1, in_right + 1)]
        for move in moves:
            is_inside = move[0] <= len(left) and move[1] <= len(right)
            if is_inside and move not in reached:
                reached.add(move)
                waiting.append(move)
    return (len(left), len(right)) in reached


def _best(matches: Iterable[Match]) -> Match:
    return max(matches, default=Match.NO)
