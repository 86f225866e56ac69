"""Conversations and raw text become tokens and labels.

Each trained reply follows exactly the prompt that inference would render, and its labels are the reply and its end
token. A turn whose prompt continues the sequence so far is added to it; any other turn starts a new sequence.
"""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwise.config.schema.data import Data
from shardwise.data.formats.messages import Conversation, Message, with_short_call_ids
from shardwise.data.omissions import check_calls, check_prompt, check_reply
from shardwise.data.packing import common_prefix
from shardwise.data.replies import Replies, sample_conversation
from shardwise.data.rows import RowError, TextBlock
from shardwise.data.store import NO_LABEL, Example, TokenSequence
from shardwise.data.template import SYSTEM_INTO_USER, Template, stable_template
from shardwise.data.thoughts import split_reasoning
from shardwise.data.tokenizer import Encoder, any_of

# Each turn is rendered with all that came before it, so the work grows with the square of their number.
MAX_SEQUENCES = 500
_MANY_TURNS = 100
_TRIAL_TURNS = 10
_KEPT_ARGUMENT_SETS = 64


class NothingToTrain(Exception):
    """Why a row is passed over."""


class ChatLabeller:
    def __init__(self, tokenizer: Any, data: Data, stop_ids: list[int]) -> None:
        self._data, self._train_on = data, data.train_on
        self._is_plain = not tokenizer.chat_template
        self._template = Template(tokenizer, stable_template(tokenizer, data.template_args))
        self._encoder = Encoder(tokenizer, sample := sample_conversation(self._template))
        stops = {tokenizer.eos_token, *(t.content for i, t in tokenizer.added_tokens_decoder.items() if i in stop_ids)}
        self._replies_of = partial(Replies, added=self._encoder.added, stops=stops, eos=tokenizer.eos_token)
        self._replies = self._replies_of(self._template)
        self._by_arguments: dict[str, Replies] = {}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._control = any_of(special & {*self._encoder.added.findall(sample), tokenizer.eos_token})
        self.end = self._replies.end
        self.met_too_many_turns = False
        self.end_ids: set[int] = set()

    def label(self, conversation: Conversation, notes: set[str]) -> Example:
        try:
            return self._label(conversation, notes)
        except RowError:
            if not any("tool_calls" in message for message in conversation.messages):
                raise
        notes.add("the chat template refuses these tool call ids, so they are replaced with ids of nine characters.")
        return self._label(with_short_call_ids(conversation), notes)

    def _label(self, conversation: Conversation, notes: set[str]) -> Example:
        replies = self._replies_for(conversation.template_arguments, notes)
        template = replies.template
        conversation = template.tidied(conversation)
        messages = list(map(self._without_end, conversation.messages))
        conversation = replace(conversation, messages=messages)
        trained = self._trained_replies(conversation, notes)
        sequences = self._sequences(conversation, trained, replies, notes)
        shown = messages if self._train_on == "all" else messages[: trained[-1] + 1]
        check_calls(shown, conversation.tools, template.dialect, notes)
        ends_trained = trained[-1:] == [len(messages) - 1]
        if self._train_on == "all":
            if not ends_trained:
                text = template.render(messages, conversation.tools)
                check_prompt(messages, conversation.tools, text, notes)
                sequences = [(self._encoder.encode(text), [])]
            sequences = [(tokens, tokens) for tokens, _ in sequences]
        elif not ends_trained:
            notes.add("the messages after the last trained reply are left out, as nothing is learned from them.")
        self._note_surprises(messages, notes)
        return [_sequence(tokens, labels) for tokens, labels in sequences]

    def _replies_for(self, arguments: dict[str, Any], notes: set[str]) -> Replies:
        """Rows mostly repeat a few sets of arguments, and the template is probed once for each."""
        if not arguments:
            return self._replies
        for name in arguments:
            if name not in self._template.source:
                notes.add(f"the chat template has no argument {name!r}, which the row gives it.")
        if (key := json.dumps(arguments)) not in self._by_arguments:
            if len(self._by_arguments) == _KEPT_ARGUMENT_SETS:
                self._by_arguments.clear()
            self._by_arguments[key] = self._replies_of(self._template.with_arguments(arguments))
        return self._by_arguments[key]

    def _sequences(
        self, conversation: Conversation, trained: list[int], replies: Replies, notes: set[str]
    ) -> list[tuple[list[int], list[int]]]:
        messages, tools, limit = conversation.messages, conversation.tools, self._data.max_length
        # A long conversation is not rendered turn by turn past the point where it will be dropped or cut.
        is_too_long = False
        if len(trained) > _MANY_TURNS:
            last_prompt, _ = replies.turn(messages[: trained[-1]], messages[trained[-1]], tools)
            is_too_long = len(self._encoder.encode(last_prompt)) >= limit
        sequences: list[tuple[list[int], list[int]]] = []
        seen, is_past_limit = 0, False
        for turn, index in enumerate(trained, 1):
            if is_past_limit and index != trained[-1]:
                continue
            prompt, reply = replies.turn(messages[:index], messages[index], tools)
            check_prompt(messages[seen:index], None if seen else tools, prompt, notes)
            check_reply(messages[index], reply, notes, replies.thoughts)
            before, after = self._encoder.prompt_and_reply(prompt, reply)
            self.end_ids.add(after[-1])
            labels = sequences.pop()[1] if sequences and _continues(sequences[-1][0], before) else []
            sequences.append((before + after, labels + [NO_LABEL] * (len(before) - len(labels)) + after))
            will_exceed = len(sequences) == turn == _TRIAL_TURNS and len(trained) > MAX_SEQUENCES
            self.met_too_many_turns |= will_exceed
            if len(sequences) > MAX_SEQUENCES or (will_exceed and not is_too_long):
                raise RowError(
                    f"this chat template needs a sequence for each of the row's {len(trained):,} replies, which is "
                    f"more than the limit of {MAX_SEQUENCES}. Split the row."
                )
            if is_too_long and turn >= _TRIAL_TURNS:
                # A prompt can shrink when a user speaks, as templates then drop reasoning, but not below the last such.
                is_cut = len(before) >= limit and messages[index - 1]["role"] == "user"
                is_past_limit = is_cut or self._data.overflow != "truncate"
            seen = index + 1
        return sequences

    def _without_end(self, message: Message) -> Message:
        """A reply that spells out its end token gets no second one."""
        if message["role"] == "assistant" and (content := message["content"].rstrip()).endswith(self.end):
            return message | {"content": content.removesuffix(self.end)}
        return message

    def _trained_replies(self, conversation: Conversation, notes: set[str]) -> list[int]:
        messages = conversation.messages
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if self._train_on == "all":
            if conversation.untrained.intersection(replies):
                raise RowError(
                    "data.train_on asks for every token, but this row marks a reply as not trained. "
                    "Set data.train_on=replies."
                )
            if not any(map(_says_something, messages)):
                raise NothingToTrain("it is empty")
            return [index for index in replies[-1:] if index and index == len(messages) - 1]
        wanted = [index for index in replies if index not in conversation.untrained]
        if not wanted:
            raise NothingToTrain("every reply has weight 0, or is marked as bad" if replies else "it has no reply")
        wanted = wanted[-1:] if self._train_on == "last_reply" else wanted
        asked = next((i for i, m in enumerate(messages) if m["role"] != "assistant" and _says_something(m)), wanted[-1])
        trained = [index for index in wanted if index > asked and _says_something(messages[index])]
        if not trained:
            raise NothingToTrain("the reply is empty" if wanted[-1] > asked else "the prompt is empty")
        if len(trained) < len(wanted):
            notes.add("a reply that is empty, or that comes before any prompt, is not trained.")
        return trained

    def _note_surprises(self, messages: list[Message], notes: set[str]) -> None:
        if self._is_plain:
            notes.add("the model has no chat template, so a plain one is used, and saved with the trained model.")
        if not self._replies.ends_itself:
            notes.add(f"the chat template ends replies with no special token, so {self._replies.end} is added.")
        if messages[0]["role"] == "system" and SYSTEM_INTO_USER in self._template.source:
            notes.add(
                "the chat template takes no system prompt, so it goes at the start of the first user message. "
                "The template saved with the trained model does the same."
            )
        for message in messages:
            if found := self._control.search(" ".join(split_reasoning(message))):
                notes.add(f"a message holds the text {found[0]}, which the model reads as that special token.")


class TextLabeller:
    def __init__(self, tokenizer: Any, data: Data, end_ids: list[int]) -> None:
        """`end_ids` are the tokens besides EOS that end generation."""
        self._encoder, self._length, self._eos = Encoder(tokenizer, ""), data.max_length, tokenizer.eos_token_id
        bos = tokenizer.bos_token_id
        self._start = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        added = tokenizer.added_tokens_decoder
        self._ends = {added[index].content: index for index in (self._eos, *end_ids) if index in added}
        self.end_ids: set[int] = set()

    def label(self, block: TextBlock) -> list[Example]:
        """Pieces of at most `data.max_length`, each an example. A spelled-out BOS or end token is not doubled."""
        ids = self._ids(block)
        starts = list(range(0, len(ids), self._length - len(self._start)))
        if not self._start and len(starts) > 1 and starts[-1] == len(ids) - 1:
            starts[-1] -= 1  # a token alone would have nothing to be predicted from
        pieces = [self._start + ids[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
        return [[_sequence(piece, piece)] for piece in pieces]

    def label_pair(self, chosen: TextBlock, rejected: TextBlock) -> Example:
        """The tokens that both begin with are the prompt."""
        sides = [self._start + self._ids(block) for block in (chosen, rejected)]
        asked = common_prefix(*map(np.array, sides))
        return [_sequence(tokens, [NO_LABEL] * asked + tokens[asked:]) for tokens in sides]

    def _ids(self, block: TextBlock) -> list[int]:
        if not block.text.strip():
            raise NothingToTrain("the text is empty")
        bare = block.text.rstrip()
        end = next((index for text, index in self._ends.items() if block.ends and bare.endswith(text)), None)
        ids = self._encoder.whole(block.text if end is None else bare)
        if self._start and ids[:1] == self._start:
            ids = ids[1:]
        if end is not None:
            self.end_ids.add(end)
        elif block.ends and self._eos is not None and ids[-1:] != [self._eos]:
            ids.append(self._eos)
        return ids


def _sequence(tokens: list[int], labels: list[int]) -> TokenSequence:
    sequence = TokenSequence(np.array(tokens, np.int32), np.array(labels, np.int32))
    sequence.labels[:1] = NO_LABEL
    return sequence


def _continues(tokens: list[int], prompt: list[int]) -> bool:
    return prompt[: len(tokens)] == tokens


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message
