"""Each expression gives PyTorch's values, types and gradients, and the same values from its captured graph."""

import ast

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.eager.capture.model import capture
from tests.converter.eager.twins import assert_same, gradients, lines, normal, run, tensors
from tests.support import run_reference

INPUTS = {
    "x": normal(3, 4),
    "y": normal(3, 4, seed=1),
    "v": normal(4),
    "s": normal(),
    "t": normal(2, 3, 4),
    "image": normal(2, 4, 7, 6),
    "p": np.abs(normal(3, 4, seed=2)) / 4 + 0.05,
    "ties": np.float32([[0, 1, 1, -1], [0, 0, 0, 0], [6, -3, 3, 6]]),
    "n": np.int64([[3, -7, 0, 5], [2, 2, -1, 9], [4, 0, 1, -2]]),
    "i": np.int64([2, 0, 2]),
    "m": normal(3, 4, seed=3) > 0,
    "b": np.uint8([3, 200, 7, 255]),
}

ELEMENTWISE = """
x + v, 2 - x, x * s, x / y, 3 / x, -x, abs(x), x % y, (x // y).detach(), x**2, p**y, 2**x, p**0.5, p**-1, x**3
n + 1, n / 2, n // 2, n % 3, n * 0.5, n**2, n + x, m + m, m * x, m + 1, ~m, m & (x > 0), m | (x > 0), m ^ m, n & 6
b + 100, b / 255, b * 2, b + n, b.float(), b > 100, b.sum(), b - b.flip(0), b.int() + b, b * 0.5
b > 300, b == -1, b + 300, b.clamp(0, 255), n.int() < 2**40
x.double() + x, x + s.double(), n.int() + i[0], n + s.double(), x.long(), x.bool(), n.to(torch.float32), n.type_as(x)
x > y, x <= 0, n == 2, n != n.flip(0), n < 0.5, torch.eq(x, x), torch.logical_xor(m, n), torch.logical_not(n)
[f(x) for f in (torch.exp, torch.expm1, torch.sin, torch.cos, torch.tan, torch.atan, torch.sinh, torch.cosh)]
[f(p) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.asin, torch.acos)]
[f(x) for f in (torch.tanh, torch.erf, torch.sigmoid, torch.sign, torch.floor, torch.ceil, torch.round, torch.trunc)]
torch.exp(n), torch.floor(n), torch.abs(n), torch.sqrt(i), torch.relu(n), torch.atan2(x, y), torch.reciprocal(i + 1)
torch.add(x, y, alpha=2), torch.sub(n, 2, alpha=5), torch.div(n, -2, rounding_mode="trunc"), torch.fmod(x, p)
x.clamp(-0.5, 0.5), x.clamp(min=0), n.clamp(0, 3), n.clamp(0.5), x.clamp(y, y + 1), x.clamp(1, 0), x.clip(max=s)
ties.clamp(0, 6), ties.relu(), F.relu6(ties), F.hardtanh(ties), ties.abs(), F.leaky_relu(ties), F.hardswish(ties)
torch.maximum(ties, ties.flip(1)), torch.min(ties, x), ties**2, ties.pow(0), F.hardsigmoid(ties), F.elu(ties)
torch.where(m, x, y), torch.where(m, 1, 0), torch.where(m, x, 0.5), x.masked_fill(m, -9), x.where(m, v)
torch.lerp(x, y, 0.3), x.addcmul(x, y, value=2), x.addcdiv(x, p), torch.isclose(x, x + y * 1e-5)
z = x.detach() / ties.detach() * m; z.isnan(), z.isinf(), z.isfinite(), z.nan_to_num(), z.nan_to_num(1, 2, 3)
x * np.float32(2), x + np.float64(1), x * torch.pi, x.masked_fill(m, torch.finfo(x.dtype).min).softmax(1)
F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.selu(x), F.elu(x, 0.5), F.softsign(x), F.glu(x)
F.softplus(x * 30), F.softplus(x, 2, 1), F.logsigmoid(x * 60), torch.sigmoid(x * 200), F.prelu(x, v)
"""

REDUCTIONS = """
x.sum(), t.sum((0, 2)), t.sum(-1, True), t.sum(axis=1, keepdims=True), m.sum(), n.int().sum(0), s.sum(0), t.mean([1])
x.prod(), ties.prod(1), n.prod(0), x.cumsum(1), m.cumsum(0), m.any(), m.all(1), n.any(0), m.float().mean()
x.max(), x.max(1), x.min(0, keepdim=True), t.amax((1, 2)), ties.max(), ties.max(1), ties.amin(1), n.max(dim=1).indices
x.argmax(), ties.argmax(1), t.argmin(-1, keepdim=True), torch.argmax(x, axis=0)
x.var(), x.std(1), t.var((0, 1), unbiased=False, keepdim=True), x.var(0, correction=2), x.std(False), ties.std(1)
x.norm(), x.norm(1), ties.norm(dim=1), x.norm(math.inf, 0), x.norm(3, 1, True), F.normalize(ties)
x.softmax(0), F.log_softmax(t * 50, -1), t.logsumexp((0, 2)), x.masked_fill(m, -math.inf).logsumexp(0)
x.topk(2), x.topk(1, 0, largest=False), x.sort(), x.sort(0, descending=True), ties.argsort(dim=1, stable=True)
x @ v, v @ v, v @ x.T, t @ x.T, t.mT @ x, x[None] @ t.mT, torch.bmm(t, t.mT), torch.outer(v, v), n @ n.t()
torch.einsum("bij,kj->bik", t, x), torch.einsum("...j,j", t, v), torch.einsum("ii->i", x[:, :3]), torch.einsum("ji", x)
torch.einsum("bij,bkj,k->b", t, t, v[:3]), F.cosine_similarity(x, y), F.linear(t, x), F.linear(v, x, v[:3])
"""

MOVEMENT = """
t.view(-1, 4), t.reshape(4, 6), t.flatten(1), t.permute(2, 0, 1).reshape(-1), t.transpose(0, 2), t.movedim(0, -1)
x.unsqueeze(-1), x[None].squeeze(), x.squeeze(0), t.unflatten(2, (2, -1)), s.flatten(), s.view(1, 1), x.view_as(x.T)
v.expand(2, -1), v.repeat(2, 3), x.tile((2,)), x.repeat_interleave(2, 1), v.repeat_interleave(2), v.expand_as(x)
torch.cat([x, y], 1), torch.cat((x, n), axis=0), torch.stack([x, y], -1), torch.cat([torch.empty(0), x]), [*x]
x.split(3, 1), x.split([1, 2]), x.chunk(3, 1), t.unbind(1), x.narrow(1, -3, 2), x.select(1, -1), x.split(1)[1]
x.flip([0, 1]), x.roll(1), x.roll((1, -1), (0, 1)), x.tril(), t.triu(1), m.tril(-1), torch.meshgrid(v, v, indexing="xy")
x.diagonal(), x.diagonal(2), t.diagonal(-1, 1, 2), torch.diag(v), torch.diag(x), x.T.diagonal(1)
x[1], x[-1, 2], x[:, 1:3], x[::2, -2:], t[..., 0], t[None, :, None, 1], x[5:], x[:, 3:1], x[:100], x[i[0]]
x[i], x[:, i], x[i, i], x[[0, 1], [1, 2]], t[:, i, i], t[i % 2, :, i], x[i[:, None], i], x[range(3), i], x[[]]
t[0, :, i], t[i % 2, :, 0], t[:, 1, i], t[..., i], image[:, i, :, 1], image[1, i, :, i], image[:, i, None, i]
x.gather(1, i[:, None]), x.index_select(1, i), x.scatter(1, i[:, None], 7.0), x.scatter_add(0, n % 3, y)
F.one_hot(i, 4), F.embedding(n % 3, x), F.embedding(i, x, padding_idx=2)
F.pad(x, (1, 2)), F.pad(t, (-1, 2, 1, 0), value=3), [F.pad(t, (2, 1), mode) for mode in ("reflect", "circular")]
F.pad(image, (1, 2, 0, 3), "replicate"), F.pixel_shuffle(image, 2), F.pixel_unshuffle(image[:, :, 1:], 3)
torch.zeros_like(n) + n, torch.full_like(x, 2) * x, x.new_ones(4) + v, torch.arange(4) * x, torch.eye(3, 4) + x
"""

IN_PLACE = """
z = x * 1; z += y; z *= 2; z.relu_(); z
z = x.clone(); z[1] = v; z[:, 0] = 5; z[0, 1:3] += s; z[::2, ::3] *= 2; z
z = x.clone(); z[z < 0] = 0; z[i[:2]] = y[:2]; z[[0, 1], [3, 3]] = s; z
z = x.clone(); row = z[1]; z.mul_(3); row.add_(v); z.t()[0].zero_(); z, row
z = t.clone(); z.view(6, 4)[4].fill_(1); z.transpose(0, 1).reshape(-1).zero_(); z.contiguous()[0, 0] = 2; z
z = torch.zeros(2, 4); z[0] = v; z[1].copy_(x[0] * 2); z[:, 1:] = z[:, :-1].clone(); z
z = x.clone(); z[i].zero_(); z.diagonal().fill_(9); z.masked_fill_(m, 4); z.clamp_(max=8); z
z = torch.zeros(3, 4); z.scatter_(1, i[:, None], 1.0); z.scatter_add_(0, n % 3, x); z
z = x.clone(); w = F.relu(z, inplace=True); F.dropout(z, 0.5, False); w + z
z = n.clone(); z[0] = 2.7; z //= 2; z[1] = x[1].detach(); z
z = x.detach().clone(); w = z.unsqueeze_(0); z[0, 0] = 1; w, z.squeeze_()
z = x * 2; z.detach().add_(1); z.data[0] = 0; z
"""

LAYERS = """
F.conv2d(image, image[:, :, :3, :2], v[:2], (2, 1), (1, 2), (1, 2)), F.conv2d(image[0], image[:, :, :2, :2])
F.conv2d(image, image[:, :2, :4, :2], padding="same", groups=2), F.conv1d(t, t[..., :2], stride=2, padding=3)
F.conv_transpose2d(image, t.view(4, 1, 3, 2), v[:2], 2, 1, 1, 2), F.conv_transpose1d(t, t.transpose(0, 1), dilation=2)
F.max_pool2d(image, 2), F.max_pool2d(image, 3, 2, 1, ceil_mode=True), F.max_pool2d(image, 2, 1, dilation=2)
F.max_pool1d(ties, 2, 1), F.max_pool2d(-image.abs(), 3, 3, 1, ceil_mode=True), F.avg_pool1d(t, 3, 1, 1)
F.avg_pool2d(image, 3, 2, 1, ceil_mode=True), F.avg_pool2d(image, (3, 2), 2, 1, count_include_pad=False)
[F.adaptive_avg_pool2d(image, size) for size in (1, (3, 4), (None, 2), 9)], F.adaptive_max_pool2d(image, (2, 3))
[F.interpolate(image, (9, 4), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")]
[F.interpolate(image, None, k, mode) for mode in ("nearest", "bilinear") for k in (2, 1.7, 0.5, 1.1, (1, 2.05))]
[F.interpolate(image.detach(), None, (k, 30.1)) for k in (1.1, 2.05)]
F.interpolate(image, 11, mode="bilinear", align_corners=True), F.interpolate(t, scale_factor=2, mode="linear")
F.layer_norm(t, (4,), v, v * 2), F.layer_norm(t, (3, 4), x), F.rms_norm(t, (4,), v), F.group_norm(image, 2, v, v)
F.batch_norm(image, None, None, v, v + 1, True), F.batch_norm(x, v.detach(), p[0].detach())
F.scaled_dot_product_attention(t, t * 2, t + 1), F.scaled_dot_product_attention(image, image, image, is_causal=True)
F.scaled_dot_product_attention(t, t, t, m[:, :3]), F.scaled_dot_product_attention(t, t, t, x[:, :3], scale=2)
F.scaled_dot_product_attention(image, image[:, :2], image[:, 2:], enable_gqa=True)
F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(x, y, "none", 0.7)
F.cross_entropy(x, i), F.cross_entropy(x, i, p[0].detach(), label_smoothing=0.2), F.cross_entropy(x, i, ignore_index=2)
F.cross_entropy(x, y.softmax(1), label_smoothing=0.1), F.cross_entropy(t, n[:2] % 3), F.cross_entropy(v, i[0])
F.nll_loss(x, i, reduction="none"), F.kl_div(x, p, reduction="batchmean"), F.binary_cross_entropy(p, m.float())
F.binary_cross_entropy_with_logits(x * 40, p, pos_weight=p[0].detach()), F.binary_cross_entropy(m * 1.0, ~m * 1.0)
"""

NOT_CAPTURED = """
x[m], x[m[:, 0]], t[:, m], x.masked_select(m), m.nonzero(), torch.where(m), v.repeat_interleave(n[0].abs())
z = x.clone(); z[m] = y[m]; z[m] *= 2; z[m[:, 0], 1] = 3; z[:, m[0]] = 0; z
z = x.clone(); z[m[:, 0]] = v; z[np.array([1])] = 2; z[m] = torch.tensor([5.0]); z
x.shape == torch.Size([3, 4]), x.size(-1), len(x), x.numel(), x.dim(), s.item(), n.tolist(), float(s), f"{s:.2f}"
torch.equal(x, x.clone()), torch.allclose(x, y), bool(m.any()), 2 in n, 8 in n, [5, 6, 7][i[0]], sum(v), max(v)
torch.tensor([1, 2]), torch.tensor([1, 2.5]), torch.tensor(True), torch.tensor(np.ones(2)), torch.tensor([]), s + 0
torch.tensor([s.detach(), s.detach()]), torch.tensor([np.float32(1)]), torch.tensor([np.float64(1)]), s + 0
torch.Tensor([1, 2]), torch.FloatTensor(2, 3).zero_(), torch.LongTensor([1]), torch.as_tensor(range(3)), s + 0
torch.arange(5), torch.arange(0, 1, 0.3), torch.arange(5, 0, -2), torch.arange(3.0), torch.linspace(0, 1, 4), s + 0
torch.full((2,), 7), torch.full((2,), True), torch.ones((2, 1), dtype=torch.long), torch.zeros(2, dtype=float), s + 0
x.is_contiguous(), x.T.is_contiguous(), x[1].is_contiguous(), x[:, 1].is_contiguous(), F.one_hot(i)
x.to(torch.device("cuda" if torch.cuda.is_available() else "cpu")).cpu().detach().numpy(), np.asarray(n), x[:0].sum(0)
"""


def inputs_of(program, library):
    names = {node.id for node in ast.walk(ast.parse(program)) if isinstance(node, ast.Name)}
    return {name: library.tensor(array) for name, array in INPUTS.items() if name in names}


CAPTURED = lines(ELEMENTWISE + REDUCTIONS + MOVEMENT + IN_PLACE + LAYERS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("program", CAPTURED + lines(NOT_CAPTURED))
def test_values_and_gradients_are_pytorchs(torch, program):
    def outcome(library):
        inputs = inputs_of(program, library)
        floats = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
        result = run(program, library, **inputs)
        tracked = [y.requires_grad for y in tensors(result, library.Tensor)]
        return result, tracked, gradients(result, floats) if floats else []

    assert_same(outcome(pg), outcome(torch))


@pytest.mark.parametrize("program", CAPTURED)
def test_the_captured_graph_gives_the_same(program):
    inputs = inputs_of(program, pg)
    model = passes.optimize(capture(lambda **given: run(program, pg, **given), inputs))
    assert_same(run_reference(model, *(x.numpy() for x in inputs.values())), run(program, pg, **inputs))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("x + i", r"\(3, 4\) and \(3,\) do not broadcast"),
        ("x @ x", "cannot be multiplied"),
        ("x.view(5, -1)", "cannot become"),
        ("x[3]", "index 3 is out of range"),
        ("x[n]", "out of range"),
        ("x[v]", "cannot index with a tensor of float32"),
        ("x[m.byte()]", "cannot index with a tensor of uint8"),
        ("x[[i, i]]", "ambiguous index"),
        ("x.sum(2)", "dim 2 is out of range"),
        ("torch.zeros(2, -1)", "not negative"),
        ("n.mean()", "floating-point"),
        ("n // 0", "divided by zero"),
        ("n.add_(0.5)", "does not fit in place"),
        ("v.expand(2, 4).add_(1)", "share memory"),
        ("x.masked_fill(n, 0)", "must be bool"),
        ("bool(x)", "one element"),
        ("x.to('cuda')", "live on the cpu"),
        ("x.to('float16')", "use float32"),
        ("torch.tensor([[1], [2, 3]])", "cannot make a tensor"),
        ("torch.tensor(['a'])", "not supported"),
        ("F.mse_loss(x[:, :1], x[:, 0])", "reshape or expand"),
        ("F.cross_entropy(x, i + 2)", "out of range"),
        ("F.cross_entropy(x, -i)", "negative"),
        ("F.embedding(-i, x)", "negative"),
        ("F.conv2d(image, image[:, :3])", "4 channels"),
        ("F.linear(x.double(), y)", "mix float32 and float64"),
        ("F.binary_cross_entropy(x, p)", "probabilities"),
    ],
)
def test_a_slip_is_one_clear_error(program, message):
    with pytest.raises(pg.Error, match=message):
        run(program, pg, **inputs_of(program, pg))
