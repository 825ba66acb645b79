"""Programs written from PyTorch habit give what PyTorch gives. Blank lines part them."""

import inspect

import pytest

import pocketgraph as pg
from tests.converter.eager.twins import assert_same, normal, run

PROGRAMS = """
g = (x * x).sum(); g.backward(retain_graph=True); first = x.grad; g.backward()
first, x.grad, g.grad_fn is not None, x.is_leaf, g.is_leaf

for _ in range(3):
    (x.sin() ** 2).sum().backward()
    with torch.no_grad():
        x -= 0.1 * x.grad
        x.grad.zero_()
x, x.requires_grad, x.is_leaf

for _ in range(3):
    (x**3).sum().backward()
    x.data = x.data - 0.1 * x.grad.data
    x.data.clamp_(-1, 1)
    x.grad = None
x

backup, row = x.data, x.data[0]
x.data = x.data * 2
doubled = (x * 1).detach()
x.data = backup
x.data.add_(1)
x, doubled, row

a, b = (x * 1).detach().requires_grad_(), (x * 1).detach().requires_grad_()
(a + b).sum().backward()
a.grad.mul_(5)
a.grad, b.grad

h = x * 2; h.retain_grad()
seen = []
handle = h.register_hook(lambda g: seen.append(g.clone()))
x.register_hook(lambda g: g.clamp(-1, 1))
(h * h).sum().backward(retain_graph=True); handle.remove(); h.sum().backward()
seen, h.grad, x.grad

(g,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
((g.norm(2, dim=1) - 1) ** 2).mean().backward()
g, x.grad

h = x.exp(); y = h * x
torch.autograd.grad([y, h.sum()], [h, x], [torch.ones_like(y), None]), x.grad is None

@torch.no_grad()
def infer(x):
    return x * 2
with torch.set_grad_enabled(False):
    a = x + 1
    with torch.enable_grad():
        b = x + 1
with torch.inference_mode():
    c = x + 1
[y.requires_grad for y in (infer(x), a, b, c, x + 1, x.detach(), x > 0, x.long(), torch.ones_like(x))]

h = x * 1; row = h[0]; h.mul_(x.detach()); (row * 2).sum().backward()
x.grad

w = torch.ones(3, 2, requires_grad=True); rows = F.embedding(torch.arange(3), w, 0); rows.retain_grad()
y = rows.sum() * x.sum(); x.requires_grad_(False); y.backward()
rows.grad, w.grad, x.grad is None

h = (x * 2).detach_(); h.requires_grad = True; (h * h).sum().backward()
h.grad, x.grad is None

class ReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.save_for_backward(input)
        return input.clamp(min=0)
    @staticmethod
    def backward(ctx, grad_output):
        saved, = ctx.saved_tensors
        grad = grad_output.clone()
        grad[saved < 0] = 0
        return grad
(ReLU.apply(x) * x.data + ReLU.apply(-x)).sum().backward()
x.grad

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)
    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.scale, None
(Reverse.apply(x, 0.5) ** 2 + x).sum().backward()
x.grad

class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x, w):
        return (x * w).exp(), x + w, x.argmax(1)
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output[0])
        ctx.mark_non_differentiable(output[2])
    @staticmethod
    def backward(ctx, a, b, c):
        x, w, y = ctx.saved_tensors
        return a * y * w + b, a * y * x + b if ctx.needs_input_grad[1] else None
w = torch.full((4,), 0.5, requires_grad=True)
(g,) = torch.autograd.grad(Exp.apply(x, w)[0].sum(), x, create_graph=True)
g.sum().backward()
g, x.grad, w.grad

class Net(nn.Module):
    def __init__(self):
        super(Net, self).__init__()
        self.a, self.plain = nn.Linear(4, 4), [nn.Linear(1, 1)]
        self.blocks = nn.ModuleDict({"one": nn.ModuleList([nn.Linear(4, 4), self.a])})
        self.scale = nn.Parameter(torch.Tensor(4))
        self.extra = nn.ParameterDict({"k": nn.Parameter(torch.ones(1))})
        self.register_buffer("mask", torch.ones(4), persistent=False)
        self.register_buffer("count", torch.tensor(0))
        self.register_parameter("absent", None)
        self._state = torch.zeros(1)
net = Net()
names = [*net.state_dict(), *dict(net.named_parameters()), *dict(net.named_modules()), *dict(net.named_buffers())]
np.array(names), sum(p.numel() for p in net.parameters()), len(list(net.children()))

net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh())
def init(m):
    if isinstance(m, nn.Linear):
        nn.init.constant_(m.weight, 0.3); m.bias.data.fill_(0.1)
net.apply(init); net[2].weight = net[0].weight; net.insert(1, nn.Sigmoid()); del net[-1]
net.add_module("last", nn.Flatten(0))
seen = []
hook = net[0].register_forward_hook(lambda m, i, o: seen.append(o) or o * 2)
net[1].register_forward_pre_hook(lambda m, i: i[0] + 1)
y = net(x); y.sum().backward(); hook.remove()
y, net(x), net[:2](x), seen, net[0].weight.grad, np.array([name for name, _ in net.named_children()])

net = nn.Linear(4, 2); nn.init.ones_(net.weight); nn.init.zeros_(net.bias)
best, live, twin = copy.deepcopy(net.state_dict()), net.state_dict(), copy.deepcopy(net)
net.bias.requires_grad = False
optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1)
net(x).pow(2).sum().backward()
norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5); optimizer.step()
for a, b in zip(twin.parameters(), net.parameters()):
    a.data.mul_(0.9).add_(b.data, alpha=0.1)
best, live, twin.state_dict(), norm, net.double()(x.double()), net.bias.grad is None

class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                trail = self.state[p].setdefault("trail", torch.zeros_like(p))
                p.add_(trail.mul_(0.5).add_(p.grad).sign(), alpha=-group["lr"])
optimizer = Sign([x], 0.3)
for _ in range(4):
    optimizer.zero_grad(); (x * x).sum().backward(); optimizer.step()
x

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, i):
        return {"x": x.detach()[i], "pair": (i, i / 2), "array": np.ones(2, np.float32) * i}
pairs = torch.utils.data.TensorDataset(x.detach(), torch.arange(3))
loaders = [torch.utils.data.DataLoader(d, 2, drop_last=drop) for d in (Squares(), pairs) for drop in (False, True)]
[(len(each), *each) for each in loaders], [*pairs], [len(p) for p in torch.utils.data.random_split(pairs, [0.5, 0.5])]

positions = torch.arange(0, 3, dtype=torch.float).unsqueeze(1)
rates = torch.exp(torch.arange(0, 4, 2).float() * (-math.log(10000.0) / 4))
table = torch.zeros(3, 4); table[:, 0::2] = torch.sin(positions * rates); table[:, 1::2] = torch.cos(positions * rates)
scores = (x + table) @ x.transpose(-2, -1) / math.sqrt(x.size(-1))
scores = scores.masked_fill(torch.tril(torch.ones(3, 3)) == 0, float("-inf"))
top, _ = torch.topk(scores, 2); scores[scores < top[:, [-1]]] = -float("Inf")
y = F.softmax(scores, dim=-1) @ x; y[:, 0].sum().backward()
_, predicted = torch.max(y.data, 1)
y, x.grad, (predicted == torch.tensor([0, 1, 2])).sum().item(), predicted.eq(0).float().mean()
"""


@pytest.mark.parametrize("program", PROGRAMS.split("\n\n"), ids=lambda program: program.strip()[:30])
def test_it_gives_what_pytorch_gives(torch, program):
    assert_same(*(run(program, each, x=each.tensor(normal(3, 4), requires_grad=True)) for each in (pg, torch)))


@pytest.mark.parametrize("path", ["nn", "nn.functional", "nn.init", "nn.utils", "optim", "optim.lr_scheduler"])
def test_arguments_have_pytorchs_positions_and_defaults(torch, path):
    ours, theirs = (run(f"torch.{path}", library) for library in (pg, torch))
    for name in ours.__all__:
        try:
            expected = inspect.signature(getattr(theirs, name)).parameters
        except (TypeError, ValueError):  # It is a module, or is written in C++.
            continue
        if any(each.kind is each.VAR_POSITIONAL for each in expected.values()):
            continue
        found = getattr(getattr(ours, name), "_settings", None) or inspect.signature(getattr(ours, name))
        positional = [key for key, each in found.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        assert positional == list(expected)[: len(positional)] or positional == ["members"], name
        # Our "relu" is their function, and the other has no effect here.
        for key in found.parameters.keys() & expected.keys() - {"activation", "enable_nested_tensor"}:
            assert found.parameters[key].default == expected[key].default, (name, key)


def test_modules_import_by_pytorchs_paths():
    import pocketgraph.nn.functional as F
    from pocketgraph.autograd import Function
    from pocketgraph.optim.lr_scheduler import StepLR
    from pocketgraph.utils.data import DataLoader

    assert (F, Function) == (pg.nn.functional, pg.Function)
    assert (StepLR, DataLoader) == (pg.optim.lr_scheduler.StepLR, pg.utils.data.DataLoader)
