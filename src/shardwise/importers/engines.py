"""What DeepSpeed's and FSDP's configs share: the options that our schema has a verdict on."""

from shardwise.config.schema.options import classify
from shardwise.importers.draft import Draft
from shardwise.importers.keys import OFF, Keys

SCRIPT_DECIDES = "`auto` leaves it to the script; here it follows from the recipe"


def carry_options(draft: Draft, keys: Keys, section: str) -> None:
    """Of those that nothing has read."""
    for name, key in keys.unread():
        verdict = classify(section, name)
        if verdict.kind == "unknown" or not keys.given(name):
            continue
        if key.is_auto:
            key.needless(SCRIPT_DECIDES)
        elif verdict.kind == "tunable":
            draft.set(str(verdict.key), key.text, key)
        elif verdict.kind == "needless":
            key.needless(verdict.reason.removesuffix(". Leave it out"))
        elif key.is_off:
            key.needless(OFF)
        else:
            key.unsupported(verdict.reason.removesuffix(". Leave it out"))
