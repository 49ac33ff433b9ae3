"""Applies hpsearch's timing rules to a training loop that another library drives."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback

from hpsearch.core.timing import Budget, Step, has_diverged, is_enough
from hpsearch.worker.devices import Cpu, Cuda
from hpsearch.worker.group import agreed_step
from hpsearch.worker.reporting import note_step

WATCHED_STEPS = 2  # optimizers create their state in the first step, so the second is the first to reach the peak


class Clock(ExitStack):
    """Watches memory in the first steps, and then times each step from the previous one's end, with data loading."""

    def __init__(self, host: Cpu | Cuda, budget: Budget, on_progress: Callable[[], None]) -> None:
        super().__init__()
        self._host, self._budget, self.on_progress = host, budget, on_progress
        self.steps: list[Step] = []
        self._ended, self._applied, self._last = 0, 0, time.perf_counter()
        self.enter_context(host.watching_memory())

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error:
            note_step(error, self._ended)
        super().__exit__(kind, error, trace)

    def step_ended(self, loss_parts: Sequence[Tensor], applied: bool = True, share: int = 1) -> bool:
        """Records a step, and returns whether enough have run. `share` is how many optimizer steps it stood for."""
        self._host.synchronize()
        seconds = (time.perf_counter() - self._last) / share
        step = agreed_step(seconds, applied, [sum(part.item() for part in loss_parts) / share], self._host)
        print(f"step: {step.seconds:.4f} s, loss {step.loss:.4f}{'' if applied else ', skipped'}", flush=True)
        self._ended += 1
        self._applied += applied
        # The timing rules drop one warm-up step. Here there are two, so the first is not recorded.
        if self._applied != 1 or not applied or has_diverged([step]):
            self.steps.append(step)
        if applied and self._applied == WATCHED_STEPS:
            self.close()
            self.enter_context(self._host.watching_sensors())
        self.on_progress()
        self._last = time.perf_counter()
        return is_enough(self.steps, self._budget)


class ShowingProgress(TorchFunctionMode):
    """Reports every torch call as progress, since building a large model can take longer than the stall limit."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        super().__init__()
        self._on_progress = on_progress

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._on_progress()
        return func(*args, **(kwargs or {}))


class Stopwatch(TrainerCallback):
    def __init__(self, clock: Clock, trainer: Any) -> None:
        """Takes each loss from training_step, since the Trainer filters NaN out of what it logs."""
        self._clock, self._trainer = clock, trainer
        self._loss_parts: list[Tensor] = []
        training_step = trainer.training_step

        def keeping_loss(*arguments: Any, **options: Any) -> Tensor:
            self._loss_parts.append(training_step(*arguments, **options))
            return self._loss_parts[-1]

        trainer.training_step = keeping_loss

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._clock.on_progress()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        applied = not self._trainer.accelerator.optimizer_step_was_skipped
        control.should_training_stop = self._clock.step_ended(self._loss_parts, applied)
        self._loss_parts.clear()
