"""Ships configs/, data_prep/ and launch/ as subpackages of ovsgg_jax, so that they need no checkout."""

from setuptools import find_packages, setup

SUBPACKAGE_DIRECTORIES = {f"ovsgg_jax.{name}": name for name in ("configs", "data_prep", "launch")}

setup(
    packages=[*find_packages(include=["ovsgg_jax*"]), *SUBPACKAGE_DIRECTORIES],
    package_dir={"ovsgg_jax": "ovsgg_jax", **SUBPACKAGE_DIRECTORIES},
    package_data={"": ["*.html", "*.json", "*.txt", "Dockerfile*", "pretrained/*", "py.typed"]},
)
