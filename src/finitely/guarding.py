"""`finitely.guard`: the same guard for every framework, in every thread and child process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from finitely.errors import NonFiniteError

if TYPE_CHECKING:
    from finitely.report.finding import Finding
    from finitely.tracing.peers import Peers
    from finitely.tracing.session import Session
    from finitely.tracing.settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])

# The module that attaches a guard to each framework, by the framework's name.
FRAMEWORKS = {"torch": "finitely.torch.guard", "paddle": "finitely.paddle.guard"}


class Attachment(Protocol):
    """A guard's hold on one framework."""

    session: Session

    def hooks(self) -> AbstractContextManager[None]:
        """The hooks that serve the whole process. They may be entered many times over."""

    def this_thread(self) -> AbstractContextManager[None]: ...

    def moved_to(self, process: Any) -> None:
        """This is now a child process, running `process`."""


class _Active(threading.local):
    guard: Guard | None = None


_active = _Active()


def active_guard() -> Guard | None:
    guard = _active.guard  # a pool's thread may outlive the guard that it began under
    return guard if guard is not None and guard._entries else None


def guard(
    on_harm: str = "raise",
    strict: bool = False,
    enabled: bool = True,
    steps: range | None = None,
    ops: Sequence[str] | None = None,
    modules: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    deferred: bool | None = None,
    check_inputs: bool = False,
) -> Guard:
    """Remember where each NaN and Inf is born, and report the one that does harm.

    Use it in a `with` statement or as a decorator. `on_harm="raise"` raises `NonFiniteError`;
    `"warn"` warns once for each origin and goes on. `strict` counts every non-finite output as
    harm. `steps` limits the guard to a range of optimizer steps. `ops`, `modules` and `ignore`
    are glob patterns that choose which origins are reported. `check_inputs` also reports an op
    that changes an input which it does not declare as written.
    """
    from finitely.tracing.settings import Settings

    if callable(on_harm):
        raise TypeError("guard: as a decorator it needs brackets: @finitely.guard()")
    if not any(map(importlib.util.find_spec, FRAMEWORKS)):
        raise ModuleNotFoundError(NO_FRAMEWORK, name="torch")
    filters = steps, ops, modules, ignore
    return Guard(Settings(on_harm, strict, *filters, deferred, check_inputs=check_inputs), enabled)


NO_FRAMEWORK = (
    "the guard needs PyTorch or Paddle; `pip install torch` or `pip install paddlepaddle`"
)


class Guard:
    """It can be entered again and again, and goes on counting steps."""

    def __init__(self, settings: Settings, enabled: bool = True) -> None:
        from finitely.children import Children

        self.settings = settings
        self.findings: list[Finding] = []
        self.attachments: dict[str, Attachment] = {}
        self.children = Children(self)
        self._enabled = enabled
        self._entries: list[tuple[threading.Thread, ExitStack]] = []
        self._inner_guards = 0
        self._refusals: dict[str, str] = {}
        self._raised_elsewhere: Finding | None = None

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = bool(value)
        self._refresh()

    @property
    def notes(self) -> list[str]:
        """Computed NaNs that did no harm, and other things worth knowing."""
        notes = [note for session in self.sessions() for note in session.inquest.notes()]
        return [*notes, *self._refusals.values()]

    def sessions(self) -> list[Session]:
        return [attachment.session for attachment in self.attachments.values()]

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(Function, guarded)

    def __enter__(self) -> Guard:
        from finitely.children import inheriting
        from finitely.patching import once_imported

        thread, stack = threading.current_thread(), ExitStack()
        self._entries.append((thread, stack))
        if _active.guard is not self:
            stack.enter_context(self._in_charge())
            stack.enter_context(inheriting())
            for name in FRAMEWORKS:
                attach = functools.partial(self._attach, name, thread, stack)
                stack.enter_context(once_imported(name, attach))
        self._refresh()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from finitely.tracing.sites import hide_own_frames

        hide_own_frames(error)
        # A generator or a task may be resumed in another thread than it began in.
        entry = (self._own_entries() or self._entries)[-1]
        try:
            if len(self._entries) == 1:
                self.finish(error)
        finally:
            self._entries.remove(entry)
            entry[1].close()
            self._refresh()

    def _own_entries(self) -> list[tuple[threading.Thread, ExitStack]]:
        return [entry for entry in self._entries if entry[0] is threading.current_thread()]

    def finish(self, error: BaseException | None) -> None:
        """Apply the rules that wait for the end."""
        elsewhere, self._raised_elsewhere = self._raised_elsewhere, None
        if isinstance(error, KeyboardInterrupt) or (
            isinstance(error, NonFiniteError) and error.finding
        ):
            return
        # A library may catch our error and quote it in one of its own, as load_state_dict does.
        if isinstance(error, Exception) and self.settings.on_harm == "raise":
            elsewhere = next((f for f in self.findings if f.harm.summary in str(error)), elsewhere)
        if elsewhere is not None:
            self.react(elsewhere)
        self.children.collect()
        for session in self.sessions():
            session.attend(session.finish, error)

    def deliver(self, *findings: Finding) -> None:
        """Take findings from a session or from child processes."""
        news = []
        for finding in findings:
            earlier = next((known for known in self.findings if known.key == finding.key), None)
            if earlier is None:
                self.findings.append(finding)
                self.children.send_up(finding)
            else:
                earlier.ranks = sorted({*earlier.ranks, *finding.ranks})
            if earlier is None or self.settings.on_harm == "raise":
                news.append(finding)
        for finding in news:
            self.react(finding)

    def joined(self, peers: Peers) -> None:
        """This process has become one rank of a job."""

    def react(self, finding: Finding) -> None:
        if self.settings.on_harm == "warn":
            if not self.children.is_child:
                warnings.warn(str(finding), RuntimeWarning, stacklevel=2)
            return
        if self.children.is_child and self.children.is_supervised:
            raise SystemExit(3)  # the parent prints the report
        if not self._own_entries():
            self._raised_elsewhere = finding
        raise NonFiniteError(str(finding), finding)

    @contextmanager
    def in_thread(self) -> Iterator[None]:
        """Guard a thread that guarded code has started."""
        _active.guard = self
        with ExitStack() as stack:
            for attachment in list(self.attachments.values()):
                stack.enter_context(attachment.this_thread())
            yield

    def check_failed(self, nest: object, message: str) -> None:
        for session in self.sessions():
            if session.live:
                session.attend(session.check_failed, nest, message)

    @contextmanager
    def _in_charge(self) -> Iterator[None]:
        """An inner guard stands in for the outer one until it ends."""
        outer, _active.guard = _active.guard, self
        if outer is not None:
            outer._inner_guards += 1
            outer._refresh()
        try:
            yield
        finally:
            _active.guard = outer
            if outer is not None:
                outer._inner_guards -= 1
                outer._refresh()

    def _attach(self, name: str, thread: threading.Thread, stack: ExitStack) -> None:
        try:
            module = importlib.import_module(FRAMEWORKS[name])
            attachment = self.attachments.get(name) or module.Attachment(self)
            stack.enter_context(attachment.hooks())
        except Exception as error:  # most likely a release whose private parts have moved
            self._refusals[name] = (
                f"finitely cannot guard this {name}, so nothing is checked: {error!r}"
            )
            return warnings.warn(self._refusals[name], RuntimeWarning, stacklevel=2)
        self.attachments[name] = attachment
        if threading.current_thread() is thread:
            stack.enter_context(attachment.this_thread())
        else:
            remark = f"{name} was first imported by another thread, so it was not guarded."
            attachment.session.inquest.remarks[remark] = None
        self._refresh()

    def _refresh(self) -> None:
        for session in self.sessions():
            session.enabled = self._enabled and bool(self._entries) and not self._inner_guards
            session.refresh()
