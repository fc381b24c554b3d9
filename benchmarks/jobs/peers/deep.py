"""torchfm's networks, trained as the BARS benchmark trains them."""

import math
from copy import deepcopy
from typing import Any

import numpy as np

from benchmarks.jobs.peers.common import id_codes, time_of
from benchmarks.machine import CORES
from benchmarks.split import Split

PATIENCE = 2


def torchfm(
    split: Split,
    rank: int,
    hidden: tuple[int, ...],
    dropout: float,
    cin: tuple[int, ...],
    batch: int,
    epochs: int,
    limit: float = math.inf,
) -> dict[str, Any]:
    """DeepFM, or xDeepFM given `cin`, under Adam.

    With validation rows, an epoch that does not raise their AUC cuts the rate tenfold, two in a row end the
    fit, and the best epoch predicts.
    """
    import torch
    from sklearn.metrics import roc_auc_score
    from torchfm.model.dfm import DeepFactorizationMachineModel as DeepFM
    from torchfm.model.xdfm import ExtremeDeepFactorizationMachineModel as XDeepFM

    torch.set_num_threads(CORES)
    torch.manual_seed(0)
    train, test, sizes = (
        (_codes(split.train, split), _codes(split.test, split), split.groups)
        if split.groups
        else id_codes(split)
    )
    shape = sizes, rank, hidden, dropout
    model = XDeepFM(*shape, cin, split_half=False) if cin else DeepFM(*shape)
    # Its linear weights start as standard normals, which Adam would take hundreds of epochs to undo.
    torch.nn.init.zeros_(model.linear.fc.weight)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    X, y = torch.as_tensor(train), torch.as_tensor(split.y, dtype=torch.float32)

    def epoch() -> None:
        model.train()
        for rows in torch.randperm(len(y)).split(batch):
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy(model(X[rows]), y[rows]).backward()
            optimiser.step()

    @torch.no_grad()
    def predict(codes: np.ndarray) -> np.ndarray:
        return torch.cat([model.eval()(rows) for rows in torch.as_tensor(codes).split(batch)]).numpy()

    times, best, best_state, stale = [], 0.0, model.state_dict(), 0
    while len(times) < epochs and stale < PATIENCE and sum(times) < limit:
        times.append(time_of(epoch))
        if split.validation:
            auc = roc_auc_score(split.validation[1], predict(_codes(split.validation[0], split)))
            if auc > best:
                best, best_state, stale = auc, deepcopy(model.state_dict()), 0
            else:
                stale += 1
                optimiser.param_groups[0]["lr"] /= 10
    model.load_state_dict(best_state)
    found = {"seconds": sum(times), "step": float(np.median(times[1:] or times)), "steps": len(times)}
    return found | {"converged": stale == PATIENCE, "prediction": predict(test)}


def _codes(X: Any, split: Split) -> np.ndarray:
    """A one-hot matrix's ids, numbered from 0 in each field."""
    return X.indices.reshape(X.shape[0], -1) - (np.cumsum(split.groups) - split.groups)
