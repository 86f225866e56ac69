"""What a model writes after a prompt, learned from the chat template by rendering it and from nothing else."""

import os
import re

from shardwise.data.formats.messages import Message
from shardwise.data.rows import RowError
from shardwise.data.template import USE_PLAIN, Template
from shardwise.errors import UserError

_ASK = {"role": "user", "content": "ASK-PROBE"}
_ANSWER = {"role": "assistant", "content": "ANSWER-PROBE"}
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")


def sample_conversation(template: Template) -> str:
    """Two turns as the template writes them. One that cannot do even that is refused here."""
    try:
        sample = template.render([_ASK, _ANSWER, _ASK], prompt=True) + template.render([_ASK, _ANSWER])
    except RowError as error:
        raise UserError(f"Even for one question and answer, {error}") from None
    if sample.count(_ASK["content"]) < 2 or _ANSWER["content"] not in template.render([_ASK, _ANSWER]):
        raise UserError(f"The chat template leaves out the text of plain messages. Use another, such as {USE_PLAIN}")
    return sample


class Replies:
    def __init__(self, template: Template, added: re.Pattern[str], stops: set[str], eos: str | None) -> None:
        """`added` matches the tokenizer's special tokens, and `stops` are those known to end generation."""
        self._template, self._added = template, added
        tail = template.render([_ASK, _ANSWER]).rpartition(_ANSWER["content"])[2]
        following = template.render([_ASK, _ANSWER, _ASK], prompt=True).partition(_ANSWER["content"])[2]
        self.ends_itself = True
        self._ended_by_next_role = False
        self._suffix = ""
        if closing := self._closing_token(tail, following, stops):
            self.end, self._trailer = closing[0], tail[closing.end() :]
        elif not tail.strip() and (opening := added.match(following.lstrip())):
            self.end = self._suffix = opening[0]
            self._trailer, self._ended_by_next_role = tail, True
        elif eos:
            marker = _MARKER.match(tail)
            self.end = self._suffix = eos
            self._trailer, self.ends_itself = tail[marker.end() if marker else len(tail.rstrip()) :], False
        else:
            raise UserError(
                "Neither the chat template nor the tokenizer has a token to end a reply. Set its eos_token."
            )

    def turn(self, history: list[Message], reply: Message, tools: list | None) -> tuple[str, str]:
        """The prompt that inference renders, and the reply as it continues that prompt, with its end token."""
        prompt = self._template.render(history, tools, prompt=True)
        whole = self._template.render([*history, reply], tools)
        text = whole[len(prompt) :] if whole.startswith(prompt) else self._out_of_context(reply)
        text = text.removesuffix(self._trailer)
        if "tool_calls" not in reply:
            return prompt, text + self._suffix
        if self._ended_by_next_role:
            return prompt, text + self._opening_of_result([*history, reply], tools, whole)
        text = text.rstrip()
        closed = self.ends_itself and any(match.end() == len(text) for match in self._added.finditer(text))
        return prompt, text if closed else text + self.end

    def _closing_token(self, tail: str, following: str, stops: set[str]) -> re.Match[str] | None:
        """The first special token after a reply, or a known stop token that follows it directly in every turn."""
        first = match = self._added.search(tail)
        while match and match[0] not in stops:
            match = self._added.match(tail, match.end())
        return match if match and following.startswith(tail[: match.end()]) else first

    def _out_of_context(self, reply: Message) -> str:
        """For a template that writes the prompt differently once the reply follows it."""
        prompt, whole = self._template.render([_ASK], prompt=True), self._template.render([_ASK, reply])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        reasoning, content = split_reasoning(reply)
        bare = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}
        whole = self._template.render([_ASK, bare])
        header = re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (not paths)
        text = whole[len(header) :]
        if not _OPEN_THOUGHT.search(prompt):
            return text
        # The prompt has opened a thought, which the reply must close before it answers.
        text = re.sub(r"\A\s*(<think>)?\s*(?=</think>)", "", text)
        newline = "\n" if prompt.endswith("\n") else ""
        return reasoning + (newline + text if text.startswith("</think>") else f"{newline}</think>{newline * 2}{text}")

    def _opening_of_result(self, messages: list[Message], tools: list | None, whole: str) -> str:
        longer = self._template.render([*messages, {"role": "tool", "content": "RESULT-PROBE"}], tools)
        opening = self._added.match(longer[len(whole) :].lstrip()) if longer.startswith(whole) else None
        return opening[0] if opening else self.end


def split_reasoning(message: Message) -> tuple[str, str]:
    """A reply's reasoning, from its own field or from `<think>` tags, and the rest of its content."""
    thought, tag, rest = message["content"].partition("</think>")
    if tag and message["role"] == "assistant" and "reasoning_content" not in message:
        return thought.strip().removeprefix("<think>").strip(), rest.lstrip()
    return message.get("reasoning_content", "").strip(), message["content"]
