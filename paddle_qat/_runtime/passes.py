"""What the sites of one model share during a forward pass: its boundaries and the step counter."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle import places
from .._paddle.attributes import get_own, set_own
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.hooks import add_hook
from .._paddle.recompute import is_recomputing
from .._paddle.state import ExactState
from .._paddle.threads import PerThread
from .dataflow import realign_loaded
from .sync import RangeSync


class Switch:
    """What ``disabled`` turns off. A copy that is made meanwhile is not inside that context."""

    enabled = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"enabled": True}


class StepCounter(ExactState):
    """The number of training passes so far, the one under way included."""

    _is_traced = False
    """Whether a program exists that counts without telling Python."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", paddle.zeros([1], "int64"))

    def tick(self) -> None:
        paddle.assign(self.steps + 1, self.steps)
        self._is_traced |= is_tracing()
        if "steps" in self.host_copies:
            self.host_copies["steps"] += 1

    def has_reached(self, step: int) -> bool | Tensor:
        """A traced program outlives the step that it was traced in, so it gets a tensor."""
        steps = self.steps
        if is_tracing():
            return (steps >= step).reshape([])
        known = {} if self._is_traced or places.is_on_cpu(steps) else self.host_copies
        if "steps" not in known:
            known["steps"] = steps.item()
        return known["steps"] >= step


class ForwardPass(Switch):
    """Hooks on the quantized model. Parts of the model can still be called on their own."""

    is_open = PerThread(lambda _: False)
    ran: PerThread[dict[str, bool]] = PerThread(lambda _: {})
    shared_results: PerThread[dict[str, tuple[Tensor, Tensor]]] = PerThread(lambda _: {})
    is_training = PerThread(lambda _: False)
    folds: Sequence[Any] = ()
    was_loaded = False

    def __init__(self) -> None:
        self.counter: StepCounter | None = None
        self.sync: RangeSync | None = None
        self.watches: list[Callable[[], str | None]] = []
        """Checks to make before each pass. Each may return a warning."""
        self.repeated: list[Any] = []
        """The ports of layers that have a range for each call."""
        self.needs_whole_call: str | None = None
        """A warning for a part that is called before the whole model ever was."""
        self._warned: dict[str, bool] = {}
        self._ran_in_step: dict[str, bool] = {}

    def attach(self, model: nn.Layer) -> None:
        set_own(model, _forward_passes=[*get_own(model, "_forward_passes", ()), self])
        add_hook(model, self.begin, pre=True, first=True)
        add_hook(model, self.end, pre=False, first=False, always=True)

    def notice_edits(self, model: nn.Layer) -> None:
        if self.was_loaded and not is_tracing():
            realign_loaded(model)
            self.was_loaded = False
        for watch in self.watches:
            if message := watch():
                self.warn_once(message)

    @entry_point
    def begin(self, model: nn.Layer, args: Any, kwargs: Any = None) -> None:
        self.notice_edits(model)
        self.is_open, self.is_training = self.enabled, model.training
        self.ran = {}
        for ports in self.repeated:
            ports.order.begin()
        for fold in self.folds:
            fold.is_waiting = False
        if is_recomputing():
            return
        if self.counter is not None and model.training and self.enabled:
            self.counter.tick()
        if self.sync is not None and model.training and self.enabled and not is_tracing():
            self.sync.begin()

    @entry_point
    def end(self, model: nn.Layer, args: Any, output: Any) -> None:
        succeeded = self.is_open and output is not None
        self.is_open = False
        self.shared_results = {}
        if self.sync is not None:
            self.sync.end(succeeded)
        for fold in self.folds:
            if succeeded and fold.is_waiting and not model.training:
                self.warn_once(fold.suspend())
        for ports in self.repeated:
            if not succeeded:
                ports.order.begin()
            elif ports.order.finish(self.is_training):
                ports.warn_of_other_calls()

    def note_training_call(self, site: str) -> None:
        """Count steps when the model's hooks do not run: a step ends where a site comes again."""
        if self.is_open or self.counter is None or is_tracing() or is_recomputing():
            return
        if site in self._ran_in_step or not self._ran_in_step:
            self._ran_in_step = {}
            self.counter.tick()
        self._ran_in_step[site] = True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned[message] = True
            warnings.warn(message, stacklevel=2)
