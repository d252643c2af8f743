"""Constraints and affinities: how they are written, and what they match."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from stower.common.errors import StowerError
from stower.common.model.protocol import Node
from stower.common.model.values import Value
from stower.framework.core.model.patterns import from_glob, searcher

MOST_RULES, LONGEST_RULE = 32, 256
_KEY = re.compile(r"[a-zA-Z0-9_][a-zA-Z0-9_./-]*")
# A comma ends a rule, unless it is within a regular expression.
_NEXT = re.compile(r"[^=,]*=[=~ ]*/.*?/ *(?=,|$)|[^,]+")
_SWARM_MODE_KEYS = {"node.hostname": "node", "node.name": "node"}


class Rule(Value, frozen=True, cache_hash=True):
    key: str
    pattern: str  # This is a glob, or a regular expression between slashes.
    negated: bool = False
    soft: bool = False
    user: str = ""  # If set, an affinity is about this user's containers alone.

    def __str__(self) -> str:
        operator = "!=" if self.negated else "=="
        tilde = "~" if self.soft else ""
        return f"{self.key}{operator}{tilde}{self.pattern}"

    def finds(self, values: Iterable[str]) -> bool:
        """Say whether any of the values matches the pattern."""
        return _finder(self.pattern)(values)

    def in_labels(self, labels: Mapping[str, str]) -> list[str]:
        """Return the values that the labels give the rule's key, in any letter case."""
        if self.key in labels:
            return [labels[self.key]]
        return [value for key, value in labels.items() if key.lower() == self.key.lower()]

    def values_on(self, node: Node) -> list[str]:
        built_in = {"node": node.name, "site": node.site}.get(self.key.lower())
        return self.in_labels(node.labels) or ([built_in] if built_in else [])

    def admits(self, node: Node) -> bool:
        """Apply the rule as a constraint. A node that lacks the label differs from every value."""
        return self.finds(self.values_on(node)) != self.negated


@functools.lru_cache(256)
def _finder(pattern: str) -> Callable[[Iterable[str]], bool]:
    if _is_regex(pattern):
        search = searcher(pattern[1:-1])
    elif "*" in pattern or "?" in pattern:
        search = searcher(from_glob(pattern))
    else:
        words = frozenset(pattern.split("|"))
        return lambda values: not words.isdisjoint(values)
    return lambda values: any(map(search, values))


def _is_regex(pattern: str) -> bool:
    return len(pattern) > 1 and pattern[0] == pattern[-1] == "/"


def parse_rules(text: str) -> tuple[Rule, ...]:
    """Read rules that are separated by commas."""
    if len(text) > MOST_RULES * LONGEST_RULE:
        raise StowerError(f"the limit is {MOST_RULES} rules of {LONGEST_RULE} characters")
    if not (rules := tuple(map(parse_rule, _split(text)))):
        raise StowerError("it is empty; write KEY==VALUE or KEY!=VALUE")
    return rules


def _split(text: str) -> Iterator[str]:
    return (match[0] for match in _NEXT.finditer(text) if match[0].strip())


def parse_rule(text: str) -> Rule:
    if len(text) > LONGEST_RULE:
        raise StowerError(f"{text[:40]!r}... is longer than the limit of {LONGEST_RULE} characters")
    key, operator, value = _parts(text.strip())
    pattern = value.removeprefix("~").strip()
    if not _KEY.fullmatch(key):
        raise StowerError(f"{text!r} has no key of letters, digits, '_', '.', '/' and '-'")
    if not pattern:
        raise StowerError(f"{text!r} has no value; for any value, write '{key}{operator}*'")
    if not _is_regex(pattern) and ("==" in pattern or "!=" in pattern):
        raise StowerError(f"{text!r} holds two rules; separate them with a comma")
    key = _SWARM_MODE_KEYS.get(key, key.removeprefix("node.labels."))
    rule = Rule(key, pattern, negated=operator == "!=", soft=value.startswith("~"))
    try:
        rule.finds([""])
    except StowerError as error:
        raise StowerError(f"{text!r} is not a valid regular expression: {error}") from None
    return rule


def _parts(text: str) -> tuple[str, str, str]:
    if not (match := re.fullmatch(r"([^=!<>~:]*?)\s*([=!<>~:]+)\s*(.*)", text, re.DOTALL)):
        raise StowerError(f"{text!r} has no == or !=; did you mean '{text}==VALUE'?")
    key, operator, value = match.groups()
    if operator.removesuffix("~") in ("==", "!="):
        return key, operator[:2], operator[2:] + value
    if operator in ("<", ">", "<=", ">="):
        raise StowerError(f"{text!r}: only == and != compare; list the values, as in '{key}==a|b'")
    nearest = "!=" if "!" in operator or operator == "<>" else "=="
    if "~" in operator:
        nearest += "~"
    raise StowerError(f"{text!r} has no == or !=; did you mean {key + nearest + value!r}?")
