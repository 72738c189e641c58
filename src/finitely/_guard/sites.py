"""Where a call came from: the user's line, and the library line beneath it."""

from __future__ import annotations

import functools
import glob
import itertools
import linecache
import os
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from finitely._guard import notebooks
from finitely._report.finding import Excerpt, Place

# The role of a file in a report. PLUMBING only forwards calls, so its lines are never shown. A
# RUNNER calls the user's code, as pytest does, so a stack ends there.
USER, LIBRARY, RUNNER, FRAMEWORK, PLUMBING = range(5)
MAX_FRAMES, MAX_USER_FRAMES, MAX_SITES = 100, 16, 1 << 15

OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_GENERATED = ("<frozen", "<eval_with_key>")
_RUNNERS = tuple(
    f"{folder}{name}{os.sep}" for folder in _INSTALLED for name in ("_pytest", "IPython")
)
# By the ids of a stack's code objects. Each entry keeps those alive.
_sites: dict[tuple[int, ...], tuple[CallSite, object]] = {}


class Roles(dict[str, int]):
    """The role of each file, cached."""

    def __init__(self) -> None:
        super().__init__()
        self._declared: dict[str, int] = {OWN_FILES: PLUMBING}

    def declare(self, prefix: str, role: int) -> None:
        if self._declared.get(prefix) != role:
            self._declared[prefix] = role
            if any(file.startswith(prefix) for file in list(self)):
                self.clear()
                _sites.clear()

    def is_declared(self, file: str, role: int) -> bool:
        return self[file] == role and file.startswith(tuple(self._declared))

    def __missing__(self, file: str) -> int:
        if prefixes := [prefix for prefix in self._declared if file.startswith(prefix)]:
            role = self._declared[max(prefixes, key=len)]
        elif any(folder in file for folder in _INSTALLED):
            role = RUNNER if any(folder in file for folder in _RUNNERS) else LIBRARY
        elif file.startswith(_PYTHON + _GENERATED):
            role = PLUMBING
        else:
            role = LIBRARY if _is_installed_beside(file) else USER
        self[file] = role
        return role


def _is_installed_beside(file: str) -> bool:
    """Whether its package was installed in a folder of the path, as by `pip install --target`."""
    for folder in sys.path:
        if isinstance(folder, str) and folder and file.startswith(folder + os.sep):
            package, is_nested, _ = file[len(folder) + 1 :].partition(os.sep)
            if is_nested and glob.glob(f"{glob.escape(package)}-*.dist-info", root_dir=folder):
                return True
    return False


roles = Roles()


class Instruction(NamedTuple):
    """A bytecode instruction. Its line is looked up only if a report needs it."""

    code: CodeType
    offset: int

    def span(self) -> tuple[int | None, ...]:
        """First line, last line, first column, last column."""
        return _positions(self.code)[max(self.offset, 0) // 2]

    def place(self) -> Place:
        file, line = self.code.co_filename, self.span()[0] or self.code.co_firstlineno
        source = linecache.getline(file, line).strip()
        name = notebooks.cell_name(file) or (
            os.path.abspath(file) if os.path.exists(file) else file
        )
        return Place(name, line, source, self.code.co_name)

    def __reduce__(self) -> tuple[type, tuple[Place]]:
        return _RemoteInstruction, (self.place(),)


@functools.lru_cache(maxsize=512)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


class _RemoteInstruction(NamedTuple):
    """An `Instruction` from another process. Code objects cannot be pickled."""

    known: Place

    def place(self) -> Place:
        return self.known


class CallSite(NamedTuple):
    user: Instruction | None = None
    inner: Instruction | None = None
    entry: str = ""  # the library function that the user's line called
    frames: tuple[Instruction, ...] = ()  # the innermost first, without plumbing

    def place(self) -> Place:
        instruction = self.user or self.inner
        return instruction.place() if instruction else Place()

    def inner_place(self) -> Place | None:
        return self.inner.place() if self.user and self.inner else None

    def library_place(self) -> Place | None:
        """`inner_place`, if that is a library's line, and not the framework's."""
        return self.inner_place() if self.inner and _role(self.inner) <= LIBRARY else None

    def stack(self) -> tuple[Place, ...]:
        """The outermost frame first, as in a traceback."""
        if id(self) not in _stacks:
            if len(_stacks) > MAX_SITES:
                _stacks.clear()
            # A line of a hand-written backward is not among the frames of its forward call.
            backward = [self.inner] if self.inner and self.inner not in self.frames else []
            _stacks[id(self)] = tuple(f.place() for f in [*self.frames[::-1], *backward]), self
        return _stacks[id(self)][0]

    def called_from(self, outer: CallSite) -> CallSite:
        """Combine this site, of the inner frames of a stack, with that of its outer frames."""
        has_them = outer.frames[:1] and outer.frames[0] in self.frames[-len(outer.frames) :][:1]
        frames = self.frames if has_them else (*self.frames, *outer.frames)[:MAX_FRAMES]
        if self.user is not None:
            return self._replace(frames=frames)
        inner = self.inner
        if inner is None or (outer.inner and _role(outer.inner) < _role(inner)):
            inner = outer.inner
        return CallSite(outer.user, inner, outer.entry or self.entry, frames)


NOWHERE = CallSite()
_stacks: dict[int, tuple[tuple[Place, ...], CallSite]] = {}


def _role(instruction: Instruction) -> int:
    return roles[instruction.code.co_filename]


def site_of(
    frame: FrameType | None, stop: FrameType | None = None, outer: CallSite = NOWHERE
) -> CallSite:
    """The innermost user frame, and the library code that it was running.

    `inner` is the innermost LIBRARY frame, or if there is none, the innermost FRAMEWORK frame.
    `outer` is the site of the frames from `stop` on. The same stack gives the same object.
    """
    key, users, current = [id(outer)], 0, frame
    while current is not None and current is not stop:
        code = current.f_code
        role = roles[code.co_filename]
        if role != PLUMBING:
            if role == RUNNER and users:
                break
            key += id(code), current.f_lasti
            if role == USER:
                users += 1
                if code.co_name == "<module>" or users == MAX_USER_FRAMES:
                    break
        current = current.f_back
    if (known := _sites.get(whole := tuple(key))) is None:
        if len(_sites) > MAX_SITES:
            _sites.clear()
        shown = (f for f in frames_from(frame) if roles[f.f_code.co_filename] != PLUMBING)
        frames = [Instruction(f.f_code, f.f_lasti) for f in itertools.islice(shown, len(key) // 2)]
        known = _sites[whole] = _site_from(frames).called_from(outer), (frames, outer)
    return known[0]


def _site_from(frames: list[Instruction]) -> CallSite:
    user = next((frame for frame in frames if _role(frame) == USER), None)
    beneath = list(itertools.takewhile(lambda frame: frame is not user, frames))
    names = [frame.code.co_name for frame in beneath if not _is_decorator(frame.code.co_name)]
    inner = min(beneath, key=lambda frame: _role(frame) == FRAMEWORK, default=None)
    return CallSite(user, inner, names[-1] if names else "", tuple(frames))


def site_of_error(error: BaseException) -> CallSite:
    """As `site_of`, for the frames in a traceback. Their `f_lasti` may have moved on."""
    site, entry = CallSite(), error.__traceback__
    while entry is not None:
        here = Instruction(entry.tb_frame.f_code, entry.tb_lasti)
        if _role(here) == USER:
            site = CallSite(here, frames=(here, *site.frames))
        elif _role(here) != PLUMBING:
            site = site._replace(inner=here, frames=(here, *site.frames))
        entry = entry.tb_next
    return site


def _is_decorator(function: str) -> bool:
    return "wrap" in function or "decorate" in function


def excerpt(file: str, line: int, source: str) -> Excerpt | None:
    """The lines around `line`. None if the file no longer has `source` there."""
    if not source or linecache.getline(file, line).strip() != source:
        return None
    first = max(line - 3, 1)
    lines = [text.rstrip().expandtabs(4) for text in linecache.getlines(file)[first - 1 : line + 2]]
    text = textwrap.dedent("\n".join(lines)).rstrip()
    return Excerpt(first + len(text) - len(text.lstrip("\n")), text.lstrip("\n").split("\n"))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def hide_own_frames(error: BaseException | None, seen: set[int] | None = None) -> None:
    """Remove finitely's frames from a traceback, so that it looks as it would without the guard."""
    seen = set() if seen is None else seen
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(OWN_FILES):
            kept.append(entry)
        entry = entry.tb_next
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
    error.__traceback__ = kept[0] if kept else None
    for other in (error.__cause__, error.__context__):
        hide_own_frames(other, seen)
