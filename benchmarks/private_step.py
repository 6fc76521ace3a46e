"""One DP-SGD step at batch 128 on one core, beside Opacus's default and its ghost clipping."""

import time
import warnings

import numpy as np
import torch
from networks import tanh_cnn
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from silomark.data.schema import Rows, Schema
from silomark.privacy.sgd import PrivateDescent
from silomark.study.settings import DataSettings, TrainingSettings
from silomark.training.holdings import RowHolding
from silomark.training.loop import train_round

BATCH, STEPS = 128, 50
X = torch.randn(BATCH * STEPS + 1, 1, 28, 28)
Y = torch.arange(len(X)) % 10
torch.set_num_threads(1)
warnings.simplefilter("ignore")


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 76), nn.ReLU(), nn.Linear(76, 10))


def ours(model):
    data = DataSettings(classes=tuple(range(10)), test_share=1 / len(X))
    schema = Schema(form="array", shape=X.shape[1:], data=data)
    holding = RowHolding("site", Rows(X.numpy(), Y.numpy(), Y.numpy()), schema, 0)
    descent = PrivateDescent(model, holding, None, None, steps=STEPS, clip=1.0, multiplier=1.0)
    options = {"round_number": 1, "generator": np.random.default_rng(0), "descent": descent}
    return lambda: train_round(model, holding, None, TrainingSettings(), **options)


def theirs(model, mode="hooks"):
    loss = nn.CrossEntropyLoss()
    model, optimizer, *ghost, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        data_loader=DataLoader(TensorDataset(X[1:], Y[1:]), BATCH),
        criterion=loss,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )

    def epoch():
        for batch in loader.batch_sampler:  # Indexed at once, as ours is, not row by row.
            optimizer.zero_grad()
            (ghost[0] if ghost else loss)(model(X[batch]), Y[batch]).backward()
            optimizer.step()

    return epoch


for build in (mlp, tanh_cnn):
    sides = {"ours": ours(build()), "default": theirs(build()), "ghost": theirs(build(), "ghost")}
    times = {name: [] for name in sides}
    for _ in range(4):
        for name, epoch in sides.items():
            began = time.process_time()
            epoch()
            times[name].append(1000 * (time.process_time() - began) / STEPS)
    print(build.__name__, {name: f"{min(ms):.2f} ms" for name, ms in times.items()})
