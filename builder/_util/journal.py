"""An undo log, so that a failed call leaves the graph as it was."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from builder._util.errors import BuildError

Undo = Callable[[], object]
K = TypeVar("K")
V = TypeVar("V")


class Journal:
    """`with journal:` undoes what was recorded in the block if the block raises. Blocks nest."""

    def __init__(self) -> None:
        self._undos: list[Undo] = []
        self.marks: list[int] = []  # where each open block's undos begin

    def __enter__(self) -> None:
        self.marks.append(len(self._undos))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        mark = self.marks.pop()
        while failure and len(self._undos) > mark:
            self._undos.pop()()
        if not self.marks:
            self._undos.clear()

    def record(self, undo: Undo) -> None:
        if self.marks:
            self._undos.append(undo)

    def recent(self) -> list[Undo]:
        """What the innermost open block has recorded."""
        return self._undos[self.marks[-1] :]

    def put(self, mapping: dict[K, V], key: K, value: V) -> None:
        """Sets `mapping[key]`, and records how to undo that."""
        if key in mapping:
            old = mapping[key]
            self.record(lambda: mapping.__setitem__(key, old))
        else:
            self.record(lambda: mapping.pop(key, None))
        mapping[key] = value


class Names:
    """A namespace that hands out `stem_0`, `stem_1` and so on."""

    def __init__(self, journal: Journal) -> None:
        self.taken: dict[str, Any] = {}
        self._journal = journal
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        count = self._counts.get(stem, 0)
        while f"{stem}_{count}" in self.taken:
            count += 1
        self._journal.put(self._counts, stem, count + 1)
        return f"{stem}_{count}"

    def give(self, stem: str, owner: V, discard: Callable[[V], object]) -> str:
        """`fresh` and `claim` in one step. If that is undone, `discard` gets the owner."""
        count = first = self._counts.get(stem, 0)
        while (name := f"{stem}_{count}") in self.taken:
            count += 1
        self._counts[stem], self.taken[name] = count + 1, owner
        if self._journal.marks:
            self._journal.record(partial(Names._take_back, self, stem, first, name, owner, discard))
        return name

    def _take_back(self, stem: str, count: int, name: str, owner: V, discard: Callable[[V], object]) -> None:
        self._counts[stem] = count
        self.taken.pop(name, None)
        discard(owner)

    def claim(self, name: str, owner: object) -> None:
        if name in self.taken:
            raise BuildError(f"The name {name!r} is taken. Choose another, or use `with b.scope(...)`.")
        self._journal.put(self.taken, name, owner)


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise BuildError(f"A name must be a string of printable characters, not {name!r:.80}.")
    return name
