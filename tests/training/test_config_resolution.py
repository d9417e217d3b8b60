"""The default global batch size of OvSGTR (here `ovdr:swinb`) does not depend on the number of devices."""

import pytest

from ovsgg_jax.main import main
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.config_resolution import resolve_batch_size


@pytest.mark.parametrize(
    ("device_count", "overrides", "run_record", "expected"),
    [
        (1, [], None, (16, 4)),
        (2, [], None, (16, 2)),
        (4, [], None, (16, 1)),
        (16, [], None, (16, 1)),
        (1, ["--config.microbatches=2"], None, (16, 2)),
        (1, ["--config.batch_size=8"], None, (8, 1)),
        (64, ["--config.batch_size=64"], None, (64, 1)),
        (32, [], {"batch_size": 128}, (128, 1)),
        (8, [], {"batch_size": 128}, (128, 4)),
        (2, [], {"batch_size": 12}, (12, 2)),
    ],
)
def test_resolve_batch_size_resolves_defaults(monkeypatch, device_count, overrides, run_record, expected):
    monkeypatch.setattr("jax.device_count", lambda: device_count)
    config = resolve_batch_size(load_config("ovdr:swinb", overrides), run_record)
    assert (config.batch_size, config.microbatches) == expected


@pytest.mark.parametrize("device_count", [3, 32, 64])
def test_main_requires_explicit_batch_size_if_devices_do_not_divide_default(
    monkeypatch, tmp_path, capsys, device_count
):
    monkeypatch.setattr("jax.device_count", lambda: device_count)
    assert main(["--config=ovdr:swinb", f"--workdir={tmp_path}"]) == 2
    assert f"set --config.batch_size to a multiple of {device_count}" in capsys.readouterr().err
