import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def own_rows(context, *, test):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    rows = slice(int(context.node_config["partition-id"]) + 3 * test, None, 6)
    return torch.tensor(x[rows] / 16, dtype=torch.float32), torch.tensor(y[rows])
