ARG BASE_DOCKER=docker.io/rocm/primus:v26.9
FROM ${BASE_DOCKER} AS installed

# For a site with a package index of its own. Never put a password here: the image's history would keep it.
ARG PIP_INDEX_URL
USER 0

# A layer of its own, so that a change to the code installs nothing again.
COPY requirements.txt docker/install.py /opt/primus/
RUN ["python3", "/opt/primus/install.py", "/opt/primus"]

# For use from a shell in the container. A run that Primus starts mounts the launcher's own code.
COPY . /opt/primus/
WORKDIR /opt/primus

FROM installed
# A checkout made under a strict umask must be readable by whoever runs the image.
RUN ["chmod", "-R", "a+rX", "/opt/primus"]
RUN ["python3", "/opt/primus/docker/smoke_test.py", "/opt/primus"]
