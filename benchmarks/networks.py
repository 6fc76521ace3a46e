"""Small published networks, as builders that a study can name."""

from torch import nn


def tanh_cnn():
    """The 26,010-weight network of Papernot et al. 2021, which suits private training."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def _lenet(first, second, head):
    return nn.Sequential(
        *(nn.Conv2d(1, first, 5), nn.AvgPool2d(2), nn.ReLU()),
        *(nn.Conv2d(first, second, 5), nn.AvgPool2d(2), nn.ReLU(), nn.Flatten()),
        *head,
    )


def lenet1():
    return _lenet(4, 12, [nn.Linear(192, 10)])


def lenet3():
    return _lenet(6, 16, [nn.Linear(256, 84), nn.ReLU(), nn.Linear(84, 10)])


def lenet5():
    hidden = nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()
    return _lenet(6, 16, [*hidden, nn.Linear(84, 10)])


def small_cnn():
    """For CIFAR-10."""
    return nn.Sequential(
        *(nn.Conv2d(3, 24, 4, 2, 1), nn.ReLU(), nn.Conv2d(24, 48, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(48, 64, 4, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
