"""Small tokenizers of both families, and a way to see what a file is trained on."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from shardwise.data.store import NO_LABEL

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
FAMILIES = ("byte_level", "sentencepiece", "sentencepiece_legacy")
BAD = "Bad"  # every reply that a test marks as bad holds this word

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# `]Hello` and runs of newlines become single tokens, so replies would merge with their prompts.
_CORPUS = [
    "[INST] What is the capital of France? [/INST]Hello there. Paris is the capital.",
    "system user assistant\n\n\nThe answer is four.\n\n\n\nBe brief. [/INST]Paris.",
] * 5


@cache
def _trained(family):
    if family == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        return backend.to_str()
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([text.replace("\n", " ") for text in _CORPUS], trainers.BpeTrainer(show_progress=False))
    model = json.loads(learner.to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    if family == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:  # a space is put after every special token
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend.to_str()


def make_tokenizer(family="byte_level", template=CHATML, special=("<|im_start|>", "<|im_end|>"), adds_bos=True):
    """Padding is EOS, as in the models that never learn to stop when a collator masks it."""
    from tokenizers import processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_trained(family))
    backend.add_special_tokens(["<s>", "</s>", *special])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def save_tokenizer(folder, **settings):
    """A model folder without weights, which preparing data never reads."""
    tokenizer = make_tokenizer(**settings)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": len(tokenizer)}))
    return folder


def turns(example):
    """For each run of labels: the ids before it, and its ids."""
    found = []
    for tokens, labels in example:
        trained = [False, *(labels != NO_LABEL), False]
        edges = [index for index in range(len(tokens) + 1) if trained[index] != trained[index + 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            found.append((tokens[:start].tolist(), labels[start:end].tolist()))
    return found


def decoded_turns(example, tokenizer):
    prompts = [(tokenizer.decode(before), tokenizer.decode(before + reply)) for before, reply in turns(example)]
    return [(prompt, whole[len(prompt) :]) for prompt, whole in prompts]


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def trained(prepared):
    """The decoded label spans of each previewed example."""
    return [[span.text for spans in example for span in spans if span.trained] for example in prepared.summary.preview]


def texts(prepared):
    return ["".join(span.text for spans in example for span in spans) for example in prepared.summary.preview]


def warned(prepared):
    return "\n".join(prepared.summary.warnings)


def suggested(message, count):
    """The first settings that a refusal tells the user to type."""
    settings = re.findall(r"'(?:data|model)\.[\w.]+=[^']+'|(?:data|model)\.[\w.]+=\S*[^\s.,;]", message)
    return [setting.strip("'") for setting in settings[:count]]
