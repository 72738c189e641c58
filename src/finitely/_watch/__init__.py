"""`finitely.watch`: one scan on a clean step, and a replay under the guard on a bad one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from finitely._report.finding import Finding
    from finitely._watch.watched import Watched

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def watch(
    model: Any,
    optimizer: Any,
    on_harm: str = "raise",
    scaler: Any = None,
    save_to: str | os.PathLike[str] | None = None,
    *,
    keep: int = 3,
    max_skips: int = 50,
    on_finding: Callable[[Finding], object] | None = None,
    group: Any = None,
    spikes: str | None = None,
) -> Callable[[Callable[Arguments, Result]], Watched[Arguments, Result]]:
    """Decorate a function that runs the forward and backward pass, and returns the loss.

    When the loss, a gradient or a buffer is not finite, the call is replayed under the guard to
    find the origin. `on_harm` is then `"raise"`, `"warn"` (log it and go on) or `"skip"` (log it,
    and make the next `optimizer.step()` change nothing, up to `max_skips` times in a row).
    `model` and `optimizer` may be lists. The last `keep` bad steps are saved in the folder
    `save_to`. `on_finding` is called on each bad step. `group` holds the ranks that skip together,
    by default those of a distributed model. With `spikes="warn"` or `"skip"`, a step whose loss or
    gradient norm is far above its recent range is reported and saved too.
    """
    from finitely._watch.adapter import adapter_for
    from finitely._watch.options import Options
    from finitely._watch.watched import Watched

    options = Options(on_harm, save_to, keep, max_skips, on_finding, spikes)
    adapter = adapter_for(model, optimizer, scaler, group)
    return lambda function: Watched(function, adapter, options)
