"""A function in a user's own file, named as FILE.py:NAME."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.errors import UserError, first_line, suggest

Failure = Callable[[str], Exception]  # from what went wrong


class UsersFunction:
    def __init__(self, key: str, setting: str, parameters: str) -> None:
        """Imports it. `key` is the config key that names it."""
        self._file, _, name = setting.rpartition(":")
        self._signature, path = f"def {name}({parameters})", Path(self._file)

        def failure(what: str) -> UserError:
            return UserError(f"{key}={setting} cannot be imported: {what}.")

        if not path.is_file():
            raise failure("there is no such file. Name it as FILE.py:NAME, from the working folder or the recipe's")
        spec = importlib.util.spec_from_file_location(f"shardwise_users_{path.stem}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))  # for the modules beside it
        self._run(lambda: exec(compile(path.read_bytes(), path, "exec"), vars(module)), failure)
        if not callable(function := getattr(module, name, None)):
            hint = suggest(name, [other for other, value in vars(module).items() if callable(value)])
            raise UserError(f"{key}={setting}: the file has no function {name}.{hint} Write it as: {self._signature}")
        self._function = function

    def __call__(self, *arguments: Any, failure: Failure) -> Any:
        return self._run(partial(self._function, *arguments), failure)

    def _run(self, call: Callable[[], Any], failure: Failure) -> Any:
        try:
            with redirect_stdout(sys.stderr):  # what it prints must not end up in `--json`
                return call()
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self._file]
            is_call = isinstance(error, TypeError) and not lines
            more = f", in its line {lines[-1]}" if lines else f". Write it as: {self._signature}" * is_call
            raise failure(f"{type(error).__name__}: {first_line(error).rstrip('.')}{more}") from None
