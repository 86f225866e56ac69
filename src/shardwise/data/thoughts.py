"""How a model marks its reasoning, for the replies in which its chat template does not write that itself."""

import os
import re
from functools import cached_property
from typing import NamedTuple

from shardwise.data.arguments import argument_names
from shardwise.data.dialect import ANSWER, ASK, CALL, IN_TAGS, THOUGHT
from shardwise.data.formats.messages import Message
from shardwise.data.template import Template


class Delimiters(NamedTuple):
    opening: str
    closing: str


_TAGS = Delimiters("<think>\n", "\n</think>\n\n")


class Thoughts:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._written: dict[tuple[bool, bool], bool] = {}

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(
            tuple(delimiters.opening.strip() for delimiters in (_TAGS, self._delimiters) if delimiters)
        )

    def is_shut(self, prompt: str) -> bool:
        """With thinking off, a prompt ends with an empty thought, or with only its end."""
        bare, delimiters = prompt.rstrip(), self._delimiters
        if delimiters and self.is_open(bare.removesuffix(delimiters.closing.strip())) and not self.is_open(bare):
            return True
        return bare.endswith("</think>")

    def is_written(self, reply: Message) -> bool:
        """Whether the template writes the reasoning of a last reply such as this."""
        kind = is_apart, calls = "reasoning_content" in reply, "tool_calls" in reply
        if kind not in self._written:
            probe = (CALL if calls else ANSWER) | ({"reasoning_content": THOUGHT} if is_apart else IN_TAGS)
            self._written[kind] = THOUGHT in self._template.tried([ASK, probe])
        return self._written[kind]

    def before(self, text: str, reasoning: str, prompt: str) -> str:
        """What the model generates after `prompt`, given the `text` of its reply without the reasoning."""
        delimiters = self._delimiters
        if prompt.rstrip().endswith("<think>"):
            text = re.sub(r"\A\s*(<think>)?\s*(?=</think>)", "", text)
            newline = "\n" if prompt.endswith("\n") else ""
            return reasoning + newline + (text if text.startswith("</think>") else f"</think>{newline * 2}{text}")
        if delimiters and self.is_open(prompt):
            return (reasoning + delimiters.closing if reasoning else delimiters.closing.lstrip()) + text
        if delimiters and reasoning and not self.is_shut(prompt):
            return delimiters.opening + reasoning + delimiters.closing + text
        return text

    @property
    def ends(self) -> list[str]:
        """What may stand between the reasoning and the rest of a reply."""
        return [delimiters.closing.strip() for delimiters in (self._delimiters, _TAGS) if delimiters]

    @cached_property
    def switch(self) -> str | None:
        """The argument that turns thinking on, where it is off."""
        if not self.is_shut(self._template.tried([ASK], prompt=True)):
            return None
        for name in argument_names(self._template.source) or ():
            prompt = self._template.with_arguments({name: True}).tried([ASK], prompt=True)
            if prompt and not self.is_shut(prompt):
                return name
        return None

    @cached_property
    def _delimiters(self) -> Delimiters | None:
        """What the template puts around reasoning where it does write it, or the tags that it takes out of a reply."""
        prompt = self._template.tried([ASK], prompt=True)
        for reply in (ANSWER, CALL):
            bare = self._template.tried([ASK, reply])
            whole = self._template.tried([ASK, reply | {"reasoning_content": THOUGHT}])
            start = header(prompt, bare)
            rest = bare[len(start) :]
            if THOUGHT in whole and whole.startswith(start) and whole.endswith(rest):
                opening, _, closing = whole.removeprefix(start).removesuffix(rest).partition(THOUGHT)
                if opening.strip() and closing.strip():
                    return Delimiters(opening, closing)
        history = self._template.tried([ASK, IN_TAGS, ASK, ANSWER])
        return _TAGS if history and THOUGHT not in history else None


def header(prompt: str, whole: str) -> str:
    """The start that two renderings share, short of a token in which they differ."""
    return re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (not paths)


def split_reasoning(message: Message) -> tuple[str, str]:
    """A reply's reasoning, from its own field or from `<think>` tags, and the rest of its content."""
    thought, tag, rest = message["content"].partition("</think>")
    if tag and message["role"] == "assistant" and "reasoning_content" not in message:
        return thought.strip().removeprefix("<think>").strip(), rest.lstrip()
    return message.get("reasoning_content", "").strip(), message["content"]
