"""The loss on held-out data, and the base and the tuned model's answers to `eval.prompts`."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardwise.config import Config
from shardwise.files import write_atomically
from shardwise.model.generate import TextGenerator
from shardwise.run.folder import RunFolder
from shardwise.worker.loop import Observer
from shardwise.worker.observers.measuring import Measuring
from shardwise.worker.trainer import StepResult, Trainer

log = logging.getLogger(__name__)


_MAX_TOKENS = 80  # of an answer to one of `eval.prompts`


class Evaluation(Observer):
    def __init__(self, trainer: Trainer, measuring: Measuring, on_progress: Callable[[], None]) -> None:
        self._trainer, self._measuring, self._on_progress = trainer, measuring, on_progress

    def after_step(self, result: StepResult) -> None:
        trainer = self._trainer
        every = trainer.config.eval.every_steps
        if trainer.data.eval and (result.step == trainer.steps.total or (every and result.step % every == 0)):
            loss = trainer.evaluate(trainer.data.eval, self._on_progress)
            self._measuring.write({"step": result.step, "eval_loss": loss})
            log.info("Evaluation loss after step %d: %.4f", result.step, loss)


def write_samples(config: Config, folder: RunFolder, base: Path) -> None:
    unset_hf_deepspeed_config()  # with ZeRO-3's, transformers would partition each model that it loads
    system = [{"role": "system", "content": config.data.system}] if config.data.system else []

    def answers(weights: Path, adapter: Path | None = None) -> list[str]:
        generator = TextGenerator(
            config.model, weights, folder.skeleton, adapter, qlora=bool(adapter) and config.method.spec.quantised
        )
        return [
            generator.reply([*system, {"role": "user", "content": text}], _MAX_TOKENS) for text in config.eval.prompts
        ]

    try:
        before = answers(base)
        after = answers(base, folder.model) if config.method.adapters else answers(folder.model)
    except Exception as error:  # the model is saved, and this must not make the run look failed
        log.warning("eval.prompts were not answered: %s", error)
        return
    rows = zip(config.eval.prompts, before, after, strict=True)
    samples = [dict(zip(("prompt", "before", "after"), row, strict=True)) for row in rows]
    write_atomically(folder.samples_file, json.dumps(samples, indent=2, ensure_ascii=False))
