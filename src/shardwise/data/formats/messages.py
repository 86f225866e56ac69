"""Messages in any common dialect become the one form that chat templates read."""

import copy
import hashlib
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.formats import media, names
from shardwise.data.formats.parts import Parts, holds_results, read_parts, result_text
from shardwise.data.formats.tools import Call, Tool, read_calls, split_calls
from shardwise.data.formats.values import as_structure, as_text, as_yes_or_no, by_name, holds_text, plain
from shardwise.data.formats.verdicts import as_value
from shardwise.data.rows import MAX_MESSAGES, RowError, excerpt

Message = dict[str, Any]

_ROLE_KEYS = ("role", "from", "generator")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_CALL_KEYS = ("tool_calls", "function_call")
_READ_KEYS = frozenset((*_ROLE_KEYS, *names.REASONING, *_CALL_KEYS, "tool_call_id", "name", "id"))
_WEIGHT_KEYS = (*names.WEIGHT, "masked")
_SPEAKERS = dict.fromkeys(names.PROMPT, "user") | dict.fromkeys(names.RESPONSE, "assistant") | names.ROLES


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    untrained: set[int] = field(default_factory=set)  # the replies that are context only
    tools: list[Tool] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    aside: frozenset[str] = frozenset()  # keys that are not read, whatever they usually mean
    unread: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # a message's other keys, and its parts'

    def say(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})

    def extend(self, entries: Any, notes: set[str], weighted: bool) -> None:
        if not isinstance(entries, list):
            raise RowError(f'a conversation must be a list of {{"role", "content"}}, not {excerpt(plain(entries))}.')
        start = len(self.messages)
        for number, entry in enumerate(entries, 1):
            try:
                for fields in _as_messages(as_structure(entry, "it")):
                    self._add(fields, len(self.messages) > start, notes, weighted)
            except RowError as error:
                raise RowError(f"message {number}: {error}") from None
            if (count := len(self.messages) + len(entries) - number) > MAX_MESSAGES:
                raise RowError(f"{count:,} messages are more than the limit of {MAX_MESSAGES:,}. Split the row.")

    def shift(self, by: int) -> None:
        """After messages were added at the start, or taken from it."""
        self.untrained = {index + by if index + by >= 0 else index for index in self.untrained}
        self.unread = {index + by: keys for index, keys in self.unread.items() if index + by >= 0}

    def _add(self, fields: dict[str, Any], may_join: bool, notes: set[str], weighted: bool) -> None:
        role = _role(fields)
        content_key = next((key for key in _CONTENT_KEYS if key in fields), None)
        read = {key: value for key, value in fields.items() if key not in self.aside} if self.aside else fields
        parts = _content(role, fields.get(content_key or ""), read)
        others = {
            key: v for key, v in fields.items() if key != content_key and (key not in read or key not in _READ_KEYS)
        }
        media.check_keys({key: value for key, value in others.items() if key in read})
        unread = [keys for keys in (others, *parts.beside) if keys]
        weight = self._weight(role, others, parts.beside) if weighted and unread else None
        for key, value in others.items():
            if key in read and key not in _WEIGHT_KEYS and holds_text(value):
                notes.add(f"the message key {key!r} is not trained on. Move its text into the content if it should be.")
        if role not in ("assistant", "call") and weight == 1:
            notes.add("weight 1 on a message that is no reply has no effect. data.train_on=all trains every token.")
        if (parts.calls and role not in ("assistant", "call")) or (parts.results and role in ("assistant", "call")):
            raise RowError("only a reply can call a tool, and a result is no part of a reply. Mend the roles.")

        self.messages += parts.results
        if parts.results and not parts.text.strip():
            return
        message: Message = {"role": "assistant" if role == "call" else role, "content": parts.text}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = parts.calls
        message |= {key: as_text(read[key], key) for key in ("name", "tool_call_id") if key in read}
        if may_join and _continues(self.messages[-1], message, role):
            self._join(message, weight)
        else:
            self.messages.append(message)
        if message["role"] == "assistant" and weight == 0:
            self.untrained.add(len(self.messages) - 1)
        if unread:
            unread = [
                {key: v for key, v in keys.items() if key in self.aside or key not in _WEIGHT_KEYS} for keys in unread
            ]
            self.unread.setdefault(len(self.messages) - 1, []).extend(unread)

    def _weight(self, role: str, own: dict[str, Any], of_parts: list[dict[str, Any]]) -> int | None:
        numbers = [as_value(keys[key]) for keys in of_parts for key in _WEIGHT_KEYS if key in keys.keys() - self.aside]
        if role == "assistant" and len({number > 0 for number in numbers if isinstance(number, float)}) > 1:
            raise _mixed_weights()  # first, since no test of the weights would leave this reply to train on
        weight, *parts = (
            read_weight({key: value for key, value in keys.items() if key not in self.aside})
            for keys in (own, *of_parts)
        )
        weights = {weight if part is None or weight == 0 else part for part in parts}
        if role == "assistant" and 0 in weights and len(weights) > 1:
            raise _mixed_weights()
        return 0 if 0 in weights else 1 if 1 in weights else weight

    def _join(self, message: Message, weight: int | None) -> None:
        reply = self.messages[-1]
        if (weight == 0) != (len(self.messages) - 1 in self.untrained):
            raise _mixed_weights()
        reply["tool_calls"] = reply.get("tool_calls", []) + message["tool_calls"]
        for key in ("content", "reasoning_content"):
            if message.get(key):
                reply[key] = "\n".join(filter(None, (reply.get(key), message[key])))


def with_short_call_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates want an id of nine characters on each call and result. Ids only pair the two."""
    changed = copy.deepcopy(conversation)
    unanswered: list[Call] = []

    def short(name: Any) -> str:
        return hashlib.sha256(ascii(name).encode()).hexdigest()[:9]

    for index, message in enumerate(changed.messages):
        if "tool_calls" in message:
            for number, call in enumerate(message["tool_calls"]):
                call["id"] = short(call.get("id") or (index, number, call["function"]))
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered and not message.get("tool_call_id"):
            named = (at for at, call in enumerate(unanswered) if call["function"]["name"] == message.get("name"))
            message["tool_call_id"] = unanswered.pop(next(named, 0))["id"]
        elif message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))
    return changed


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(names.normalise(str(key)) in _ROLE_KEYS for key in value)


def is_only_a_message(value: dict[str, Any]) -> bool:
    """As against a row that has a column called `role` or `from`."""
    keys = {names.normalise(str(key)) for key in value}
    return is_message(value) and is_conversation([value]) and keys.isdisjoint(names.KNOWN_COLUMNS - {"text", "label"})


def is_conversation(value: Any) -> bool:
    try:
        entries = as_structure(value, "it")
        return isinstance(entries, list) and all(_role(fields) for fields in _as_messages(entries[0]))
    except (RowError, IndexError):
        return False


def read_weight(fields: dict[str, Any]) -> int | None:
    """Any key that says no decides."""
    weights = []
    for key in _WEIGHT_KEYS:
        if key in fields and fields[key] != "":
            if (says_yes := as_yes_or_no(fields[key])) is None:
                fix = "Change the weights to 0 and 1"
                if key != "masked" and isinstance(as_value(fields[key]), float):
                    fix += f", or set 'data.columns.label={key}>0' to train in full on every reply above 0"
                    fix += ", or name a row's column in data.columns.weight to weigh by it"
                raise RowError(f"{key} is {excerpt(fields[key])}, but a reply is either trained (1) or not (0). {fix}.")
            weights.append(int(says_yes != (key == "masked")))
    return min(weights, default=None)


def _as_messages(entry: Any) -> list[dict[str, Any]]:
    """A message, or a whole exchange: `{"human": ..., "assistant": ...}` or a list of the two."""
    if isinstance(entry, list) and len(entry) == 2 and not any(isinstance(text, dict | list) for text in entry):
        entry = {"user": entry[0], "assistant": entry[1]}
    if not isinstance(entry, dict):
        raise RowError(f'expected {{"role": ..., "content": ...}}, not {excerpt(plain(entry))}.')
    fields = by_name(entry)
    if any(key in fields for key in _ROLE_KEYS):
        return [fields]
    keys = {_SPEAKERS[key]: key for key in fields if key in _SPEAKERS}
    if keys.keys() - {"system"} != {"user", "assistant"} or len(keys) < len(fields.keys() & _SPEAKERS):
        return [fields]
    roles = [role for role in ("system", "user", "assistant") if role != "system" or fields.get(keys.get(role, ""))]
    *asked, reply = ({"role": role, "content": fields[keys[role]]} for role in roles)
    return [*asked, {key: value for key, value in fields.items() if key not in _SPEAKERS} | reply]


def _role(fields: dict[str, Any]) -> str:
    written = next((fields[key] for key in _ROLE_KEYS if key in fields), None)
    role = names.ROLES.get(names.normalise(written)) if isinstance(written, str) else None
    if role is None:
        found = f"the role {excerpt(written)} is unknown" if written else f"it has no role, only {', '.join(fields)}"
        raise RowError(f"{found}. Use system, user, assistant or tool.")
    return role


def _content(role: str, content: Any, fields: dict[str, Any]) -> Parts:
    calls = next((read_calls(fields[key]) for key in _CALL_KEYS if fields.get(key)), [])
    reasoning = next((as_text(fields[key], key) for key in names.REASONING if fields.get(key)), "")
    if role == "call":
        thought, text, written = split_calls(content)
        parts = Parts(text, thought, written)
    elif content is None and (calls or reasoning):
        parts = Parts()
    elif role == "tool" and not holds_results(content):
        parts = Parts(result_text(content))
    else:
        parts = read_parts(content) if isinstance(content, list | dict) else Parts(as_text(content, "its content"))
    parts.reasoning, parts.calls = reasoning + parts.reasoning, calls or parts.calls
    return parts


def _continues(last: Message, message: Message, role: str) -> bool:
    """Calls that a model makes at once are one reply, though some formats give each a message of its own."""
    return last["role"] == "assistant" and "tool_calls" in message and (role == "call" or "tool_calls" in last)


def _mixed_weights() -> RowError:
    return RowError("its parts differ in weight, but a reply is trained whole or not at all. Give them one weight.")
