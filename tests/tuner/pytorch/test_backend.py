"""`torch.compile(..., backend="kernelfarm")` behaves as eager mode does."""

import copy
import io
import subprocess
import sys
import threading

import kernelfarm as kf
import pytest
from support.lab import Lab
from support.pytorch import torch

nn, assert_close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:kernelfarm")


def compiled(function, **named):
    return torch.compile(function, backend="kernelfarm", **named)


def perceptron():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def test_weights_are_packed_once_and_nothing_is_measured(builds, monkeypatch):
    monkeypatch.setattr("kernelfarm.tuner.pytorch.options.tune", None)
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 4)
    ).eval()
    fast = compiled(net)
    for _ in range(3):
        x = torch.randn(2, 3, 6, 6)
        assert_close(fast(x), net(x))
    (module,) = builds
    assert [each.shape for each in module.kernels[0].inputs] == [(2, 3, 6, 6)]


def _write_through_numpy(net):
    net[0].weight.numpy(force=True)[3, 3] = 9


def _replace_data(net):
    net[0].weight.data = torch.randn(16, 8)


def _replace_parameter(net):
    net[2].bias = nn.Parameter(torch.randn(4))


def _train(net):
    with torch.enable_grad():
        net(torch.randn(2, 8)).sum().backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()


CHANGES = {
    "in place": lambda net: net[0].weight.mul_(2),
    "one element": lambda net: net[0].weight[5, 1].fill_(7),
    "one element of .data": lambda net: net[0].weight.data[5, 1].fill_(7),
    "through NumPy": _write_through_numpy,
    "load_state_dict": lambda net: net.load_state_dict(perceptron().state_dict()),
    "load_state_dict, assigning": lambda net: net.load_state_dict(perceptron().state_dict(), assign=True),
    "new .data": _replace_data,
    "new parameter": _replace_parameter,
    "a step of training": _train,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_changed_weight_is_seen(change, builds):
    net, x = perceptron(), torch.randn(16, 8)
    fast = compiled(net)
    before = fast(x)
    CHANGES[change](net)
    after = fast(x)
    assert_close(after, net(x))
    assert not torch.allclose(before, after)


@pytest.mark.slow
def test_a_change_is_seen_in_inference_mode(builds):
    with torch.inference_mode():
        net, x = perceptron(), torch.randn(16, 8)
        fast = compiled(net)
        fast(x)
        net[0].weight[5, 1] = 7
        assert_close(fast(x), net(x))


@pytest.mark.slow
def test_a_weight_that_keeps_changing_stops_causing_compilation(builds):
    net, x = perceptron(), torch.randn(2, 8)
    fast = compiled(net)
    for _ in range(10):
        net[2].bias.add_(1)
        assert_close(fast(x), net(x))
    assert len(builds) <= 5
    assert len(builds[-1].kernels[0].inputs) == 2


@pytest.mark.slow
def test_two_modules_of_one_class_keep_their_own_weights(builds):
    nets, x = [perceptron(), perceptron()], torch.randn(2, 8)
    fasts = list(map(compiled, nets))
    for _ in range(3):
        for net, fast in zip(nets, fasts, strict=True):
            assert_close(fast(x), net(x))
    assert len(builds) == 2


def test_a_write_through_a_view_reaches_its_base(builds):
    def function(x):
        y = x.clone()
        v = y[:2]
        v += 10
        return y

    assert compiled(function)(torch.arange(4.0)).tolist() == [10, 11, 2, 3]
    assert builds


@pytest.mark.parametrize("persistent", [True, False])
def test_each_call_sees_the_last_ones_write_to_a_buffer(persistent, builds):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(2), persistent=persistent)

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    net = Counter()
    fast = compiled(net)
    assert [fast(torch.ones(2))[0].item() for _ in range(3)] == [1, 2, 3]
    assert net.calls.tolist() == [3, 3]
    assert len(builds) == 1


def _writes_input(x, y):
    x[1:, ::2].mul_(y[1:, ::2])
    return x.sum(0)


def _returns_views(x, y):
    z = x + y
    return z.T, z[1:, 2], x[1], z, z.expand(2, -1, -1), y


def _writes_then_reads_other(x, y):
    x.add_(1)
    return y * 2


PROGRAMS = {
    "writes an input": (_writes_input, lambda a, b: (a, b)),
    "returns views": (_returns_views, lambda a, b: (a, b)),
    "inputs share memory": (_writes_then_reads_other, lambda a, b: (a, a[1:])),
    "transposed inputs": (lambda x, y: (x * y).exp(), lambda a, b: (a.T, b.T)),
    "inputs with gaps": (lambda x, y: x - y, lambda a, b: (a[1:, ::2], b[:1, :3].expand(3, 3))),
    "equal results": (lambda x, y: (x + y, x + y, x.clone()), lambda a, b: (a, b)),
    "empty": (lambda x, y: (torch.cat([x, y]), x * 2), lambda a, b: (a[:0], b)),
    "channels last": (
        lambda x, y: nn.functional.conv2d(x, y).relu(),
        lambda a, b: (a.view(1, 2, 3, 4).to(memory_format=torch.channels_last), b.view(3, 2, 2, 2)),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_writes_views_and_strides_are_as_in_eager_mode(name, builds):
    function, arguments = PROGRAMS[name]

    def observe(function):
        torch.manual_seed(1)
        inputs = arguments(torch.randn(4, 6), torch.randn(4, 6))
        results = function(*inputs)
        tensors = [*inputs, *(results if isinstance(results, tuple) else [results])]
        memory = [each.untyped_storage().data_ptr() for each in tensors]
        return (
            tensors,
            [(each.stride(), each.storage_offset()) for each in tensors],
            list(map(memory.index, memory)),
        )

    assert_close(observe(compiled(function)), observe(function))
    assert builds


@pytest.mark.slow
def test_unsupported_operators_run_in_pytorch_with_one_warning(builds):
    def function(x):
        y = torch.linalg.inv(x.exp() + 4 * torch.eye(4)).tanh()
        return torch.fft.rfft(y).abs() + torch.linalg.inv(y)[:, :3] * 2

    x = torch.randn(4, 4)
    with pytest.warns(UserWarning, match="leaves these operators") as caught:
        fast = compiled(function)
        for _ in range(2):
            assert_close(fast(x), function(x), rtol=1e-4, atol=1e-4)
    (text,) = [str(each.message) for each in caught if "kernelfarm" in str(each.message)]
    assert text.count("linalg_inv_ex") == text.count("_fft_r2c") == 1
    assert len(builds) == 3


@pytest.mark.slow
def test_random_numbers_are_drawn_as_in_eager_mode(builds):
    def function(x):
        return (torch.rand(3) + x).sin() * torch.randn(3) + torch.rand(3)

    def draw(function):
        torch.manual_seed(2)
        return [function(torch.ones(3)) for _ in range(2)]

    with pytest.warns(UserWarning, match="aten.randn"):
        assert_close(draw(compiled(function)), draw(function))


def test_a_graph_that_needs_gradients_runs_in_pytorch_and_says_so(builds):
    net, x = perceptron(), torch.randn(2, 8)
    twin, fast = copy.deepcopy(net), compiled(net)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="it needs gradients"):
            fast(x).sum().backward()
        twin(x).sum().backward()
    assert_close(net[0].weight.grad, twin[0].weight.grad)
    assert not builds
    assert_close(fast(x), net(x))
    assert builds


def test_an_index_out_of_range_raises_what_pytorch_raises():
    fast = compiled(nn.Embedding(4, 2))
    fast(torch.tensor([3, 0]))
    with pytest.raises(IndexError):
        fast(torch.tensor([4, 0]))


@pytest.mark.slow
def test_numbers_and_graph_breaks(builds):
    def function(x, factor):
        y = x * factor
        return y + 1 if y.sum() > 0 else y - 1

    fast = compiled(function)
    for factor in (0.5, -1.5, 2.5):
        assert_close(fast(torch.ones(3), factor), function(torch.ones(3), factor))


@pytest.mark.slow
def test_autocast(builds):
    net, x = perceptron(), torch.randn(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(net)(x), net(x), rtol=0.02, atol=0.02)
    assert builds


@pytest.mark.slow
def test_it_follows_set_num_threads(builds):
    net, x, before = perceptron(), torch.randn(64, 8), torch.get_num_threads()
    fast = compiled(net)
    try:
        for threads in (1, 2, 1, 2):
            torch.set_num_threads(threads)
            assert_close(fast(x), net(x))
    finally:
        torch.set_num_threads(before)
    assert [each.kernels[0].threads for each in builds] == [1, 2]


@pytest.mark.slow
def test_several_threads_may_call_at_once(builds):
    net, inputs, results = perceptron(), torch.randn(4, 2, 8), {}
    fast = compiled(net)
    fast(inputs[0])

    @torch.no_grad()
    def work(number):
        results[number] = [fast(inputs[number]) for _ in range(20)][-1]

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert_close(torch.stack([results[number] for number in range(4)]), net(inputs))


@pytest.mark.slow
def test_the_cache_tells_graphs_and_weights_apart_and_survives_damage(builds, tmp_path):
    net, x = perceptron(), torch.randn(2, 8)

    def builds_after(net, **options):
        torch.compiler.reset()
        assert_close(compiled(net, options={"cache": tmp_path / "modules", **options})(x), net(x))
        return len(builds)

    assert [builds_after(net), builds_after(copy.deepcopy(net))] == [1, 1]
    assert builds_after(net, cache=False) == 2
    assert builds_after(perceptron()) == 3
    assert builds_after(nn.Sequential(net[0], nn.Tanh(), net[2])) == 4
    for path in (tmp_path / "modules").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert [builds_after(net), builds_after(net)] == [5, 5]


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_neither_needs_a_toolchain():
    program = """
import sys, torch
torch.manual_seed(0)
net, x = torch.nn.Linear(8, 4), torch.randn(2, 8)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(net, backend="kernelfarm")(x), net(x))
print("kernelfarm.tuner.spaces.cpu.rules" in sys.modules)
"""
    run = ["env", "PATH=", sys.executable, "-W", "error:kernelfarm", "-c", program]
    assert [subprocess.check_output(run, text=True) for _ in range(2)] == ["True\n", "False\n"]


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ({"options": {"time_limt": 5}}, "Did you mean time_limit"),
        ({"options": {"time_limit": -1}}, "above zero"),
        ({"options": {"cache": 3}}, "must be a folder"),
        ({"mode": "max-autotune"}, "is Inductor's"),
    ],
)
def test_bad_options_are_refused(named, cause):
    with pytest.raises(Exception, match=cause):
        compiled(torch.sin, **named)(torch.ones(2))


@pytest.mark.slow
def test_options_tune_on_a_lab_and_a_database_serves_later(builds, tmp_path):
    net, x, database = nn.Linear(64, 32), torch.randn(16, 64), tmp_path / "tuned.db"
    with Lab(tmp_path / "lab") as lab:
        lab.start_device("board")
        options = {"db": database, "trials": 4, "time_limit": 60, "tracker": lab.address, "key": "board"}
        assert_close(compiled(net, options=options)(x), net(x))
    assert kf.Database(database).export(io.StringIO()) > 0
    torch.compiler.reset()
    assert_close(compiled(net, options={"db": database})(x), net(x))
    assert builds[0].code == builds[1].code


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Parameter(torch.randn(50, 8))
        self.mix, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places[:length]
        query, key, value = self.mix(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = self.norm(x + attended.transpose(1, 2).flatten(2))
        return x, x[:, -1] / length, x.mean(1)


@pytest.mark.slow
def test_a_new_batch_size_or_length_compiles_nothing_once_it_is_dynamic(builds):
    net = Encoder()
    fast = compiled(net)
    for shape in [(2, 5), (3, 7), (4, 9), (17, 2), (2, 49), (100, 33)]:
        ids = torch.randint(20, shape)
        assert_close(fast(ids), net(ids))
    assert len(builds) == 2


def test_a_size_past_its_capacity_compiles_again(builds):
    fast = compiled(lambda x, shift: x.cumsum(0) + shift, dynamic=True)
    for length, shift in [(5, 3), (4096, 9), (5000, 7), (9000, 7), (6, 4)]:
        assert_close(fast(torch.ones(length), shift), torch.arange(1.0, length + 1) + shift)
    assert len(builds) == 2


def test_an_index_known_to_be_negative_is_left_to_pytorch():
    fast, x = compiled(lambda x, n: x[n] * 2), torch.arange(6)
    assert fast(x, 2) == 4
    with pytest.warns(UserWarning, match="aten.select.int"):
        assert [fast(x, -2), fast(x, -3)] == [8, 6]


def test_an_integer_argument_may_be_huge():
    fast, x = compiled(lambda x, n: x + n), torch.arange(6)
    for number in (2, 2**62, 3, 2**31, 2**31 - 1):
        assert_close(fast(x, number), x + number)


def test_as_strided_counts_from_the_start_of_memory():
    fast, memory = compiled(lambda x: x.as_strided((2,), (1,), 1) + 1), torch.arange(8.0)
    for x in (memory[:4], memory[4:]):
        assert fast(x).tolist() == [2, 3]


def test_a_layer_is_not_reported_as_unsupported():
    rows = kf.placeholder((3,), "float32", name="rows")
    layer = kf.compile(kf.Workload([rows], [kf.nn.relu(rows)])).to_torch()
    assert compiled(lambda x: layer(x - 1), fullgraph=True)(torch.arange(3.0)).tolist() == [0, 0, 1]


def test_strict_reaches_the_model(monkeypatch):
    models = []
    monkeypatch.setattr(
        "kernelfarm.tuner.pytorch.options.compile",
        lambda model, **_: models.append(model) or kf.compile(model),
    )
    for strict in (False, True):
        compiled(lambda x: x + 1, options={"strict": strict})(torch.ones(2))
    assert [each._is_strict for each in models] == [False, True]


def test_the_precision_is_the_options_or_else_pytorchs(monkeypatch):
    models = []
    monkeypatch.setattr(
        "kernelfarm.tuner.pytorch.options.compile",
        lambda model, **_: models.append(model) or kf.compile(model),
    )
    layer, x = torch.nn.Linear(16, 4), torch.randn(3, 16)
    with torch.no_grad():
        rounded = compiled(layer, options={"precision": "bfloat16"})(x)
        assert rounded.dtype == torch.float32 and 1e-5 < (rounded - layer(x)).abs().max() < 0.03
        double = compiled(lambda x: x * 2)
        double(x)
        torch.set_float32_matmul_precision("high")
        try:
            double(x)
            compiled(lambda x: x * 3, options={"precision": "float32"})(x)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert [each._graph.precision for each in models] == ["bfloat16", "float32", "tf32", "float32"]
