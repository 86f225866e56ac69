"""What a twin's modules do when the stock code runs."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from shardwise.admission.parts import blocks_of
from shardwise.admission.twin import Twin
from shardwise.data.store import TokenSequence
from shardwise.model.stock import use_attention
from shardwise.private import parameter_reads

_SPY = "shardwise_spy"


@dataclass(frozen=True)
class Call:
    args: tuple
    options: dict[str, Any]
    output: Any

    @property
    def hidden(self) -> Any:
        return self.args[0] if self.args else self.options.get("hidden_states")

    @property
    def result(self) -> Any:
        return self.output[0] if isinstance(self.output, tuple) else self.output


@dataclass
class Behaviour:
    """Everything is by its path in the model."""

    calls: dict[str, Call] = field(default_factory=dict)  # in the order in which they end
    learning: set[str] = field(default_factory=set)  # parameters that get a gradient
    reached_into: set[str] = field(default_factory=set)  # modules whose weights another looks at
    mixing: set[str] = field(default_factory=set)  # the layers' blocks in which tokens meet
    occasional: set[str] = field(default_factory=set)  # modules and parameters that two tokens do not reach
    attention: dict[str, Call] = field(default_factory=dict)  # of transformers' attention interface

    def is_linear(self, path: str, module: nn.Module) -> bool:
        """Some of a linear layer's subclasses do something else."""
        if not isinstance(module, nn.Linear | Conv1D) or not (call := self.calls.get(path)):
            return False
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        with suppress(RuntimeError, TypeError):
            return torch.allclose(call.output, nn.functional.linear(call.hidden, weight, module.bias), atol=1e-4)
        return False


def watch(twin: Twin) -> Behaviour:
    longest = twin.sequences[0]
    seen, idle = _run(twin, longest), _run(twin, TokenSequence(longest.tokens[:2], longest.labels[:2]))
    seen.learning |= twin.expected[1].keys()
    seen.occasional = (seen.calls.keys() - idle.calls.keys()) | (seen.learning - idle.learning)
    for number, layer in enumerate(twin.stock.get_submodule(twin.paths.layers)):
        paths = (f"{twin.paths.layers}.{number}.{name}" for name in blocks_of(layer))
        seen.mixing |= {path for path in paths if path in seen.calls and _mixes(seen.calls[path], len(longest.tokens))}
    seen.attention = _attention_calls(twin)
    return seen


def _run(twin: Twin, sequence: TokenSequence) -> Behaviour:
    seen, running = Behaviour(), [""]

    def end(path: str, _: nn.Module, args: tuple, options: dict[str, Any], output: Any) -> None:
        running.pop()
        kept = output.clone() if isinstance(output, Tensor) else output  # a layer may add to it in place
        seen.calls[path] = Call(args, options, kept)

    def read(path: str) -> None:
        if running[-1] != path:
            seen.reached_into.add(path)

    with ExitStack() as hooks:
        for path, module in twin.stock.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(lambda path, *_: running.append(path), path)))
            hooks.enter_context(module.register_forward_hook(partial(end, path), with_kwargs=True))
            hooks.enter_context(parameter_reads(module, partial(read, path)))
        loss = twin.loss(sequence)
    trained = {name: value for name, value in twin.stock.named_parameters() if value.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), retain_graph=True, allow_unused=True)
    seen.learning = {name for name, gradient in zip(trained, gradients, strict=True) if gradient is not None}
    return seen


def _mixes(call: Call, tokens: int) -> bool:
    """Whether the second token's output depends on the first one's input."""
    if not all(_is_by_token(each, tokens) for each in (call.hidden, call.result)):
        return False
    second = call.result[:, 1]
    (gradient,) = torch.autograd.grad(second, call.hidden, torch.randn_like(second), True, allow_unused=True)
    return gradient is not None and bool(gradient[:, 0].any())


def _is_by_token(value: Any, tokens: int) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.shape[:2] == (1, tokens)


def _attention_calls(twin: Twin) -> dict[str, Call]:
    """As far as the model gets. An old one does not use the interface, or fails without its mask."""
    calls, paths = {}, {module: path for path, module in twin.stock.named_modules()}

    def spy(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
        calls[paths[module]] = Call((query, key, value), options, None)
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    AttentionInterface.register(_SPY, spy)
    use_attention(twin.stock.config, _SPY)
    with suppress(Exception), torch.no_grad():
        twin.loss(twin.sequences[0])
    use_attention(twin.stock.config, "eager")
    return calls
