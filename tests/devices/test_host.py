import sys
from pathlib import Path

import pytest

from pocketgraph.devices import host


def pretend(patch: pytest.MonkeyPatch, folder: Path, megahertz: list[int], usable: range, quota: str = "max") -> None:
    for core, speed in enumerate(megahertz):
        (folder / f"cpu{core}/cpufreq").mkdir(parents=True)
        (folder / f"cpu{core}/cpufreq/cpuinfo_max_freq").write_text(f"{speed}000\n")
    (folder / "cpu.max").write_text(f"{quota} 100000\n")
    patch.setattr(sys, "platform", "linux")
    patch.setattr(host, "_CPU_FOLDER", folder)
    patch.setattr(host, "_CGROUP_QUOTA", folder / "cpu.max")
    patch.setattr(host, "usable_cores", lambda: tuple(usable))


@pytest.mark.parametrize(
    ("megahertz", "usable", "big"),
    [
        ([1800] * 4 + [2400] * 3 + [3000], range(8), (4, 5, 6, 7)),
        ([1800] * 6 + [2200] * 2, range(8), (6, 7)),
        ([1800] * 4 + [2400] * 4, range(4), (0, 1, 2, 3)),  # A background app is kept to the little cores.
        ([4600, 4800, 4600, 4900], range(4), (0, 1, 2, 3)),  # A desktop's favoured cores.
        ([3530] * 6 + [4320] * 2, range(8), tuple(range(8))),  # No little cores.
        ([], range(3), (0, 1, 2)),  # The speeds cannot be read.
    ],
)
def test_big_cores(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path, megahertz: list[int], usable: range, big: tuple[int, ...]
) -> None:
    pretend(monkeypatch, tmp_path, megahertz, usable)
    assert host.big_cores() == big
    assert set(host.little_cores()) == set(usable) - set(big)
    assert host.default_threads() == len(big)


@pytest.mark.parametrize(
    ("megahertz", "capacities", "threads"),
    [
        ([3530] * 6 + [4320] * 2, [740] * 6 + [1024] * 2, 8),
        ([], [830] * 6 + [1024] * 2, 8),
        ([2000] * 6 + [2100] * 2, [380] * 6 + [1024] * 2, 2),  # Little cores at nearly the big ones' clock.
    ],
)
def test_capacities_count_where_the_kernel_gives_them(monkeypatch, tmp_path, megahertz, capacities, threads):
    pretend(monkeypatch, tmp_path, megahertz, range(8))
    for core, capacity in enumerate(capacities):
        (tmp_path / f"cpu{core}").mkdir(exist_ok=True)
        (tmp_path / f"cpu{core}/cpu_capacity").write_text(f"{capacity}\n")
    assert host.default_threads() == threads


def test_threads_keep_within_a_containers_quota(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    pretend(monkeypatch, tmp_path, [], range(64), quota="150000")
    assert host.default_threads() == 2


def test_android_is_known_by_its_python_and_not_by_a_variable(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys, "platform", "android")
    assert host.system() == "Android"
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("ANDROID_ROOT", "/opt/android")
    assert not host.is_android()
    monkeypatch.setattr(sys, "getandroidapilevel", lambda: 24, raising=False)
    assert host.system() == "Android"
