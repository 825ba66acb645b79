"""What a model is compiled for (device profiles) and what this machine really has (`devices.host`).

Every interpreter imports `devices.host` as it starts, so the profiles and their TOML parser load only on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pocketgraph.devices.loader import builtin_names, load_profile, parse_profile
    from pocketgraph.devices.profile import Accelerator, Cpu, Gpu, Npu, Profile

__all__ = ["Accelerator", "Cpu", "Gpu", "Npu", "Profile", "builtin_names", "load_profile", "parse_profile"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pocketgraph.devices import loader, profile

    return getattr(profile if name[0].isupper() else loader, name)
