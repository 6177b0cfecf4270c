"""Makes a module stand alone, by copying in the definitions that it uses from this package."""

import ast
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

from mxfp4._tools.export.target import ExportError

_PACKAGE = "mxfp4"


class _Module:
    """A module's source, and the top-level statement that binds each of its names."""

    def __init__(self, name: str) -> None:
        spec = importlib.util.find_spec(name)
        assert spec
        assert spec.origin
        text = Path(spec.origin).read_text(encoding="utf-8")
        self.name, self.lines, self.tree = name, text.split("\n"), ast.parse(text)
        self.bindings = {bound: node for node in self.tree.body for bound in _names_bound(node)}

    def text_of(self, statement: ast.stmt) -> str:
        """With its decorators, and the comment above it."""
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
        while first > 1 and self.lines[first - 2].startswith("#"):
            first -= 1
        return "\n".join(self.lines[first - 1 : statement.end_lineno])


def _names_bound(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        yield from map(_local_name, statement.names)
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def _local_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


class _Copier:
    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values
        self.imports: set[str] = set()
        self.definitions: dict[ast.stmt, str] = {}  # each after all that it needs
        self._modules: dict[str, _Module] = {}
        self._origins: dict[str, str] = {}

    def module(self, name: str) -> _Module:
        if name not in self._modules:
            self._modules[name] = _Module(name)
        return self._modules[name]

    def copy(self, module: _Module, name: str) -> None:
        statement = module.bindings[name]
        if isinstance(statement, ast.Import | ast.ImportFrom):
            self._copy_import(module, name, statement)
        elif self._claim(name, module.name):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and node.id in module.bindings:
                    self.copy(module, node.id)
            self.definitions[statement] = self.values.get(name) or module.text_of(statement)

    def _copy_import(
        self, module: _Module, name: str, statement: ast.Import | ast.ImportFrom
    ) -> None:
        source = getattr(statement, "module", None)
        for alias in (alias for alias in statement.names if _local_name(alias) == name):
            if (source or alias.name).partition(".")[0] != _PACKAGE:
                self._claim(name, source or name)
                prefix = f"from {source} " if source else ""
                self.imports.add(f"{prefix}import {ast.unparse(alias)}")
            elif source and not alias.asname and name in self.module(source).bindings:
                self.copy(self.module(source), name)
            else:
                raise ExportError(
                    f"{module.name} imports {name} as a module or under another name; "
                    "exported code must import each definition by its own name"
                )

    def _claim(self, name: str, origin: str) -> bool:
        """Whether the name is new. The copies share one namespace."""
        is_new = name not in self._origins
        if self._origins.setdefault(name, origin) != origin:
            raise ExportError(f"both {self._origins[name]} and {origin} define {name}; rename one")
        return is_new


def inlined(module_name: str, values: Mapping[str, str]) -> str:
    """A module's source with no import of this package. `values` has new definitions, by name."""
    copier = _Copier(values)
    module = copier.module(module_name)
    for name in module.bindings:
        copier.copy(module, name)
    docstring = module.text_of(module.tree.body[0])
    imports = "\n".join(sorted(copier.imports, key=lambda line: (line.startswith("from"), line)))
    return "\n\n\n".join([f"{docstring}\n\n{imports}", *copier.definitions.values()]) + "\n"
