"""What the tools' tables are made of. A table gives a rule to names, which spaces part and `*` may stand in."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from shardwise.config.text import shortened
from shardwise.importers.draft import Draft
from shardwise.importers.keys import OFF, Key, Keys

Rule = Callable[[Draft, Key], None]
Table = Mapping[str, Rule]


def apply(table: Table, draft: Draft, keys: Keys) -> None:
    """In the table's order, to the keys that nothing has read yet."""
    for patterns, rule in table.items():
        for pattern in patterns.split():
            keys.given(pattern.removesuffix(".*"))  # a heading with nothing under it
            for name in [name for name in keys if fnmatchcase(name, pattern)] if "*" in pattern else [pattern]:
                if (key := keys.given(name)) and not key.is_read:
                    rule(draft, key)


def to(setting: str) -> Rule:
    return lambda draft, key: draft.set(setting, key.text, key)


def under(mapping: str) -> Rule:
    """For the entries of a mapping, which keep their names."""
    return lambda draft, key: draft.set(f"{mapping}.{key.name.partition('.')[2]}", key.value, key)


def count_to(setting: str) -> Rule:
    return lambda draft, key: draft.set(setting, key.count, key)


def limit_to(setting: str) -> Rule:
    """For a count in which 0 or less means none."""
    return lambda draft, key: count_to(setting)(draft, key) if key.number > 0 else key.needless(OFF)


def when_on(setting: str, value: Any) -> Rule:
    return lambda draft, key: draft.set(setting, value, key) if key.is_on else key.needless(OFF)


def switch(setting: str, on: Any, off: Any) -> Rule:
    return lambda draft, key: draft.set(setting, on if key.is_on else off, key)


def choice(setting: str, choices: Mapping[str, str], otherwise: Rule) -> Rule:
    return by_value({word: sets(setting, ours) for word, ours in choices.items()}, otherwise)


def sets(setting: str, value: Any) -> Rule:
    return lambda draft, key: draft.set(setting, value, key)


def by_value(rules: Table, otherwise: Rule) -> Rule:
    by_word = {word: rule for words, rule in rules.items() for word in words.split()}
    return lambda draft, key: by_word.get(key.word, otherwise)(draft, key)


def unless_off(rule: Rule) -> Rule:
    return lambda draft, key: key.needless(OFF) if key.is_off else rule(draft, key)


def needless(reason: str) -> Rule:
    return lambda draft, key: key.needless(reason)


def unsupported(reason: str) -> Rule:
    """`{}` stands for the value."""
    return lambda draft, key: key.unsupported(reason.replace("{}", shortened(str(key.value))))


def lacking(reason: str) -> Rule:
    """For a feature that we lack, and that nobody misses while it is off."""
    return unless_off(unsupported(reason))


def refused(what: str, fix: str = "Take the key out to import the rest") -> Rule:
    """For another kind of training, which a recipe must not pass off as ours."""

    def refuse(draft: Draft, key: Key) -> None:
        asked = what.replace("{}", shortened(str(key.value)))
        raise key.error(f"asks for {asked}, which Shardwise does not do, so there is no recipe. {fix}.")

    return unless_off(refuse)
