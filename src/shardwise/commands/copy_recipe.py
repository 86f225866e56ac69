"""A recipe and its data as the start of a user's own project, also where they lie inside an installed wheel."""

import shutil
from pathlib import Path

from shardwise.config.documents import read_document
from shardwise.config.groups import SearchPath
from shardwise.config.recipes import find_recipe
from shardwise.errors import UserError


def copy_recipe(name: str | None, search: SearchPath, folder: Path) -> list[Path]:
    """Copies the recipe, and each file beside it that is the value of one of its settings. Returns the copies."""
    if not name:
        raise UserError(f"--output copies one recipe. Name it, as in `shardwise recipes demo --output {folder}`.")
    recipe = find_recipe(name, search)
    values = read_document(recipe).settings.values()
    files = [recipe, *sorted(path for path in recipe.parent.iterdir() if path.name in values and path.is_file())]
    copies = [folder / file.name for file in files]
    try:
        if taken := next(filter(Path.exists, copies), None):
            raise UserError(f"{taken} exists already, so nothing was copied. Move it, or give --output another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        return [shutil.copyfile(file, copy) for file, copy in zip(files, copies, strict=True)]
    except OSError as error:
        raise UserError(f"Cannot copy to {folder}: {error.strerror}. Give --output another folder.") from error
