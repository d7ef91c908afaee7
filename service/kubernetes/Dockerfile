# Build from the repository root: docker build -f service/kubernetes/Dockerfile -t sysmon .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md /source/
COPY service /source/service
COPY sysmon /source/sysmon
RUN python -m venv /opt/sysmon && /opt/sysmon/bin/pip install --no-cache-dir "/source[prometheus]"

FROM python:3.12-slim
COPY --from=build /opt/sysmon /opt/sysmon
ENV PATH=/opt/sysmon/bin:$PATH
USER 1000:1000
ENTRYPOINT ["sysmon"]
CMD ["serve"]
