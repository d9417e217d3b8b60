"""OvSGTR with the random weights of the tests that compare it with its authors' code (the test oracle).

Unlike the default initialization, they spread the deformable sampling locations as trained weights do.
"""

from pathlib import Path

import torch

from ovsgg_jax.weights.folder import save_model
from tests.oracles.ovsgtr.weights import state_dict as build_state_dict
from tests.ovsgtr_oracle import build_oracle_model
from tests.weights.checkpoint_builders import write_checkpoint


def write_ovsgtr_model(directory: Path, backbone: str) -> None:
    """Saves the open-vocabulary model with `backbone` in `directory`."""
    save_model(build_oracle_model(f"{backbone}_open"), directory)


def write_torch_checkpoint(directory: Path, backbone: str) -> None:
    """Writes model.pth in `directory`: the model with `backbone`, in the checkpoint format of its authors."""
    state = {key: torch.from_numpy(value) for key, value in build_state_dict(f"{backbone}_open").items()}
    write_checkpoint(directory / "model.pth", state)
