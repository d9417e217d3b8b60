import pytest

SLURM_COMMAND = "slurm --gpus-per-node=1"
XPK_COMMAND = "xpk --cluster=a --tpu-type=v6e-8"


@pytest.mark.parametrize(
    ("command_line", "status", "message"),
    [
        ("local --processes=2", 2, "after --"),
        ("local --processes=2 --config=a", 2, "is a trainer argument"),
        ("local --processes=0 -- --config=a", 2, "positive"),
        ("local --processes=2 --gpu -- --config=a", 2, "unrecognized"),
        ("local --processes=2 -- --config=a --distributed", 2, "remove --distributed"),
        ("local --processes=2 --python=absent -- --config a", 127, "cannot run absent"),
        (f"{SLURM_COMMAND} --time=2h -- --config=a", 2, "is not MINUTES"),
        (f"{SLURM_COMMAND} --time=4:00 -- --config=a", 2, "is 240 s"),
        (f"{SLURM_COMMAND} --time=60 --gpus-per-task=1 -- --config=a", 2, "hide GPUs"),
        (f"{SLURM_COMMAND} --time=60 -- --config=a", 127, "cannot run sbatch"),
        (f"{XPK_COMMAND} --workload=My_run --image=a -- --config=a", 2, "lowercase letters"),
        (f"{XPK_COMMAND} --workload=a --image=a -- --config=a", 2, "--workdir"),
        (f"{XPK_COMMAND} --workload=a --repository=a:1 -- --config=a --workdir /a", 2, "no tag"),
        ("tpu_vm --tpu=a --zone=b -- --config=a --workdir=runs/a", 2, "--workdir"),
    ],
)
def test_launcher_reports_invalid_arguments(cluster, command_line, status, message):
    result = cluster.run_launcher(*command_line.split())
    assert result.returncode == status
    assert message in result.stderr and "Traceback" not in result.stderr
