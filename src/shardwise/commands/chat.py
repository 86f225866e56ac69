"""A conversation with a run's model."""

import logging
from collections.abc import Callable
from pathlib import Path

from shardwise.checkpoint.export import base_weights, check_start, export
from shardwise.errors import UserError
from shardwise.files import typed_path
from shardwise.run.folder import RunFolder
from shardwise.stored.tokenizer import has_tokenizer

log = logging.getLogger(__name__)


class Chat:
    """An unfinished run answers from its newest checkpoint. `base` takes the model as it was before training."""

    def __init__(self, run: str | Path, *, system: str | None = None, base: bool = False, best: bool = False) -> None:
        if base and best:
            raise UserError("--base and --best both choose the model. Give one of them.")
        path = typed_path(run)
        if path.name == "best" and RunFolder(path.parent).exists() and not RunFolder(path).exists():
            run, best = path.parent, not base
        folder = RunFolder.existing(run)
        config = folder.config()
        if not has_tokenizer(folder.skeleton):
            raise UserError(f"{run} has no tokenizer, so it cannot read text. Its base model needs one.")
        tuned = None if base else export(folder.path, best=True) if best else _tuned(folder)
        weights = tuned if tuned and not config.method.adapters else base_weights(folder, config)
        if base:
            check_start(folder, config)

        # peft imports bitsandbytes, which on some CPUs warns that it has no optional kernel from the Hub.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        import transformers

        from shardwise.model.generate import TextGenerator

        transformers.logging.disable_progress_bar()
        self._generator = TextGenerator(config, weights, folder.skeleton, tuned)
        self._system = config.data.system if system is None else system
        self.reset()

    def reset(self) -> None:
        self.messages = [{"role": "system", "content": self._system}] if self._system else []

    def say(
        self, text: str, max_tokens: int = 512, temperature: float = 0, on_text: Callable[[str], None] | None = None
    ) -> str:
        """Returns the reply, which `on_text` gets piece by piece. An interrupted turn is forgotten."""
        asked = [*self.messages, {"role": "user", "content": text}]
        reply = self._generator.reply(asked, max_tokens, temperature, on_text)
        if reply:  # templates refuse an empty turn
            self.messages = [*asked, {"role": "assistant", "content": reply}]
        return reply


def _tuned(folder: RunFolder) -> Path:
    if folder.model.is_dir():
        return folder.model
    exported = export(folder.path)
    log.info("Talking to the newest checkpoint, in %s.", exported)
    return exported
