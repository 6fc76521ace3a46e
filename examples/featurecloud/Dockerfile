# From the repository's root:
#   docker build -f examples/featurecloud/Dockerfile --build-arg APP=train -t silomark-train .
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /silomark/
COPY src /silomark/src
RUN pip install --no-cache-dir "/silomark[featurecloud]"
ARG APP=train
ENV APP=$APP
EXPOSE 5000
CMD ["sh", "-c", "exec python -m silomark.featurecloud \"$APP\" --host 0.0.0.0"]
