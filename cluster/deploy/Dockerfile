# The image for kuberay-job.yaml. From the repository's root:
#   pip wheel --no-deps --wheel-dir dist . && docker build --file cluster/deploy/Dockerfile --tag YOUR/rayform:0.3.0 .
# PyPI's torch 2.13 is built for CUDA 13.0. Only Ray's CUDA images keep the C compiler that Triton needs.
FROM rayproject/ray:2.61.0-py311-cu130
COPY cluster/deploy/constraints.txt dist/rayform-0.3.0-py3-none-any.whl /opt/rayform/
RUN pip install --no-cache-dir --constraint /opt/rayform/constraints.txt /opt/rayform/rayform-0.3.0-py3-none-any.whl
