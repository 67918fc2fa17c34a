"""ResNet-18 and MiniLM-L6 in plain PyTorch, with random weights: a machine with no network can make them."""

import torch
from torch import nn


def convolution(given: int, made: int, side: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(given, made, side, stride, side // 2, bias=False), nn.BatchNorm2d(made))


class Residual(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        self.first, self.second = convolution(given, made, 3, made // given), convolution(made, made, 3, 1)
        self.skip = nn.Identity() if given == made else convolution(given, made, 1, 2)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def resnet(widths=(64, 64, 128, 128, 256, 256, 512, 512), side=224, classes=1000):
    """The network, and its inputs at batch 1."""
    stem = convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    net = nn.Sequential(*stem, *map(Residual, (widths[0], *widths), widths), *head)
    return net.eval().half(), (torch.randn(1, 3, side, side).half(),)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, mask):
        heads = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.merge(attended))
        return self.second_norm(x + self.feed(x))


class Encoder(nn.Module):
    def __init__(self, words: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.words, self.positions, self.kinds = (nn.Embedding(count, width) for count in (words, 512, 2))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(layers))

    def forward(self, ids, mask, kinds):
        x = self.norm(self.words(ids) + self.positions.weight[: ids.shape[1]] + self.kinds(kinds))
        mask = mask[:, None, None] != 0
        for layer in self.layers:
            x = layer(x, mask)
        return x


def minilm(words=30522, width=384, heads=12, layers=6, length=128):
    """The network, and its inputs at batch 1. The last eighth of the tokens are padding."""
    ids, mask = torch.randint(words, (1, length)), (torch.arange(length) < length - length // 8).long()[None]
    return Encoder(words, width, heads, layers).eval().half(), (ids, mask, torch.zeros_like(ids))
