# The trainer image for TPU hosts. Its context is the root of a checkout, or the tree of launch/sources.py.
FROM python:3.14-slim
ENV PYTHONUNBUFFERED=1 UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1
WORKDIR /app

# PyTorch is needed only to read published checkpoints.
COPY pyproject.toml ./
RUN pip install --no-cache-dir uv \
    && uv pip install --torch-backend=cpu --requirements=pyproject.toml --extra=cloud --extra=convert --extra=tpu

COPY . .
RUN uv pip install --no-deps --editable .
