"""The README's chart: for each case, a bar for each runtime's speed, with LiteRT's as 1."""

from collections.abc import Iterator, Mapping
from xml.sax.saxutils import escape

from benchmarks.speed.contenders import LITERT, ONNX_RUNTIME, OPENVINO, OURS
from benchmarks.speed.race import Outcome

_COLOURS = {OURS: "#1f6feb", LITERT: "#6e7781", ONNX_RUNTIME: "#a2abb5", OPENVINO: "#d0d7de"}
_WIDTH, _LEFT, _TOP, _PANEL, _BAR, _GROUP = 760, 130, 84, 310, 10, 54


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, width: float, runtime: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{_BAR - 1}" fill="{_COLOURS[runtime]}"/>'


def _speeds(outcomes: Mapping[str, Outcome]) -> dict[str, float]:
    """The ONNX peers ran another of our files, so they are placed by their ratio to that."""
    ours = outcomes[LITERT].speed
    return {OURS: ours} | {peer: ours / outcome.speed for peer, outcome in outcomes.items()}


def _shapes(results: Mapping[tuple[str, str], Mapping[str, Outcome]], names: list[str], title: str) -> Iterator[str]:
    speeds = {case: _speeds(outcomes) for case, outcomes in results.items()}
    unit = (_PANEL - 50) / max(max(found.values()) for found in speeds.values())
    yield _text(12, 22, title, 'font-size="14" font-weight="600"')
    for i, runtime in enumerate(_COLOURS):
        yield _bar(_LEFT + 130 * i, 38, 18, runtime) + _text(_LEFT + 130 * i + 24, 47, runtime)
    for row, name in enumerate(names):
        yield _text(_LEFT - 10, _TOP + row * _GROUP + 2.4 * _BAR, name, 'text-anchor="end"')
    for column, precision in enumerate(dict.fromkeys(precision for _, precision in speeds)):
        left = _LEFT + column * _PANEL
        yield _text(left, _TOP - 10, precision, 'font-weight="600"')
        for row, name in enumerate(names):
            for i, (runtime, speed) in enumerate(speeds.get((name, precision), {}).items()):
                top, weight = _TOP + row * _GROUP + i * _BAR, 700 if runtime == OURS else 400
                yield _bar(left, top, speed * unit, runtime)
                yield _text(left + speed * unit + 4, top + 8, f"{speed:.2f}", f'font-size="9" font-weight="{weight}"')


def draw(results: Mapping[tuple[str, str], Mapping[str, Outcome]], title: str) -> str:
    """`results` is by model and precision."""
    names = list(dict.fromkeys(name for name, _ in results))
    size = f'width="{_WIDTH}" height="{_TOP + len(names) * _GROUP}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *_shapes(results, names, title), "</svg>\n"])
