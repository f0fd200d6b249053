FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md ./
COPY labcore labcore
COPY labctl labctl
COPY hostagent hostagent
COPY reservations reservations
COPY templates templates
RUN UV_PROJECT_ENVIRONMENT=/opt/labctl uv sync --frozen --no-dev --no-editable --compile-bytecode

FROM python:3.12-slim
RUN useradd --system --uid 10001 labctl && install -d -o labctl -m 700 /data
COPY --from=build /opt/labctl /opt/labctl
ENV PATH=/opt/labctl/bin:$PATH LABCTL_DATA_DIR=/data PYTHONUNBUFFERED=1
USER labctl
WORKDIR /data
VOLUME /data
EXPOSE 8000
CMD ["labctl-server", "up", "--listen", "0.0.0.0"]
