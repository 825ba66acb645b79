"""Each converter against PyTorch. A family's cases are exported as one module, since an export has a fixed cost."""

from functools import cache
from itertools import islice

import pytest

from pocketgraph.converter import passes
from tests.converter.formats.pytorch.support import assert_same, imported, normal, results, torch
from tests.support import run_reference

F = torch.nn.functional
WEIGHT, VOLUME_WEIGHT, ROW = normal(6, 2, 2, 3), normal(4, 2, 2, 2, 3), normal(5)
SIGNAL_WEIGHT, WEIGHTS_OF_PAIRS = normal(3, 7, 2), normal(3, 5, 5)


def spectrum(x):
    return torch.fft.rfft(x)


def real(z):
    return torch.view_as_real(z.resolve_conj())


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def through_a_view(x):
    y = x.clone()
    y.transpose(0, 1)[1:, ::2].mul_(3).relu_()
    return y


# Each function takes floats of shape (2, 4, 5), and int64 from -3 to 3 of the same shape.
ARITHMETIC = {
    "promotion": lambda x, n: (n / 2, n * 0.5, n + x, (n > 0) + n, n > 0.5, n.int() * n, (n > 0) + (x > 0)),
    "division": lambda x, n: (n // 2, n % -2, torch.fmod(n, 2), torch.div(n, -2, rounding_mode="trunc"), x // 0.3),
    "powers": lambda x, n: (x**2, x**3, x.abs() ** -0.5, 2**x, n**2, x.abs() ** x),
    "bits": lambda x, n: (n & 5, n ^ n.flip(0), ~n, n << 2, n >> 1, torch.logical_and(n, x), torch.logical_not(x)),
    "clamps": lambda x, n: (x.clamp(0.5, -0.5), x.clamp(min=n), n.clamp(-1, 1.5), n.clamp(max=1), F.relu6(x * 9)),
    "signs": lambda x, n: (torch.copysign(x, -n.float()), torch.hypot(x, x + 1), torch.fmax(x.log(), n.float())),
    "rounding": lambda x, n: ((n / 2).round(), x.round(decimals=1), (x * 3).long(), x.bool(), x.frac()),
    "activations": lambda x, n: (
        *(F.gelu(x, approximate="tanh"), F.elu(x, 0.5), F.selu(x), F.mish(x), F.softplus(x, 2, 1), F.hardswish(x)),
        *(F.prelu(x, ROW[:4]), F.glu(x, 1), F.logsigmoid(x), F.hardshrink(x)),
    ),
    "fake quantization": lambda x, n: torch.fake_quantize_per_tensor_affine(x, 0.125, 3, -8, 7),
    "in place": lambda x, n: through_a_view(x),
}
REDUCTIONS = {
    "sums": lambda x, n: (x.sum(), (n > 0).sum(1), x.mean((0, -1), True), n.prod(0), (n > 2).any(2), n.all()),
    "extremes": lambda x, n: (*n.max(1), x.argmin(), x.amax((0, 2)), *x.topk(2, 1, False), *n.sort(stable=True)),
    "spread": lambda x, n: (x.var(1), x.std((1, 2), correction=0), x.norm(3, 1), F.normalize(x), x.logsumexp(1)),
    "ranks": lambda x, n: (*x.median(1), x.log().median(), *x.kthvalue(2)),
    "scans": lambda x, n: (n.cumsum(1), x.cumprod(2), *n.cummax(2), x.logcumsumexp(1)),
    "search": lambda x, n: (torch.bucketize(n, torch.tensor([-1, 0.5, 2]), right=True), torch.cdist(x, x + 1, 1)),
    "softmax": lambda x, n: (x.softmax(1), x.log_softmax(0)),
}
MOVEMENT = {
    "slices": lambda x, n: (x[:, -3:, ::2], x[1, :, -9:9], x[:, 3:1], *x.split([1, 3], 1), x.flip(0, 2)),
    "copies": lambda x, n: (x.roll((1, -7), (1, 2)), x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 1), x.tril(1)),
    "windows": lambda x, n: (x.unfold(2, 3, 2), x.diagonal(-1, 2, 1), (x.mT + 1).as_strided((2, 3), (5, 2), 1)),
    "padding": lambda x, n: [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    "cropping": lambda x, n: F.pad(n, (-1, 2, 1, -2), value=7),
    "indexing": lambda x, n: (x[:, n[0]], x[n[0] % 2, :, n[1]], x[:, n[0, 0], n[1, 0]], x.gather(2, n.abs()[:, :2])),
    "writing": lambda x, n: (
        *(written(x, (..., slice(1, None, 2)), 1), written(x, n > 0, 2), written(x, (0, torch.tensor([3, 0])), ROW)),
        *(
            x.index_copy(1, n[0, 0, :1].abs(), x[:, :1] + 1),
            x.masked_scatter(n > 0, x * 2),
            x[0].diagonal_scatter(ROW[:3], 2),
        ),
    ),
    "scatters": lambda x, n: (
        x.scatter_add(1, n.abs(), x),
        *(x.scatter_reduce(2, n.abs(), x + 1, kind, include_self=False) for kind in ("mean", "amax", "prod")),
    ),
    "bags": lambda x, n: [
        F.embedding_bag(n[0, 0].abs(), x[0], torch.tensor([0, 2, 2]), mode=mode, padding_idx=1)
        for mode in ("mean", "max")
    ],
}
LAYERS = {
    "products": lambda x, n: (x @ ROW, x @ x.mT, torch.einsum("abc,adc->bd", x, x), F.bilinear(x, x, WEIGHTS_OF_PAIRS)),
    "scaled products": lambda x, n: torch.baddbmm(x[..., :4], x, x.mT, beta=0.5, alpha=2),
    "norms": lambda x, n: (
        *(F.layer_norm(x, (4, 5)), F.rms_norm(x, (5,), ROW), F.group_norm(x, 2, ROW[:4], ROW[1:]), F.instance_norm(x)),
        F.batch_norm(x, ROW[:4], ROW[1:].abs()),
    ),
    "attention": lambda x, n: (
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, n[..., :4] > 1, scale=0.3),
        F.scaled_dot_product_attention(x.repeat(2, 1, 1)[None], x[None], x[None], enable_gqa=True),
    ),
    "spectra": lambda x, n: (
        *(real(torch.fft.fft2(x, norm="ortho")), torch.fft.irfft(spectrum(x) * 1j, 6), spectrum(x).abs()),
        torch.stft(x.flatten(1), 8, 3, 5, ROW, return_complex=True).abs(),
    ),
    "complex selection": lambda x, n: real(torch.where(n > 0, torch.complex(x, x), n)[:, n[0, 0]]),
    "complex numbers": lambda x, n: real(torch.polar(x, x + 1) / (torch.complex(x, n.float()).conj() + 2)[:, :1]),
}
# Each takes an image of shape (2, 4, 7, 6), which is also a volume of 2 channels.
IMAGES = {
    "convolution": lambda x: (
        F.conv2d(x, WEIGHT, WEIGHT[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), 2),
        F.conv1d(x[0], SIGNAL_WEIGHT, padding="same"),
        F.conv_transpose2d(x, WEIGHT[:4], None, (3, 2), (1, 0), (2, 1), 2, (1, 2)),
    ),
    "volumes": lambda x: (
        F.conv3d(x[None], VOLUME_WEIGHT[:, :1], ROW[:4], (2, 1, 2), 1, (2, 1, 1), 2),
        F.conv_transpose3d(x[None], VOLUME_WEIGHT[:2], None, (3, 1, 2), (1, 0, 1), (2, 0, 1), 2),
        F.avg_pool3d(x, 3, 2, 1, ceil_mode=True),
        *F.max_pool3d(x, 2, (1, 2, 3), 1, return_indices=True),
        F.adaptive_avg_pool3d(x, (3, 2, 1)),
    ),
    "pooling": lambda x: (
        *(
            F.max_pool2d(x, 2, 2, 1, 2, True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2, divisor_override=3),
        ),
        *(F.adaptive_avg_pool2d(x, (3, 4)), *F.adaptive_max_pool2d(x, (2, 4), True)),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    ),
    "resizing": lambda x: (
        *(
            F.interpolate(x, scale_factor=1.7, mode=mode)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        ),
        F.interpolate(x, (3, 9), mode="bilinear", align_corners=True),
        F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    ),
    "resizing that rounds back to the size, or to twice it": lambda x: (
        *(F.interpolate(x, scale_factor=(1.1, 2.1), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, scale_factor=(1.1, 30.1)),
        F.interpolate(x[None], scale_factor=(1.2, 1.1, 1.7), mode="trilinear"),
    ),
    "rearranging": lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, 2, padding=1, stride=2)),
}

_OPERANDS = normal(2, 4, 5), (normal(2, 4, 5).flip(1) * 2).long().clamp(-3, 3)
FAMILIES = [
    *((cases, _OPERANDS) for cases in (ARITHMETIC, REDUCTIONS, MOVEMENT, LAYERS)),
    (IMAGES, [normal(2, 4, 7, 6)]),
]


@cache
def outcomes(family):
    """By case: PyTorch's results, ours as imported, and ours after the passes."""
    cases, inputs = FAMILIES[family]
    model = imported(lambda *x: [function(*x) for function in cases.values()], *inputs)
    versions = [
        iter(run_reference(version, *(x.numpy() for x in inputs))) for version in (model, passes.optimize(model))
    ]
    expected = {name: results(function, *inputs) for name, function in cases.items()}
    return {
        name: (wanted, *(list(islice(found, len(wanted))) for found in versions)) for name, wanted in expected.items()
    }


@pytest.mark.parametrize(("family", "case"), [(i, name) for i, (cases, _) in enumerate(FAMILIES) for name in cases])
def test_op_gives_what_pytorch_gives(family, case):
    expected, *versions = outcomes(family)[case]
    for found in versions:
        assert_same(found, expected)
