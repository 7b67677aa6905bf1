# One image for the scheduler, the workers and the fit. From the repository's root:
#
#     docker build -f deploy/Dockerfile -t distlearn .

FROM python:3.15-slim

COPY pyproject.toml README.md /source/
COPY distlearn /source/distlearn
RUN pip install --no-cache-dir "/source[s3]" && useradd --create-home --uid 1000 distlearn

USER 1000
WORKDIR /home/distlearn
CMD ["distlearn", "--help"]
