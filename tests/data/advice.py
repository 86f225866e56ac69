"""A property of every refusal: each setting that it tells the user to type is accepted, and gives right labels."""

import re

from shardwise.data.formats.names import ROLES
from shardwise.errors import UserError
from tests.data.toys import BAD, trained

_SETTING = r"""'(?:data|model)\.[\w.]+=[^']+'|(?<![\w'])(?:data|model)\.[\w.]+=\S*[^\s.,;:)]"""
_PLACEHOLDER = re.compile(r"=[A-Z]{3,}\b")
_MARKUP = re.compile(r"<[^<>]+>")
_LONGEST_CHAIN = 3


def advice_in(message, typed):
    """Each piece of advice, as the settings that stand side by side in it. What was typed is only being quoted."""
    found = []
    for run in re.findall(rf"(?:{_SETTING})(?: (?:{_SETTING}))*", message):
        settings = [setting.strip("'") for setting in re.findall(_SETTING, run)]
        if not _PLACEHOLDER.search(run) and not all(_was_typed(setting, typed) for setting in settings):
            found.append(settings)
    return found


def _was_typed(setting, typed):
    key, _, value = setting.partition("=")
    is_path = key.endswith("path")  # which may be quoted in part, or made absolute
    return any(other == setting or (is_path and other.startswith(f"{key}=") and value in other) for other in typed)


def follow(message, typed, prepare, depth=0):
    """What each piece of advice leads to. It may uncover a second mistake, but that must come with advice too."""
    results = []
    for advice in advice_in(message, typed):
        keys = {setting.partition("=")[0] for setting in advice}
        settings = [setting for setting in typed if setting.partition("=")[0] not in keys] + advice
        try:
            results.append(prepare(settings))
        except UserError as error:
            further = follow(str(error), settings, prepare, depth + 1) if depth < _LONGEST_CHAIN else []
            assert further, f"{advice}, from {message!r}, is refused: {error}"
            results += further
    return results


def check_labels(prepared, message):
    """What holds for any file of these tests. A test that knows the right labels asserts them as well."""
    spans = [_MARKUP.sub("", span).strip() for example in trained(prepared) for span in example]
    assert spans, message
    for span in spans:
        assert BAD not in span, f"after {message!r} a bad reply is trained"
        assert span.lower() not in ROLES, f"after {message!r} a role's name is trained"
        assert not span.startswith(("[{", "['", '["', "{'")), f"after {message!r} a structure is trained as text"
