"""Imports a user's file as a normal module, which can import its neighbours."""

import ast
import hashlib
import importlib
import pkgutil
import re
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from forerun.common.errors import log

_imported: dict[Path, tuple[bytes, ModuleType]] = {}  # with the source that each was made from
_folders: set[str] = set()  # those that we have added to `sys.path`


def import_file(path: Path) -> ModuleType:
    """Runs the file, unless it has run and not changed since. `path` must be resolved."""
    source = path.read_bytes()
    if path in _imported and _imported[path][0] == source:
        return _imported[path][1]
    # `ast.parse` would put a frame of its own above a syntax error.
    tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST)
    _add_folder(path, _imports(tree))
    name = path.stem
    if not name.isidentifier() or _origin(name) != path:  # it must not replace another module
        digest = hashlib.sha256(bytes(path)).hexdigest()[:8]
        name = re.sub(r"\W", "_", f"{name}_{digest}")
    if path in _imported or name not in sys.modules:
        spec = spec_from_loader(name, SourceFileLoader(name, str(path)))
        assert spec
        # dataclasses and pickle look a class's module up by name.
        sys.modules[name] = module = module_from_spec(spec)
        try:
            # Cached bytecode would miss an edit within the same second.
            exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            sys.modules.pop(name, None)
            raise
    _imported[path] = source, sys.modules[name]
    return sys.modules[name]


def _add_folder(path: Path, imports: set[str]) -> None:
    """Puts the file's folder behind all installed modules, but before earlier files' folders."""
    importlib.invalidate_caches()
    folder = str(path.parent)
    neighbours = {module.name for module in pkgutil.iter_modules([folder])} - {path.stem}
    for name in sorted(neighbours):
        if (other := _origin(name)) is None or str(_folder_of(other)) == folder:
            continue
        if str(_folder_of(other)) not in _folders:
            if name in imports:
                log.warning(f"{path} imports the installed {name}, not its neighbour: rename that")
        elif name in imports or name in sys.modules:
            log.warning(f"`import {name}` now finds the one in {folder}, and no longer {other}")
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]
    if folder in _folders or folder not in sys.path:
        _folders.add(folder)
        sys.path[:] = [entry for entry in sys.path if entry != folder]
        earlier = (i for i, entry in enumerate(sys.path) if entry in _folders)
        sys.path.insert(next(earlier, len(sys.path)), folder)


def _origin(name: str) -> Path | None:
    """Returns where `import name` leads."""
    try:
        spec = find_spec(name)
    except ValueError:  # it is loaded, but not by an import, as `__main__` is
        return Path(name)
    if spec is None:
        return None
    if spec.origin is None:
        # A namespace package loses to a file anywhere on the path, unless it is imported first.
        importlib.import_module(name)
    return Path(spec.origin).resolve() if spec.has_location and spec.origin else Path()


def _folder_of(origin: Path) -> Path:
    return origin.parent.parent if origin.stem == "__init__" else origin.parent


def _imports(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}
