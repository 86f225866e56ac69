"""Whether a column's name and values could mark a reply as bad."""

import re
from functools import lru_cache
from typing import Literal

from shardwise.data.formats.names import IDENTIFIER
from shardwise.data.formats.values import as_yes_or_no
from shardwise.data.formats.verdicts import DIRECTIONS, LONG_TEXT, VERDICTS, Value, says_yes

Holder = Literal["column", "message key"]
Meaning = Literal["bookkeeping", "bad", "good", "score", "label", "unknown"]
# A value that could mean bad, and what follows the name in a test that keeps the good replies, if one is known.
Suspect = tuple[Value, str | None]

ABSENT = "(none)"  # stands among a column's values for the rows that lack it
FEW = 8  # a column with more different values holds text or a measure
_CLOSE = 0.7  # scores that all reach this share of the best, such as 4 and 5, are those of data that was filtered


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{'|'.join(words.split())})\d*(?:_|$)")


# The first that matches decides.
_MEANINGS: dict[Meaning, re.Pattern[str]] = {
    "bad": _any_word(
        r"bad wrong incorrect invalid undesirable unhelpful unsafe unacceptable inappropriate harmful offensive "
        r"abusive toxic\w* nsfw spam hallucinat\w+ errors? mistakes? buggy broken corrupt\w* noisy poison\w* fail\w* "
        r"reject\w* refused flagged blocked dislike\w* downvote\w* down negative low skip\w* ignored? exclude\w* "
        r"drop\w* discard\w* delete\w* remove\w* duplicate masked rank exit_code"
    ),
    "good": _any_word(
        r"good ok correct\w* valid desirable helpful\w* safe accept\w* approve\w* verified pass passed passes "
        r"success\w* solved resolved chosen preferred liked? upvote\w* thumbs? positive keep include\w* kto "
        r"train\w* learn"
    ),
    "score": _any_word(r"scores? ratings? rewards? stars quality grade verdict judge?ment advantage accuracy weights?"),
    "label": _any_word(r"labels? feedback votes? preference outcome judge review"),
}
# As in max_stars_repo_path and skip_prompt_formatting, whose other words mean something else.
_UNRELATED = _any_word("repo formatting used_in grade_level")
_NEGATION = _any_word("no not non without free")
_OPPOSITES: dict[Meaning, Meaning] = {"bad": "good", "good": "bad"}
# Counts and names. Beside a word of the above, as in `correct_answer`, only a yes or a no is a mark.
_BOOKKEEPING = re.compile(
    r"^(n|num|number)_|(^|_|\.)(count|length|len|tokens|turns?|round|step|version|seed|time|timestamp|created|date|"
    r"temperature|top_[pk]|penalty|answers?|response|option|choice|model|name|reason|explanation|language|lang|"
    r"locale|country|topic|refusal|page|chunk|retries|attempts?|latency|cost|ms|s|seconds)$|_(source|category)$"
)
# These describe the task or the request, at the end of a name: `is_code` does, and `code_runs` does not.
_DESCRIPTIVE = re.compile(
    r"(^|_)(classification|impossible|answerable|synthetic|(auto)?generated|vendor|translated|english|multiturn|code|"
    r"math|tools?|tool_calls|images?|context|level|difficulty|reasoning|thinking|redacted|stream|store|cached|"
    r"cache_hit|custom_instruction|eot|ipython|prefix)$"
)


@lru_cache(maxsize=4096)
def meaning_of(path: str) -> Meaning:
    """The innermost name that says anything."""
    for name in reversed(path.split(".")):
        if IDENTIFIER.fullmatch(name) or _UNRELATED.search(name):
            return "bookkeeping"
        for meaning, pattern in _MEANINGS.items():
            if pattern.search(name):
                return _OPPOSITES.get(meaning, meaning) if _NEGATION.search(name) else meaning
        if _BOOKKEEPING.search(name) or _DESCRIPTIVE.search(name):
            return "bookkeeping"
    return "unknown"


def suspect(holder: Holder, path: str, seen: list[Value], raw_text: bool) -> Suspect | None:
    meaning, sparse = meaning_of(path), ABSENT in seen
    values = [value for value in seen if value != ABSENT]
    numbers = [value for value in values if isinstance(value, float)]
    words = [value for value in values if isinstance(value, str) and value]
    if not words and (not numbers or (raw_text and meaning not in ("good", "bad"))):
        return None  # a document's class or score judges no reply
    if path == "split" and len(numbers) > 1:
        return numbers[-1], None  # which number is held out is not known
    if all(says_yes(value) is not None for value in values) and not path.endswith("rank"):
        return _suspect_yes_or_no(holder, meaning, values, sparse)
    if _BOOKKEEPING.search(path) or (meaning == "unknown" and len(values) > FEW):
        return None
    if numbers and (found := _suspect_score(path, meaning, numbers, are_all=not words)):
        return found
    return _suspect_word(meaning, words, has_gaps=sparse or "" in values)


def _suspect_score(path: str, meaning: Meaning, numbers: list[float], are_all: bool) -> Suspect | None:
    low, high = min(numbers), max(numbers)
    if meaning == "unknown":
        return None
    if low == high:
        return (low, None) if low < 0 else None
    are_whole = all(number.is_integer() for number in numbers)
    if meaning == "label" and "label" in path and are_whole:
        return low, None  # classes have no order
    if meaning != "bad" and low >= _CLOSE * high > 0:
        return None
    middle = (low + high) / 2
    value, test = (high, f"<={low if are_whole else middle:g}") if meaning == "bad" else (low, f">={middle:g}")
    return value, test if are_all else None


def _suspect_word(meaning: Meaning, words: list[str], has_gaps: bool) -> Suspect | None:
    """Some of the words are neither yes nor no."""
    short = [word for word in words if word != LONG_TEXT]
    if meaning == "bad":
        marked = [word for word in short if says_yes(word) or VERDICTS.get(word) is False or has_gaps]
        return (marked[0], None) if marked else None
    telling = [word for word in short if len(word) > 1 and (meaning != "unknown" or word not in DIRECTIONS)]
    good, bad = ([word for word in telling if says_yes(word) is answer] for answer in (True, False))
    if bad and (good or meaning != "unknown" or bad[0] in VERDICTS):
        return bad[0], f"={good[0]}" if len(good) == 1 else None
    # One word of approval, as in `ok` beside `timeout`, sets the others apart.
    others = [word for word in short if not says_yes(word)]
    if others and len(good) == 1 and good[0] in VERDICTS and good[0] not in ("right", "like"):
        return others[0], f"={good[0]}"
    is_scale = meaning in ("good", "score") and short == words and 1 < len(words) <= FEW
    return (words[-1], None) if is_scale else None


def _suspect_yes_or_no(holder: Holder, meaning: Meaning, values: list[Value], sparse: bool) -> Suspect | None:
    yes, no = ([value for value in values if says_yes(value) is answer] for answer in (True, False))
    if meaning == "bad":
        if any(VERDICTS.get(str(value)) is not None for value in values):  # as in error_check: pass
            return (no[0], "") if no else None
        return (yes[0], "=false" if no or sparse else None) if yes else None
    if meaning == "unknown":
        if any(value in DIRECTIONS for value in values):
            return None
        if not no:
            is_tick = as_yes_or_no(yes[0]) and (isinstance(yes[0], str) or holder == "message key")
            return (yes[0], "=false") if sparse and is_tick else None
        if not yes and not sparse and holder == "column" and no[0] not in VERDICTS:
            return None  # the same on every row, so it tells none apart
    return (no[0], "" if yes or sparse else None) if no else None
