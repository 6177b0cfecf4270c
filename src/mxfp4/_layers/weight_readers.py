"""Finds the layers whose weights a model's own code computes with, by reading that code."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import torch

from mxfp4._layers.adapters import is_pefts, unwrapped

# What a packed weight can say of itself.
_DESCRIPTIONS = ("dtype", "shape", "device")
_INSPECTORS = ("isinstance", "hasattr")


class _Use(NamedTuple):
    path: str  # a shell pattern for the layer's name, from the module whose code this is
    is_read: bool  # if not, it is called
    guards: tuple[str, ...]  # attributes of that module, which must all be true for it to happen


def _path(node: ast.expr) -> str:
    """`self.a[i].b` gives "self.a.*.b". Any other variable may be any module."""
    if isinstance(node, ast.Attribute):
        return f"{_path(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript):
        return f"{_path(node.value)}.*"
    return "self" if isinstance(node, ast.Name) and node.id == "self" else "*"


def _uses(node: ast.AST, guards: tuple[str, ...]) -> Iterator[_Use]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If):
        test = node.test
        terms = test.values if isinstance(test, ast.BoolOp) and type(test.op) is ast.And else [test]
        flags = (t.attr for t in terms if isinstance(t, ast.Attribute) and _path(t.value) == "self")
        inner = (*guards, *flags)
        for statement in node.body:
            yield from _uses(statement, inner)
        children = [test, *node.orelse]
    elif isinstance(node, ast.Call):
        if isinstance(node.func, ast.Name) and node.func.id in _INSPECTORS:
            return
        yield _Use(_path(node.func), False, guards)
    elif isinstance(node, ast.Attribute):
        if node.attr in _DESCRIPTIONS:
            return
        if node.attr == "weight" and _path(node.value) != "*":
            yield _Use(_path(node.value), True, guards)
    for child in children:
        yield from _uses(child, guards)


@cache
def _uses_in(function: Callable[..., object]) -> tuple[_Use, ...]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # it was typed at a prompt. A packed weight then objects itself
        return ()
    return tuple(_uses(tree, ()))


@cache
def _uses_of_class(kind: type) -> tuple[_Use, ...]:
    """Those of `forward`, and of the methods that it calls."""
    found: list[_Use] = []
    pending: list[tuple[str, tuple[str, ...]]] = [("forward", ())]
    while pending:
        name, guards = pending.pop()
        for method in (vars(base).get(name) for base in kind.__mro__):
            for use in _uses_in(method) if inspect.isfunction(method) else ():
                use = use._replace(guards=tuple(sorted({*guards, *use.guards})))
                if use not in found:
                    found.append(use)
                    pending.append((use.path.removeprefix("self."), use.guards))
    return tuple(found)


def _uses_of(module: torch.nn.Module) -> tuple[_Use, ...]:
    kind: type = type(module)
    return _uses_of_class(kind)


def _can_happen(module: torch.nn.Module, use: _Use, in_training: bool) -> bool:
    return all(
        in_training if flag == "training" else getattr(module, flag, None) is not False
        for flag in use.guards
    )


def reader_of(
    model: torch.nn.Module, name: str, in_training: bool = False
) -> torch.nn.Module | None:
    """A module whose `forward` computes with this layer's weight, in inference or in training."""
    parts, module = name.split("."), model
    for depth, part in enumerate(parts):
        path = unwrapped(".".join(["self", *parts[depth:]]))  # PEFT's wrapper passes `weight` on
        for use in () if is_pefts(module) else _uses_of(module):
            is_read = use.is_read and fnmatchcase(path, use.path)
            if is_read and _can_happen(module, use, in_training):
                return module
        module = module.get_submodule(part)
    return None


def is_called(model: torch.nn.Module, name: str) -> bool:
    """Whether its parent calls it by name."""
    parent, _, child = name.rpartition(".")
    uses = _uses_of(model.get_submodule(parent))
    return any(not use.is_read and use.path == f"self.{child}" for use in uses)
