# Sourced by scripts/demo, scripts/test and .ci/run. Makes .venv if it is missing or out of date.
# shellcheck shell=sh
if ! cmp -s pyproject.toml .venv/installed.toml; then
    echo "Installing into .venv; the first time takes a few minutes" >&2
    [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --editable '.[dev]'
    cp pyproject.toml .venv/installed.toml
fi
