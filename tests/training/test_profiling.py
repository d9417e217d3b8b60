import json

import jax
import pytest

from ovsgg_jax.main import main
from tests.training.runs import build_arguments


def train_layout_scorer(train_file, workdir, *overrides):
    """Trains the model that predicts relations from class names and boxes. Returns the exit status."""
    return main(
        build_arguments("layout:tiny", workdir, f"data.train={train_file}", "batch_size=16", *overrides)
    )


def read_traced_steps(workdir):
    latest_trace = max(workdir.glob("profile/plugins/profile/*/*.xplane.pb"))
    planes = jax.profiler.ProfileData.from_file(str(latest_trace)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return sorted({int(dict(event.stats)["step_num"]) for event in events if event.name == "train"})


@pytest.mark.slow
def test_profile_traces_selected_steps(small_train_file, tmp_path, capsys):
    assert train_layout_scorer(small_train_file, tmp_path, "steps=4", "profile=2-3") == 0
    assert read_traced_steps(tmp_path) == [2, 3]
    assert f"The profile is in {tmp_path / 'profile'}" in capsys.readouterr().out


@pytest.mark.slow
def test_profile_may_change_when_resuming(small_train_file, tmp_path):
    assert train_layout_scorer(small_train_file, tmp_path, "steps=4") == 0
    assert not (tmp_path / "profile").exists()
    assert train_layout_scorer(small_train_file, tmp_path, "steps=6", "profile=1-99") == 0
    assert read_traced_steps(tmp_path) == [5, 6]

    saved_config = json.loads((tmp_path / "config.json").read_text())
    del saved_config["profile"]  # An earlier release did not write this key.
    (tmp_path / "config.json").write_text(json.dumps(saved_config))
    assert train_layout_scorer(small_train_file, tmp_path, "steps=7", "profile=7") == 0
    assert read_traced_steps(tmp_path) == [7]


@pytest.mark.parametrize("value", ["0", "5-3", "-2", "3-", "1.5", "2:4", "True"])
def test_profile_rejects_invalid_value_before_writing_files(tmp_path, capsys, value):
    assert main(build_arguments("layout:tiny", tmp_path / "run", f"profile={value}")) == 2
    assert f"profile is '{value}'; expected a step or a range" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
