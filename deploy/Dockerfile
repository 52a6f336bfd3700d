# From the repository's root: docker build -f deploy/Dockerfile -t feedline:0.1.0 .
# Your own image starts FROM this one, and adds the pipeline's code and libraries under /app.
FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY feedline feedline
COPY protocol protocol
COPY producer producer
COPY broker broker
COPY consumer consumer
RUN python -m venv /opt/feedline && /opt/feedline/bin/pip install --no-cache-dir ".[images,formats,metrics]"

FROM python:3.12-slim
COPY --from=build /opt/feedline /opt/feedline
RUN useradd --uid 10001 --create-home feedline && install -d -o feedline -g feedline /app /var/lib/feedline /etc/feedline
ENV PATH=/opt/feedline/bin:$PATH FEEDLINE_KEY_FILE=/etc/feedline/key
USER 10001:10001
WORKDIR /app
EXPOSE 7700-7703 9770
ENTRYPOINT ["feedline"]
CMD ["--help"]
