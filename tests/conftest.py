import gc
import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from ovsgg_jax.compilation import configure_compilation
from ovsgg_jax.errors import InputError
from ovsgg_jax.language.wordnet import load_wordnet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Accelerators multiply in reduced precision by default, which reorders the detector's top-k queries.
jax.config.update("jax_default_matmul_precision", "highest")
# Tracing and imports allocate millions of objects, which the default threshold of 2,000 scans too often.
gc.set_threshold(50_000)
# Container images often set this, so that every worker and subprocess would compile its imports from source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores SIGINT, which the tests of interruption send.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Disables LLVM's optimizations in the default suite, whose run time is mostly compilation.

    This halves the compilation time. XLA's own passes still run. Any other `-m` expression, such as
    `-m slow` or `-m ""`, compiles as the commands do.
    """
    if config.getoption("markexpr") == "not slow":
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for subprocesses


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assigns tests that share a training run, a server or compiled programs to the same xdist worker."""
    for item in items:
        group = item.nodeid.partition("::")[0]
        if "tiny_workdir" in item.fixturenames:
            group = "tiny_workdir"
        elif "demo_server" in item.fixturenames:
            group = "demo_server"
        elif group.startswith("tests/methods/dpa/"):  # They share a training run.
            group = "dpa"
        elif group.endswith("_oracle.py"):  # They share forward passes.
            group = "oracle"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory, worker_id):
    """Points OVSGG_CACHE at a temporary directory, to isolate the tests from the user's cache.

    The xdist workers of one run and their subprocesses share its compiled programs.
    """
    cache_directory = tmp_path_factory.mktemp("cache")
    if worker_id != "master":
        shared_directory = tmp_path_factory.getbasetemp().parent / "compiled"
        shared_directory.mkdir(exist_ok=True)
        (cache_directory / "compiled").symlink_to(shared_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVSGG_CACHE", str(cache_directory))
        configure_compilation()  # JAX keeps its first cache directory, and some tests change OVSGG_CACHE.
        yield


@pytest.fixture(scope="session")
def real_data():
    """Samples in their sources' formats: coco_captions/, factual/, format_samples/, spatial_robot/, vrd/.

    The last two also contain graphs_SPLIT.jsonl.
    """
    directory = os.environ.get("OVSGG_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set OVSGG_TEST_DATA to a directory of real images")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def spacy_model():
    pytest.importorskip("en_core_web_sm", reason="run: python -m spacy download en_core_web_sm")


@pytest.fixture(scope="session")
def wordnet():
    try:
        return load_wordnet()
    except InputError as error:
        pytest.skip(str(error))
