"""Text becomes token ids, with text that rows and turns have in common tokenised once."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from shardwise.data.rows import RowError

_CACHED_CHARACTERS = 2_000_000


class Encoder:
    """A tokenizer never merges across a special token, so text is cut before each and the pieces are cached."""

    def __init__(self, tokenizer: Any, sample: str) -> None:
        """`sample` is a rendered conversation, which shows the special tokens in use."""
        self.whole = _plain_encoder(tokenizer)
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.added = any_of(token.content for token in added)
        used = set(self.added.findall(sample))
        self._cuts = any_of(
            (t.content for t in added if t.content in used and not (t.lstrip or t.single_word or t.normalized)),
            "(?={})",
        )
        self._cache: dict[str, list[int]] = {}
        self._cached = 0
        if self.encode(sample) != self.whole(sample):
            self._cuts = any_of([])

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in self._cuts.split(text):
            known = self._cache.get(piece)
            if known is None:
                if self._cached > _CACHED_CHARACTERS:
                    self._cache, self._cached = {}, 0
                known = self._cache[piece] = self.whole(piece)
                self._cached += len(piece)
            ids += known
        return ids

    def prompt_and_reply(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """The prompt's ids are those that inference feeds, even where the reply would merge with its last token."""
        before, together = self.encode(prompt), self.encode(prompt + reply)
        if together[: len(before)] == before:
            return before, together[len(before) :]
        # On its own the reply could gain a leading space, so it is tokenised after something that it does not join.
        for anchor in ("\n", "0", "\x01", "a"):
            start, together = self.encode(anchor), self.whole(anchor + reply)
            if start and together[: len(start)] == start:
                return before, together[len(start) :]
        return before, self.whole(reply)


def any_of(texts: Iterable[str], form: str = "{}") -> re.Pattern[str]:
    """Matches the longest of some texts, and nothing if there are none."""
    return re.compile(form.format("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"))


def _plain_encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    # The first call also clears any truncation and padding that the tokenizer was saved with.
    tokenizer.encode("", add_special_tokens=False)
    backend = getattr(tokenizer, "backend_tokenizer", None)

    def encode(text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(f"it holds half of a character ({text[error.start]!a}). Mend or remove this row.") from None
        if backend is None:
            return tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    return encode
