# From the top of the checkout: docker build -f deploy/Dockerfile -t npamp-guard .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY policies policies
COPY npamp_guard npamp_guard
RUN python -m venv /opt/guard && /opt/guard/bin/pip install --no-cache-dir --constraint constraints.txt ".[redis]"

FROM python:3.13-slim
COPY --from=build /opt/guard /opt/guard
RUN useradd --uid 10001 guard && install -d -o guard /var/lib/npamp-guard
USER 10001
ENV PATH=/opt/guard/bin:$PATH
HEALTHCHECK --interval=5s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/readyz')"]
ENTRYPOINT ["npamp-guard"]
CMD ["serve", "-c", "/etc/npamp-guard/guard.yaml"]
