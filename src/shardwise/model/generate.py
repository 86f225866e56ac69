"""Talking to a base or tuned model: the stock model, with the weights as training reads them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from shardwise.config.schema.learning import Model
from shardwise.data.model_files import load_tokenizer
from shardwise.data.template import prompt_ids
from shardwise.model.stock import read_stock_config, stock_class, use_attention
from shardwise.model.weights import ModelWeights
from shardwise.stored.describe import folder_architecture


class TextGenerator:
    """`skeleton` holds the tokenizer and the generation config that the run trained for."""

    def __init__(
        self, model: Model, weights: Path, skeleton: Path, adapter: Path | None = None, qlora: bool = False
    ) -> None:
        self.tokenizer, self._generation = load_tokenizer(skeleton), GenerationConfig.from_pretrained(skeleton)
        architecture = folder_architecture(weights, model, skeleton if adapter else None)
        stock_config = read_stock_config(weights, model.trust_remote_code, architecture)
        use_attention(stock_config, architecture.stock_attention)
        on_gpu, stored = torch.cuda.is_available(), ModelWeights(weights, architecture, model.trust_remote_code)
        dtype = (stock_config.dtype or torch.bfloat16) if on_gpu else torch.float32
        trained = architecture.parameter_shapes
        state = {name: stored.frozen(name, shape, dtype, qlora) for name, shape in trained.items()}
        for name, source in stored.names.sources.items():  # buffers and towers
            if name not in trained and name not in architecture.ties:
                state[name] = stored.get(name, source.shapes[name])
        self.model = stock_class(stock_config).from_pretrained(
            None,
            config=stock_config,
            state_dict=state,
            dtype=dtype,
            device_map="auto" if on_gpu else None,
            use_kernels=False,  # on a GPU it would fetch them from the Hub
        )
        self.model.generation_config = GenerationConfig()  # its values would fill in whatever `reply` leaves unset
        if adapter:
            from peft import PeftModel

            self.model = PeftModel.from_pretrained(self.model, adapter)

    def reply(
        self,
        messages: Sequence[dict[str, Any]],
        max_tokens: int,
        temperature: float = 0,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """By default the most likely token each time, so that answers can be compared."""
        prompt = torch.tensor([prompt_ids(self.tokenizer, list(messages))], device=self.model.device)
        # Only sampling follows the model's own settings, such as top_p and repetition_penalty.
        chosen = self._generation.to_diff_dict() | {"temperature": temperature} if temperature else {}
        fixed = {"do_sample": temperature > 0, "max_new_tokens": max_tokens, "max_length": None, "use_cache": True}
        settings = GenerationConfig(
            **chosen | fixed | {"eos_token_id": self._generation.eos_token_id, "pad_token_id": 0}
        )
        output = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=settings,
            streamer=_Words(self.tokenizer, on_text) if on_text else None,
        )
        return self.tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True).strip()


class _Words(TextStreamer):
    """Hands the reply on as it comes, without the space that many templates put before it."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text, self._has_begun = on_text, False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text := text if self._has_begun else text.lstrip():
            self._has_begun = True
            self._on_text(text)
