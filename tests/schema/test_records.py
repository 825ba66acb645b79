"""A record must behave as the frozen dataclass that it stands for."""

import copy
import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, replace

import pytest


def family(decorate):
    @decorate
    class Point:
        x: int
        y: int = 2

        def __post_init__(self):
            if self.x < 0:
                raise ValueError

    @decorate
    class Labelled(Point):
        label: str = ""

    return Point, Labelled


@pytest.mark.parametrize("decorate", [record, dataclass(frozen=True)], ids=["record", "dataclass"])
def test_both_behave_alike(decorate):
    point, labelled = family(decorate)
    made = labelled(label="a", x=1)
    assert list(vars(made).items()) == list(asdict(made).items()) == [("x", 1), ("y", 2), ("label", "a")]
    assert repr(made).endswith("Labelled(x=1, y=2, label='a')")
    assert made == copy.deepcopy(made) == replace(labelled(1), label="a") != labelled(1, 3, "a")
    assert len({point(1), point(1, y=2), labelled(1), point(2)}) == 3
    with pytest.raises(FrozenInstanceError):
        made.x = 2
    with pytest.raises(FrozenInstanceError):
        del made.x
    with pytest.raises(ValueError):  # noqa: PT011 (it has no message)
        labelled(-1)
    for positional, named in ((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"z": 1}):
        with pytest.raises(TypeError):
            point(*positional, **named)


@dataclass(frozen=True)
class Empty:
    pass


def test_a_record_without_fields_survives_pickling():
    assert pickle.loads(pickle.dumps(Empty())) == Empty()
