"""Schedules of the learning rate, as in `torch.optim.lr_scheduler`.

As there, a step changes the rate that it finds, so schedules on one optimizer combine.
`LambdaLR` and `OneCycleLR` override it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.optim.base import Optimizer
from pocketgraph.schema.errors import require

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "StepLR",
]


class LRScheduler:
    """A subclass gives `get_lr`: the rate of each group for the epoch `last_epoch`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, -1
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        require(context.trace is None, "a schedule cannot be captured; call its step() outside the function")
        self.last_epoch += 1
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_epoch, self.base_lrs = state_dict["last_epoch"], list(state_dict["base_lrs"])


class LambdaLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    ) -> None:
        self.lr_lambdas = [lr_lambda] * len(optimizer.param_groups) if callable(lr_lambda) else list(lr_lambda)
        require(len(self.lr_lambdas) == len(optimizer.param_groups), "give one lr_lambda, or one for each group")
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class StepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        falls = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma if falls else rate for rate in self.get_last_lr()]


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma ** self.milestones.count(self.last_epoch) for rate in self.get_last_lr()]


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self.get_last_lr()
        before, now = ((1 + math.cos(math.pi * t / self.T_max)) / 2 for t in (self.last_epoch - 1, self.last_epoch))
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # Out of the trough, where a ratio has no meaning.
            pairs = zip(self.get_last_lr(), self.base_lrs, strict=True)
            return [rate + (base - self.eta_min) * now for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self.get_last_lr()]


class LinearLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        require(0 < start_factor <= 1 and 0 <= end_factor <= 1, "give factors from 0 to 1, and a first one above 0")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        def factor(epoch: int) -> float:
            return self.start_factor + (self.end_factor - self.start_factor) * epoch / (self.total_iters or 1)

        if self.last_epoch > self.total_iters:
            return self.get_last_lr()
        change = factor(self.last_epoch) / (factor(self.last_epoch - 1) if self.last_epoch else 1)
        return [rate * change for rate in self.get_last_lr()]


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and then falls far below where it began. Momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        require(self.total_steps > 0, "give total_steps, or epochs and steps_per_epoch, above 0")
        require(anneal_strategy in ("cos", "linear"), f"anneal_strategy is {anneal_strategy!r}; give 'cos' or 'linear'")
        require(0 <= pct_start <= 1, f"pct_start is {pct_start}; give a number from 0 to 1")
        has_momentum = {"momentum", "betas"} & optimizer.defaults.keys()
        require(has_momentum or not cycle_momentum, "this optimizer has no momentum; give cycle_momentum=False")
        self.cycle_momentum, self._is_linear, rise = cycle_momentum, anneal_strategy == "linear", pct_start
        self._phases = [(rise * self.total_steps - 1, "max_lr", "base_momentum")]
        """For each, its last step and the settings that hold the rate and the momentum there."""
        self._phases += [(2 * rise * self.total_steps - 2, "initial_lr", "max_momentum")] * three_phase
        self._phases += [(self.total_steps - 1, "min_lr", "max_momentum")]
        settings = (_for_each_group(optimizer, x) for x in (max_lr, base_momentum, max_momentum))
        for group, peak, least, most in zip(optimizer.param_groups, *settings, strict=True):
            group.update(max_lr=peak, initial_lr=peak / div_factor, min_lr=peak / div_factor / final_div_factor)
            group.update(base_momentum=least, max_momentum=most)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        require(self.last_epoch <= self.total_steps, f"the schedule has only {self.total_steps} steps; give it more")
        points = [(0.0, "initial_lr", "max_momentum"), *self._phases]
        at = next((i for i, phase in enumerate(self._phases) if self.last_epoch <= phase[0]), len(self._phases) - 1)
        (start, rate_from, momentum_from), (end, rate_to, momentum_to) = points[at : at + 2]
        part = (self.last_epoch - start) / (end - start or 1)
        part = part if self._is_linear else (1 - math.cos(math.pi * part)) / 2
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = group[momentum_from] + (group[momentum_to] - group[momentum_from]) * part
            group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
        return [group[rate_from] + (group[rate_to] - group[rate_from]) * part for group in self.optimizer.param_groups]


class ReduceLROnPlateau(LRScheduler):
    """`step(metric)` lowers the rate once the metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        require(mode in ("min", "max") and threshold_mode in ("rel", "abs"), "the modes are min or max, and rel or abs")
        require(factor < 1, f"factor is {factor}; give a number below 1")
        self.optimizer, self.mode, self.factor, self.patience, self.eps = optimizer, mode, factor, patience, eps
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self.min_lrs, self.best = _for_each_group(optimizer, min_lr), math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        current, sign = float(metrics), 1 if self.mode == "max" else -1
        margin = sign * self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if sign * current > sign * bar:
            self.best, self.num_bad_epochs = current, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group, least in zip(self.optimizer.param_groups, self.min_lrs, strict=True):
                if group["lr"] - (lower := max(group["lr"] * self.factor, least)) > self.eps:
                    group["lr"] = lower

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update((name, state_dict[name]) for name in self.state_dict())


def _for_each_group(optimizer: Optimizer, setting: float | Sequence[float]) -> list[float]:
    count = len(optimizer.param_groups)
    each = list(setting) if isinstance(setting, Sequence) else [setting] * count
    require(len(each) == count, f"give one number, or one for each of the {count} groups, not {len(each)}")
    return each
