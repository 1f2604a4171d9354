# The image for helm/baton. PyTorch's wheels bring their own CUDA, so a node needs only NVIDIA's driver.
FROM python:3.12-slim-bookworm

# torch.compile and Triton need a compiler. KubeRay's own probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv

WORKDIR /src
ENV UV_PROJECT_ENVIRONMENT=/usr/local UV_NO_CACHE=1
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --inexact --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --inexact --no-editable

# With that file in its home, Ray does not ask cloud metadata addresses where it is running.
RUN useradd --create-home --uid 1000 baton && install -d -o baton /cache && echo '{}' > /home/baton/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/baton
ENV XDG_CACHE_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
CMD ["baton", "serve", "--host", "0.0.0.0"]
