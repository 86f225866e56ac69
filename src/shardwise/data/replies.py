"""What a model writes after a prompt, learned from the chat template by rendering it and from nothing else."""

import re

from shardwise.data.dialect import ANSWER, ASK
from shardwise.data.formats.messages import Message
from shardwise.data.rows import RowError
from shardwise.data.template import USE_PLAIN, Template
from shardwise.data.thoughts import Thoughts, header, split_reasoning
from shardwise.errors import UserError

_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")


def sample_conversation(template: Template) -> str:
    """Two turns as the template writes them. One that cannot do even that is refused here."""
    try:
        sample = template.render([ASK, ANSWER, ASK], prompt=True) + template.render([ASK, ANSWER])
    except RowError as error:
        raise UserError(f"Even for one question and answer, {error}") from None
    if sample.count(ASK["content"]) < 2 or ANSWER["content"] not in template.render([ASK, ANSWER]):
        raise UserError(f"The chat template leaves out the text of plain messages. Use another, such as {USE_PLAIN}")
    return sample


class Replies:
    def __init__(self, template: Template, added: re.Pattern[str], stops: set[str], eos: str | None) -> None:
        """`added` matches the tokenizer's special tokens, and `stops` are those known to end generation."""
        self.template, self._added, self.thoughts = template, added, Thoughts(template)
        tail = template.render([ASK, ANSWER]).rpartition(ANSWER["content"])[2]
        following = template.render([ASK, ANSWER, ASK], prompt=True).partition(ANSWER["content"])[2]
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
        prompt = self.template.render(history, tools, prompt=True)
        whole = self.template.render([*history, reply], tools)
        text = self._continuation(prompt, whole, reply).removesuffix(self._trailer)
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

    def _continuation(self, prompt: str, whole: str, reply: Message) -> str:
        reasoning, content = split_reasoning(reply)
        is_written = not reasoning or self.thoughts.is_written(reply)
        if is_written and whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes the prompt differently once the reply follows it, or it leaves the reasoning out.
        short, alone = self.template.render([ASK], prompt=True), self.template.render([ASK, reply])
        if is_written and alone.startswith(short) and self.thoughts.is_open(short) == self.thoughts.is_open(prompt):
            return alone[len(short) :]
        bare = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}
        alone = self.template.render([ASK, bare])
        return self.thoughts.before(alone[len(header(short, alone)) :], reasoning, prompt)

    def _opening_of_result(self, messages: list[Message], tools: list | None, whole: str) -> str:
        longer = self.template.render([*messages, {"role": "tool", "content": "RESULT-PROBE"}], tools)
        opening = self._added.match(longer[len(whole) :].lstrip()) if longer.startswith(whole) else None
        return opening[0] if opening else self.end
