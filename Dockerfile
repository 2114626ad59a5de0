# Takes the arguments of vLLM's image:  docker run -p 8000:8000 stoker --model MODEL
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /src
RUN python -m venv /opt/stoker \
 && /opt/stoker/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[events,otel]' \
 && ln -s stoker /opt/stoker/bin/vllm

FROM python:3.12-slim
# On a GPU, Triton compiles its launchers as it runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/stoker /opt/stoker
ENV PATH=/opt/stoker/bin:$PATH STOKER_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["stoker", "serve"]
