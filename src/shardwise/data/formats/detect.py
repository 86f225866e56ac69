"""Which of a row's columns hold what. Where that would be a guess, the answer is what to type."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardwise.data.formats import names
from shardwise.data.formats.messages import Conversation, is_conversation, is_only_a_message
from shardwise.data.formats.values import as_structure, as_yes_or_no, holds_text
from shardwise.data.formats.verdicts import VERDICTS, as_value
from shardwise.data.rows import RowError, excerpt

RAW_TEXT, READY_TOKENS = "raw text", "ready tokens"

# One of several replies, of which a guess could pick the worse.
_CANDIDATE = re.compile(r".*(_[a-z]|\d)|(.*_)?(bad|wrong|incorrect|rejected|negative|worse|loser|dispreferred)(_.*)?")

Setting = Callable[[str, str], str]


class Shape(NamedTuple):
    """The columns to read, by normalised name."""

    name: str
    messages: str | None = None
    prompt: tuple[str, ...] = ()
    response: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    is_pair: bool = False


def detect(fields: dict[str, Any], written: list[str]) -> Shape:
    """`written` has the columns as the file spells them."""
    spelled = {names.normalise(name): name for name in written}

    def setting(key: str, name: str) -> str:
        return shlex.quote(f"data.columns.{key}={spelled.get(name, name)}")

    if "input_ids" in fields:
        return Shape(READY_TOKENS)
    conversation = conversation_column(fields)
    # UltraFeedback has the better conversation once more, as `messages`.
    if (pair := preference_pair(fields)) and not (conversation and fields[conversation] == fields[pair[0]]):
        raise _pairs_under_sft(fields, pair, setting)
    if conversation:
        return Shape("ShareGPT" if conversation == "conversations" else "messages", messages=conversation)
    prompts = [name for name in names.PROMPT if name in fields]
    responses = [name for name in names.RESPONSE if name in fields]
    if prompts and responses:
        context = [name for name in names.CONTEXT if name in fields and name != prompts[0]]
        rivals = [name for name in prompts if name not in context][1:] + responses[1:]
        if any(holds_text(fields[name]) for name in rivals):
            asked = ",".join(spelled[name] for name in dict.fromkeys(prompts + context))
            raise RowError(
                f"several columns could be the prompt or the reply ({', '.join(prompts + responses)}). Choose, such as "
                f"{setting('prompt', asked)} {setting('response', responses[0])}; `a,b` joins two columns."
            )
        known = {("instruction", "output"): "Alpaca", ("instruction", "response"): "Dolly"}
        name = known.get((prompts[0], responses[0]), f"{prompts[0]}/{responses[0]}")
        return Shape(name, prompt=(prompts[0], *context), response=(responses[0],))
    if "text" not in fields and (pair := preference_pair(fields, names.OTHER_PAIRS)):
        raise _pairs_under_sft(fields, pair, setting)
    if is_only_a_message(fields):
        raise RowError('the row is one message. Put each whole conversation in a row, as {"messages": [...]}.')
    others = [name for name in spelled if name != "text" and not names.IDENTIFIER.fullmatch(name)]
    if "text" not in fields:
        raise RowError(_unknown_shape(fields, spelled, others, setting))
    beside = [name for name in others if name in fields and not names.ABOUT_A_DOCUMENT.fullmatch(name)]
    if not beside:
        return Shape(RAW_TEXT, text=("text",))
    prompt, response = (prompts[0], "text") if prompts else ("text", next(iter(responses + beside)))
    fix = f"To answer {prompt} with {response}, set {setting('prompt', prompt)} {setting('response', response)}."
    if not any(isinstance(fields[name], bool) or as_value(fields[name]) in VERDICTS for name in beside):
        fix += f" To learn the text alone, set {setting('text', 'text')}."
    elif not prompts:
        fix += " To learn the text of the good rows alone, name the column that marks them in data.columns.label."
    raise RowError(
        f"the column text stands beside {', '.join(spelled[name] for name in beside)}, so what to learn is not "
        f"clear. {fix}"
    )


def conversation_column(fields: dict[str, Any]) -> str | None:
    return next((name for name in names.CONVERSATION if _is_conversation(fields.get(name), name)), None)


def preference_pair(
    fields: dict[str, Any], known: Iterable[tuple[str, str]] = names.PREFERENCE
) -> tuple[str, str] | None:
    """The columns of the better and the worse reply. A yes or a no under such a name marks the row's own reply."""
    pair = next((pair for pair in known if all(name in fields for name in pair)), None)
    if pair and as_yes_or_no(fields[pair[0]]) is not None and fields.keys() & {*names.CONVERSATION, *names.RESPONSE}:
        return None
    return pair


def _unknown_shape(fields: dict[str, Any], spelled: dict[str, str], others: list[str], setting: Setting) -> str:
    written = list(spelled.values())
    found = f"the columns {', '.join(excerpt(name, 40) for name in written[:20]) or '(none)'} are no known shape."
    prompts, responses = ([name for name in usual if name in fields] for usual in (names.PROMPT, names.RESPONSE))
    if empty := [name for name in spelled if name not in fields and name in names.KNOWN_COLUMNS]:
        return f"{spelled[empty[0]]} is null. Fill it in, or remove the row."
    unnamed = f"{found} Name the columns to learn in data.columns: prompt and response, messages, or text."
    if any(map(_CANDIDATE.fullmatch, filter(lambda name: holds_text(fields.get(name)), others))) and len(others) > 2:
        return unnamed
    if not prompts and not responses:
        talks = [path for name in others if (path := _conversation_in(fields.get(name), spelled[name]))]
        if len(talks) == 1:
            return f"{found} Name the one to learn: {setting('messages', talks[0])}."
        if len(others) < 2:
            is_text = others and isinstance(fields.get(others[0]), str)
            return f"{found} Name the one to learn: {setting('text', others[0])}." if is_text else unnamed
        if any(len(name.split()) > 3 or name[-1:] in "?.!" for name in written if name):
            numbered = "data.columns.prompt=1 data.columns.response=2"
            return f"{found} The file seems to have no header. Add one, or number the columns: {numbered}."
    rest = [name for name in others if name in fields and name not in (*prompts, *responses, *names.SYSTEM)]
    rest.sort(key=lambda name: (bool(names.ABOUT_A_DOCUMENT.fullmatch(name)), not holds_text(fields[name])))
    prompt = next(iter(prompts + _like(rest, names.PROMPT) + [n for n in rest if not _like([n], names.RESPONSE)]), None)
    rest = [name for name in rest if name != prompt]
    response = next(iter(responses + _like(rest, names.RESPONSE) + rest), None)
    if prompt is None or response is None:
        return f"{found} It has no {'reply' if prompt else 'prompt'}. Add one, or remove the row."
    return (
        f"{found} Name them, such as {setting('prompt', prompt)} {setting('response', response)}. "
        "If this is a table with no header, give the columns' numbers instead, from 1."
    )


def _like(columns: list[str], usual: tuple[str, ...]) -> list[str]:
    return [name for name in columns if any(word.removesuffix("s") in usual for word in name.split("_"))]


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _is_conversation(value: Any, name: str) -> bool:
    """Only Gemini's `contents` holds messages; anyone else's is something else."""
    return _is_list(value) and (name != "contents" or is_conversation(value))


def _conversation_in(value: Any, name: str) -> str | None:
    if isinstance(value, dict):
        return next((f"{name}.{key}" for key, inner in value.items() if is_conversation(inner)), None)
    return name if is_conversation(value) else None


def _pairs_under_sft(fields: dict[str, Any], pair: tuple[str, str], setting: Setting) -> RowError:
    alone = f" To train on the better ones alone, set {_preference_fix(fields, pair[0], setting)}."
    return RowError(
        f"these are preference pairs ({', '.join(pair)}), and objective=sft learns single replies. "
        f"Set objective=dpo to learn from both sides.{alone if pair in names.PREFERENCE else ''}"
    )


def _preference_fix(fields: dict[str, Any], better: str, setting: Setting) -> str:
    reply = fields[better]
    prompt = next((name for name in (*names.CONVERSATION, *names.PROMPT) if name in fields), None)
    if prompt is None or begins_with_a_prompt(reply):
        return setting("messages" if _is_list(reply) else "text", better)
    if isinstance(fields[prompt], dict) and "messages" in fields[prompt]:
        prompt += ".messages"
    elif prompt in names.PROMPT:
        prompt = ",".join(dict.fromkeys([prompt, *(name for name in names.CONTEXT if name in fields)]))
    return f"{setting('prompt', prompt)} {setting('response', better)}"


def begins_with_a_prompt(reply: Any) -> bool:
    """Whether it is a whole conversation."""
    if not is_conversation(reply):
        return False
    first = Conversation()
    first.extend(as_structure(reply, "it")[:1], set(), weighted=False)
    return first.messages[0]["role"] in ("system", "user")
