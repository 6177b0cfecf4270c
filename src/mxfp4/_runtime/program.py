"""A program: the launches that make up one call, as plain data."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple


class Packing(NamedTuple):
    """A struct's bytes. Each field is an offset, a code of the `struct` module, and a value."""

    size: int
    fields: tuple[tuple[int, str, Any], ...]


@dataclass(frozen=True)
class Kernel(ABC):
    """A function in a back end's kernels/ folder, with all that it is compiled for."""

    name: str
    options: tuple[Any, ...]

    @property
    @abstractmethod
    def suffix(self) -> str:
        """Of a file that holds the machine code."""

    @abstractmethod
    def build(self) -> bytes:
        """The machine code, from the cache if it is there. No GPU is needed."""

    def packing(self, arguments: Any) -> Packing | tuple[Any, ...]:
        """A launch's arguments, as this kernel takes them. Here they are separate parameters."""
        return tuple(arguments)

    @property
    def file_name(self) -> str:
        return f"{self.name}-{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}.{self.suffix}"


def macro_options(**macros: int | str) -> tuple[str, ...]:
    values = (value if isinstance(value, str) else int(value) for value in macros.values())
    return tuple(f"-D{name.upper()}={value}" for name, value in zip(macros, values, strict=True))


class Launch(NamedTuple):
    kernel: Kernel
    # The members of the kernel's struct, as structs.py says, or else a tuple of its parameters.
    # Each value is a constant, or the name of a call's value or of a scratch buffer.
    arguments: Any
    grid: tuple[int, int, int] = (1, 1, 1)
    threads: int = 1
    shared_bytes: int = 0
    cluster_blocks: int = 1


class Program(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: dict[str, int]  # the bytes of each buffer that lasts for one call

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(launch.kernel for launch in self.launches)

    @property
    def scratch_bytes(self) -> int:
        return sum(self.scratch.values())

    def built(self) -> "Program":
        for kernel in self.kernels:
            kernel.build()
        return self

    def then(self, other: "Program") -> "Program":
        return Program(self.launches + other.launches, self.scratch | other.scratch)
