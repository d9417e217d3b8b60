#!/bin/sh
# Usage: ./install.sh [EXTRAS], as in ./install.sh demo,video
# Installs this checkout into .venv with the versions in requirements.lock. uv finds or downloads the
# Python named in .python-version, so python3 may be any version.
set -eu
cd "$(dirname "$0")"
checkout=$PWD

uv=$(command -v uv || echo "$checkout/.uv/bin/uv")
if [ ! -x "$uv" ]; then
  # In the checkout, pyenv would require the version in .python-version, which it may not have.
  (cd / && python3 -m venv "$checkout/.uv")
  .uv/bin/pip install --quiet uv
fi

if [ ! -e .venv ]; then
  "$uv" venv --quiet --seed .venv  # With pip, which the docs and error messages use to add packages.
elif ! .venv/bin/python -c 'import sys; sys.exit(not (3, 13) <= sys.version_info < (3, 15))'; then
  echo "install.sh: $checkout/.venv does not have Python 3.13 or 3.14; delete it and run this again" >&2
  exit 2
fi
"$uv" pip install --python .venv --constraints requirements.lock --editable ".${1:+[$1]}"
