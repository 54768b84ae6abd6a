"""The nets of prototxts/benchmark, as a PyTorch user would write them."""

import torch
from torch import Tensor, nn


def conv(inputs: int, outputs: int, kernel: int, **options: int) -> nn.Sequential:
    options.setdefault("padding", kernel // 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, **options), nn.ReLU(inplace=True))


def max_pool() -> nn.Module:
    return nn.MaxPool2d(3, 2, ceil_mode=True)


def classifier(features: int) -> list[nn.Module]:
    hidden = [[nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout()] for inputs in (features, 4096)]
    return [nn.Flatten(), *hidden[0], *hidden[1], nn.Linear(4096, 1000)]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(inplace=True), nn.Linear(256, 10))


def lenet() -> nn.Module:
    features = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10))


def cifar10_quick() -> nn.Module:
    return nn.Sequential(
        *[nn.Conv2d(3, 32, 5, padding=2), max_pool(), nn.ReLU(inplace=True)],
        *[conv(32, 32, 5), nn.AvgPool2d(3, 2, ceil_mode=True)],
        *[conv(32, 64, 5), nn.AvgPool2d(3, 2, ceil_mode=True)],
        *[nn.Flatten(), nn.Linear(1024, 64), nn.Linear(64, 10)],
    )


def alexnet() -> nn.Module:
    return nn.Sequential(
        *[conv(3, 96, 11, stride=4, padding=0), nn.LocalResponseNorm(5), max_pool()],
        *[conv(96, 256, 5, groups=2), nn.LocalResponseNorm(5), max_pool()],
        *[conv(256, 384, 3), conv(384, 384, 3, groups=2), conv(384, 256, 3, groups=2), max_pool()],
        *classifier(256 * 6 * 6),
    )


def vgg16() -> nn.Module:
    layers, inputs = [], 3
    for width, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            layers.append(conv(inputs, width, 3))
            inputs = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, *classifier(512 * 7 * 7))


class Inception(nn.Module):
    def __init__(self, inputs: int, one: int, reduce3: int, three: int, reduce5: int, five: int, pooled: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [
                conv(inputs, one, 1),
                nn.Sequential(conv(inputs, reduce3, 1), conv(reduce3, three, 3)),
                nn.Sequential(conv(inputs, reduce5, 1), conv(reduce5, five, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, padding=1), conv(inputs, pooled, 1)),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def googlenet() -> nn.Module:
    return nn.Sequential(
        *[conv(3, 64, 7, stride=2), max_pool(), nn.LocalResponseNorm(5)],
        *[conv(64, 64, 1), conv(64, 192, 3), nn.LocalResponseNorm(5), max_pool()],
        Inception(192, 64, 96, 128, 16, 32, 32),
        Inception(256, 128, 128, 192, 32, 96, 64),
        max_pool(),
        Inception(480, 192, 96, 208, 16, 48, 64),
        Inception(512, 160, 112, 224, 24, 64, 64),
        Inception(512, 128, 128, 256, 24, 64, 64),
        Inception(512, 112, 144, 288, 32, 64, 64),
        Inception(528, 256, 160, 320, 32, 128, 128),
        max_pool(),
        Inception(832, 256, 160, 320, 32, 128, 128),
        Inception(832, 384, 192, 384, 48, 128, 128),
        *[nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.4), nn.Linear(1024, 1000)],
    )


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *[conv_norm(inputs, width, 1, stride), nn.ReLU(inplace=True)],
            *[conv_norm(width, width, 3), nn.ReLU(inplace=True)],
            conv_norm(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    layers, inputs = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), max_pool()], 64
    for width, depth, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(depth):
            layers.append(Bottleneck(inputs, width, 1 if block else stride))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
