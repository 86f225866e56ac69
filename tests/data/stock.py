"""The chat templates that trl ships, each with a tokenizer that has its special tokens, and conversations to try."""

import re
from functools import cache

from shardwise.config.schema.data import Data
from shardwise.data.formats.messages import Conversation
from shardwise.data.labels import ChatLabeller
from tests.data.toys import STOCK, chat, decoded_turns, make_tokenizer

EVERY = sorted(path.stem for path in STOCK.glob("*.jinja"))
ORIGINALS = [name for name in EVERY if not name.endswith("_training")]

_SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|</?(?:assistant|think|tool_call|tool_response)>"
    r"|\[/?[A-Z][A-Z_]{3,}\]|</?｜DSML｜"
)
# By the start of a template's name: the tokenizer's EOS, then whatever else the model's generation stops on.
_STOPS = {
    "cohere2": ("<|END_OF_TURN_TOKEN|>", "<|END_RESPONSE|>"),
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    ("gemma4", "diffusion_gemma"): ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "glm": ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|endoftext|>", "<|call|>"),
    ("idefics", "smolvlm"): ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("〈|EOS|〉", "</assistant>"),
    "llama3": ("<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"),
    ("mistral", "llava"): ("</s>",),
    "muse": ("<|end_of_text|>", "<|eot|>"),
    ("phi3", "phi4_mini"): ("<|endoftext|>", "<|end|>"),
    "olmo": ("<|endoftext|>", "<|im_end|>"),
    ("qwen", "lfm", "nemotron", "phi4", "smollm"): ("<|im_end|>", "<|endoftext|>"),
}


def source(name):
    return (STOCK / f"{name}.jinja").read_text()


def stops(name):
    return next(tokens for start, tokens in _STOPS.items() if name.startswith(start))


@cache
def stock_tokenizer(name):
    tokenizer = make_tokenizer("byte_level", source(name), sorted({*_SPECIAL.findall(source(name)), *stops(name)}))
    tokenizer.eos_token = stops(name)[0]
    return tokenizer


@cache
def _labeller(name):
    tokenizer = stock_tokenizer(name)
    return ChatLabeller(tokenizer, Data(), tokenizer.convert_tokens_to_ids(list(stops(name))))


def labelled(name, messages, tools=None, arguments=None):
    conversation, notes = Conversation(tools=tools, template_arguments=arguments or {}), set()
    conversation.extend(messages, notes, weighted=True)
    return _labeller(name).label(conversation, notes), notes


def labels(name, messages, tools=None, **arguments):
    return [text for _, text in decoded_turns(labelled(name, messages, tools, arguments)[0], stock_tokenizer(name))]


def _tool(name):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
    return {"type": "function", "function": {"name": name, "description": "Look up", "parameters": parameters}}


def call(number, name):
    function = {"name": name, "arguments": {"city": f"ARG{number}"}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def calling(*calls, content="", **more):
    """A question, the calls, their results and an answer. `more` goes to both replies."""
    asked, answer = chat("ASK1", "SAY2")
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"RES{each['id'][-1]}"} for each in calls]
    first, last = ({key: f"{text}{number}" for key, text in more.items()} for number in (1, 2))
    return [asked, answer | {"content": content, "tool_calls": list(calls)} | first, *results, answer | last]


def reasoned(key):
    """Two turns, with reasoning under that key or else in tags."""
    messages = chat("ASK1", "SAY1", "ASK2", "SAY2")
    for number, reply in enumerate(messages[1::2], 1):
        reply |= {key: f"WHY{number}"} if key else {"content": f"<think>\nWHY{number}\n</think>\n\nSAY{number}"}
    return messages


TOOLS = [_tool("rain"), _tool("wind")]
CASES = {
    "one_turn": (chat("ASK1", "SAY1"), None),
    "turns": (chat("ASK1", "SAY1", "ASK2", "SAY2", system="RULE1"), None),
    "reasoning": (reasoned("reasoning_content"), None),
    "tags": (reasoned(None), None),
    "call": (calling(call(1, "rain")), TOOLS),
    "calls": (calling(call(1, "rain"), call(2, "wind")), TOOLS),
    "text_and_call": (calling(call(1, "rain"), content="SAY1"), TOOLS),
    "reasoning_and_call": (calling(call(1, "rain"), reasoning_content="WHY"), TOOLS),
    "everything": (calling(call(1, "rain"), content="SAY1", reasoning_content="WHY") + chat("ASK2", "SAY3"), TOOLS),
}
