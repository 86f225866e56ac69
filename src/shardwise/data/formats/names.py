"""What columns and roles are called in the wild."""

import re
from functools import lru_cache

from shardwise.config.schema.data import Columns

CONVERSATION = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "contents")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input", "inputs")
RESPONSE = (
    "output",
    "response",
    "completion",
    "answer",
    "assistant",
    "solution",
    "reply",
    "target",
    "outputs",
    "targets",
)
CONTEXT = ("input", "context")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
TOOLS = ("tools", "functions", "tool_config")
REASONING = ("reasoning_content", "thinking", "reasoning")
ROW_WEIGHT = ("weight", "loss_weight")
WEIGHT = (*ROW_WEIGHT, "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
PREFERENCE = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))

# These are looked for only where a row has no other shape, or the objective wants pairs.
OTHER_PAIRS = (
    *((f"chosen_{word}", f"rejected_{word}") for word in ("response", "completion", "answer", "ids")),
    ("response_chosen", "response_rejected"),
    ("chatgpt", "llama2_13b_chat"),  # Intel's first Orca pairs
)
SIDES = tuple(name for pair in (*PREFERENCE, *OTHER_PAIRS) for name in pair)
VERDICT = ("label", "kto_tag")
LABEL_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "response_mask", "loss_mask", "loss_masks")
# Ways to say where the examples of a packed row begin.
LENGTHS = ("seq_lengths", "seq_lens", "seqlens", "sequence_lengths", "doc_lens")
OFFSETS = ("cu_seqlens", "cu_seq_lens", "cu_seqlens_q", "cu_seq_lens_q", "cu_seqlens_k", "cu_seq_lens_k")
EXAMPLE_NUMBERS = ("seq_idx", "document_ids", "doc_ids")

KNOWN_COLUMNS = frozenset(
    (*CONVERSATION, *PROMPT, *RESPONSE, *CONTEXT, *SYSTEM, "text", "label", "input_ids", "chosen", "rejected")
)

# Bookkeeping, which nobody expects a model to learn.
IDENTIFIER = re.compile(r"(.*_)?(id|ids|idx|index|uuid|hash)|schema_version|unnamed.*|index_level_\d+|")
ABOUT_A_DOCUMENT = re.compile(
    r"(.*_)?(url|source|meta|metadata|date|timestamp|path|file|filename|license|language|count|length|dump|split)"
    r"|language_score"
)

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}


@lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """` System Prompt `, `systemPrompt` and `system_prompt` are one name."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name)).strip("_").lower()


@lru_cache
def chosen_names(columns: Columns) -> frozenset[str]:
    """The columns that are named as holding what is learned."""
    values = columns.model_dump(exclude={"label", "weight", "ignore"}).values()
    return frozenset(normalise(name) for value in values if value for name in value.split(","))
