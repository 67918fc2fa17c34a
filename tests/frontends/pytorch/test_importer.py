"""`kf.Model.from_torch`, and .pt2 files."""

import ctypes

import kernelfarm as kf
import numpy as np
import pytest
from support.manual import run_examples
from support.pytorch import torch

nn = torch.nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout()
        )
        self.head = nn.Linear(8, 4)
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.plain_attribute = torch.randn(4)
        self.eval()

    def forward(self, image, *, temperature=1.0):
        logits = self.head(self.features(image).mean((2, 3))) + self.shift * self.plain_attribute
        return {"scores": (logits / temperature).softmax(-1), "label": logits.argmax(-1)}


IMAGE = torch.linspace(-2, 2, 216).sin().reshape(2, 3, 6, 6)


def run(model, *inputs):
    return kf.compile(model).to_torch()(*inputs)


def test_a_module_keeps_its_names_and_all_its_weights():
    net = Classifier()
    model = kf.Model.from_torch(net, (IMAGE,), {"temperature": 2.0})
    assert model.name == "Classifier"
    assert [(each.name, each.shape) for each in (*model.inputs, *model.outputs)] == [
        ("image", (2, 3, 6, 6)),
        ("scores", (2, 4)),
        ("label", (2,)),
    ]
    assert "1 conv2d" in str(model)
    with torch.no_grad():
        expected = tuple(net(IMAGE, temperature=2.0).values())
        net.head.weight.zero_()
    torch.testing.assert_close(run(model, IMAGE), expected)


def test_a_write_through_a_view_reaches_its_base():
    def function(x):
        y = x.clone()
        v = y[:2]
        v += 10
        return y

    x = torch.arange(4.0)
    assert run(kf.Model.from_torch(function, (x,)), x).tolist() == [10, 11, 2, 3]


def test_a_row_of_attention_that_is_all_masked_gives_zeros():
    ones, values = torch.ones(1, 1, 2, 2), torch.tensor([[[[1.0, 2], [3, 4]]]])
    inputs = ones, ones.clone(), values, torch.tensor([[False, False], [True, True]])

    def function(query, key, value, mask):
        return nn.functional.scaled_dot_product_attention(query, key, value, mask)

    assert run(kf.Model.from_torch(function, inputs), *inputs)[0, 0].tolist() == [[0, 0], [2, 3]]


def test_unused_and_empty_inputs_and_outputs_that_are_inputs_or_constants():
    def function(x, unused, empty):
        return x, torch.arange(3), torch.cat([empty, x]), empty + 1, x

    inputs = torch.randn(2, 3), torch.ones(1), torch.ones(0, 3)
    torch.testing.assert_close(run(kf.Model.from_torch(function, inputs), *inputs), function(*inputs))


def test_an_index_out_of_range_names_its_node():
    table = torch.tensor([10, 20, 30, 40])
    module = kf.compile(kf.Model.from_torch(lambda at: table[at], (torch.tensor([0, 1]),)))
    assert module(torch.tensor([3, -2])).tolist() == [40, 30]
    with pytest.raises(kf.ArgumentError, match=r"node 'index'.* from -4 to 3"):
        module(torch.tensor([0, 4]))


@pytest.mark.slow
def test_it_ships_as_c(tmp_path):
    net = nn.Linear(3, 2).eval()
    kf.compile(kf.Model.from_torch(net, (torch.ones(1, 3),))).save(tmp_path / "liblinear.so")
    library = ctypes.CDLL(tmp_path / "liblinear.so")
    library.kf_linear_create.restype = ctypes.c_void_p
    instance, x, y = library.kf_linear_create(ctypes.c_int64(1)), torch.randn(1, 3), torch.empty(1, 2)
    assert library.kf_linear_run(*map(ctypes.c_void_p, (instance, x.data_ptr(), y.data_ptr()))) == 0
    torch.testing.assert_close(y, net(x))


@pytest.mark.slow
def test_a_saved_program_is_read(tmp_path):
    net = Classifier()
    torch.export.save(torch.export.export(net, (IMAGE,)), tmp_path / "net.pt2")
    model = kf.Model.from_torch(tmp_path / "net.pt2")
    assert model.name == "net"
    assert np.allclose(kf.compile(model)(IMAGE)[0], net(IMAGE)["scores"].detach(), atol=1e-6)
    whole = (tmp_path / "net.pt2").read_bytes()
    (tmp_path / "cut.pt2").write_bytes(whole[:500])
    torch.save(net.state_dict(), tmp_path / "weights.pt2")
    for name, cause in {"cut": "not a whole", "weights": "cannot load", "absent": "No such file"}.items():
        with pytest.raises(kf.ArgumentError, match=cause):
            kf.Model.from_torch(tmp_path / f"{name}.pt2")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda x: torch.linalg.det(x) + torch.rand(2), r"not supported:\n.*linalg_det.*\n.*aten.rand"),
        (lambda x: x.add_(1), "writes to x"),
        (nn.BatchNorm1d(2), "writes to running_mean.* call its eval"),
        (nn.Dropout(), "eval"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export cannot trace"),
        (lambda x: x[x > 0], "depends on"),
        (lambda x: x.to(torch.complex64), "complex64 is not supported"),
        (lambda x: None, "returns no tensor"),
        (3, "must be a torch.nn.Module"),
    ],
)
def test_refusals_name_their_cause(source, cause):
    with pytest.raises(kf.Error, match=cause):
        kf.Model.from_torch(source, (torch.ones(2, 2),))


def test_dynamic_dimensions_become_sizes():
    net, batch = Classifier(), torch.export.Dim("batch", max=8)
    model = kf.Model.from_torch(net, (IMAGE,), dynamic_shapes={"image": {0: batch}})
    assert [(each.name, each.most, each.usual) for each in model.sizes] == [("batch", 8, 2)]
    layer = kf.compile(model).to_torch()
    for count in (1, 5, 8):
        images = torch.randn(count, 3, 6, 6)
        torch.testing.assert_close(layer(images), tuple(net(images).values()))


@pytest.mark.slow
def test_derived_dimensions_and_the_sizes_option():
    def function(past, mask):
        return torch.cat([past, past[-1:]]) * mask, past.shape[0]

    inputs, past = (torch.randn(5), torch.randn(6)), torch.export.Dim("past", min=3)

    def imported(**sizes):
        return kf.Model.from_torch(function, inputs, dynamic_shapes=({0: past}, {0: past + 1}), sizes=sizes)

    with pytest.raises(kf.ArgumentError, match="leaves these sizes open:\n  past"):
        imported()
    with pytest.raises(kf.ArgumentError, match="exported for at least 3"):
        imported(past=kf.size(most=9))
    others = torch.randn(7), torch.randn(8)
    for given in (7, kf.size(least=3, most=9)):
        values, length = run(imported(past=given), *others)
        torch.testing.assert_close((values, int(length)), function(*others))


@pytest.mark.slow
def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run_examples("pytorch.md")


@pytest.mark.slow
def test_a_branch_on_a_size_is_checked_in_each_call(tmp_path):
    class Branches(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 2 else x - 1

    program = torch.export.export(Branches(), (torch.ones(5),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, tmp_path / "branches.pt2")
    for source in (program, tmp_path / "branches.pt2"):
        module = kf.compile(kf.Model.from_torch(source, sizes={"x_0": kf.size(most=9)}))
        assert module(torch.ones(3)).tolist() == [2, 2, 2]
        with pytest.raises(kf.ArgumentError, match=r"only for sizes with .*x.shape"):
            module(torch.ones(4))
    with pytest.raises(kf.ArgumentError, match="only for sizes with"):
        kf.Model.from_torch(program, sizes={"x_0": 4})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers_are_not_unrolled(kind, options):
    net, x = kind(3, 4, **options).eval(), torch.randn(40, 40, 3)
    module = kf.compile(kf.Model.from_torch(net, (x,)))
    assert len(module.plan.steps) < 30
    torch.testing.assert_close(list(module.to_torch()(x)), torch.utils._pytree.tree_leaves(net(x)))


def test_kwargs_must_be_a_mapping():
    with pytest.raises(kf.ArgumentError, match="kwargs must map names"):
        kf.Model.from_torch(torch.add, torch.ones(2), torch.ones(2))
