"""Build both images with buildah, and run them as Compose would. Usage: .venv/bin/python .ci/buildah.py [cpu] [gpu]

It needs root and Debian's buildah and debootstrap, but no Docker engine, image registry or card: a Debian root stands
in for the base images. If PIP_FIND_LINKS names a folder, the CPU's torch comes from there.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
from image import ROOT, compose_services, environment_of, free_port

BASE = "stand-in"
OWN_CERTIFICATES = "usr/local/share/ca-certificates"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
USER = 10001
START_SECONDS = 600

# The first process of a namespace takes all the others with it, and its mounts too, however this script ends.
PRIVATE = ["setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
# `buildah run` cannot keep a root read-only, so a container is entered by chroot, with the mounts that Docker makes.
MOUNT_AND_RUN = """
set -e
root=$1 volume=$2 tests=$3
shift 3
mount --bind -o ro "$root" "$root"
mount --bind "$volume" "$root/data"
mount --bind -o ro "$tests" "$root/mnt"
mount --bind -o ro /etc/resolv.conf "$root/etc/resolv.conf"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t tmpfs -o noexec tmpfs "$root/tmp"
mount -t tmpfs -o noexec tmpfs "$root/dev/shm"
"$@"
"""


class Buildah:
    """It keeps all that it makes in one folder."""

    def __init__(self, folder):
        self.folder = folder
        storage = ["--root", folder / "storage", "--runroot", folder / "run", "--storage-driver", "vfs"]
        self.command = ["env", f"TMPDIR={folder}", "buildah", *storage]

    def __call__(self, *arguments):
        return subprocess.check_output([*PRIVATE, *self.command, *arguments], text=True).strip()

    def build(self, tag, context, *flags):
        # The default format has no health check.
        flags = ["--isolation", "chroot", "--format", "docker", "--pull-never", "--tag", tag, *flags]
        subprocess.run([*PRIVATE, *self.command, "build", *flags, context], check=True)


class Container:
    """It runs as the image's user. Its root is read-only, its volume starts as /data, and /mnt holds the tests."""

    def __init__(self, buildah, image):
        self.name = buildah("from", "--pull-never", image)
        self.config = json.loads(buildah("inspect", "--type", "image", image))["Docker"]["config"]
        self.root = Path(buildah("mount", self.name))
        self.volume = buildah.folder / f"{image}-data"
        subprocess.run(["cp", "--archive", self.root / "data", self.volume], check=True)

    def start(self, command, environment, **options):
        mounts = ["sh", "-c", MOUNT_AND_RUN, "sh", self.root, self.volume, ROOT / "tests"]
        chroot = ["chroot", f"--userspec={self.config['User']}", self.root]
        variables = self.config["Env"] + [f"{name}={value}" for name, value in environment.items()]
        line = [*PRIVATE, *mounts, *chroot, "env", "--ignore-environment", *variables, *command]
        return subprocess.Popen(line, stdin=subprocess.DEVNULL, text=True, **options)

    def run(self, command, environment):
        """Its status, and all that it printed."""
        process = self.start(command, environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output, _ = process.communicate(timeout=START_SECONDS)
        return process.returncode, output.strip()

    def output(self, *command):
        status, output = self.run(command, environment={})
        assert status == 0, output
        return output

    @property
    def default_command(self):
        return self.config["Entrypoint"] + self.config["Cmd"]


def make_base(buildah):
    """A Debian root that trusts whatever this machine does, such as a proxy."""
    root = buildah.folder / "debian"
    subprocess.run([*PRIVATE, "debootstrap", "--variant=minbase", "bookworm", root], check=True)
    shutil.copytree(f"/{OWN_CERTIFICATES}", root / OWN_CERTIFICATES, dirs_exist_ok=True)
    container = buildah("from", "scratch")
    buildah("add", container, root, "/")
    for variable in ("PIP_CERT", "SSL_CERT_FILE"):
        buildah("config", "--env", f"{variable}={CERTIFICATES}", container)
    buildah("commit", "--rm", container, BASE)


def check_no_env_file_is_copied(buildah):
    context = buildah.folder / "context"
    (context / "server").mkdir(parents=True)
    shutil.copy(ROOT / ".dockerignore", context)
    for name in (".env", "server/.env", "server/kept.py"):
        (context / name).touch()
    (context / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    buildah.build("context", context)
    root = Path(buildah("mount", buildah("from", "--pull-never", "context")))
    assert [path.name for path in root.rglob("*") if path.is_file()] == ["kept.py"]


def local_torch_flags(buildah):
    """Flags for a build that takes the CPU's torch from PIP_FIND_LINKS, if that is a folder."""
    wheels = os.environ.get("PIP_FIND_LINKS", "")
    if not os.path.isdir(wheels):
        return []
    settings = buildah.folder / "uv"
    settings.mkdir()
    (settings / "uv.toml").write_text('offline = true\nno-index = true\nfind-links = ["/mnt"]\n')
    return ["--volume", f"{wheels}:/mnt:ro", "--volume", f"{settings}:/etc/uv:ro"]


def build_service(buildah, name):
    arguments = service(name)["build"].get("args", {}) | {"BASE": BASE}
    flags = [f"--build-arg={argument}={value}" for argument, value in arguments.items()]
    if name == "cpu":
        flags += local_torch_flags(buildah)
    started = time.monotonic()
    buildah.build(name, ROOT, *flags)
    seconds = time.monotonic() - started

    container = Container(buildah, name)
    size = int(subprocess.check_output(["du", "--summarize", "--bytes", container.root]).split()[0])
    report(f"the {name} image took {seconds:.0f} s to build, and holds {size / 1e9:.1f} GB")
    return container


def service(name, **settings):
    return compose_services(settings, "--profile", "cpu")[name]


def service_environment(name, **settings):
    """The container shares this machine's network, so it stays on loopback and reaches the hub as the machine does."""
    environment = environment_of(service(name, REDPOLL_PORT=str(free_port()), REDPOLL_API_KEY="key", **settings))
    hub = {variable: value for variable, value in os.environ.items() if variable.startswith("HF_HUB_")}
    hub.pop("HF_HUB_CACHE", None)
    return environment | hub | {"REDPOLL_HOST": "127.0.0.1"}


@contextmanager
def serving(container, environment):
    """Wait for the image's own health check, and at the end stop the server as Docker does."""
    _, *health_check = container.config["Healthcheck"]["Test"]
    deadline = time.monotonic() + START_SECONDS
    process = container.start(container.default_command, environment)
    try:
        while container.run(health_check, environment)[0]:
            assert process.poll() is None, "the server exited"
            assert time.monotonic() < deadline, "the server did not become healthy"
            time.sleep(2)
        url = f"http://127.0.0.1:{environment['REDPOLL_PORT']}/v1"
        yield openai.OpenAI(base_url=url, api_key=environment["REDPOLL_API_KEY"], max_retries=0)
        [server] = [child for child in psutil.Process(process.pid).children(True) if child.name() == "redpoll"]
        server.send_signal(signal.SIGTERM)
        assert process.wait(timeout=40) == 0
    finally:
        process.kill()
        process.wait()


def check_is_confined(container):
    assert container.output("id", "-u") == str(USER)
    status, output = container.run(["touch", "/var/tmp/file"], environment={})  # its mode lets anyone write
    assert status != 0 and "Read-only file system" in output, output


def check_answers(container, environment):
    with serving(container, environment) as client:
        [model] = client.models.list()
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = client.chat.completions.create(model=model.id, messages=[question], temperature=0, max_tokens=8)
    answer = reply.choices[0].message.content
    assert "Paris" in answer, answer
    assert list(container.volume.glob(".cache/redpoll/*/*")), "compiled kernels must land in the volume"
    report(f"{model.id} answered {answer!r}")


def check_refuses(container, environment, reason):
    status, output = container.run(container.default_command, environment)
    assert status == 1 and reason in output, output
    assert not list(container.volume.glob(".cache/huggingface/*")), "it must fail before any download"
    report(f"refused: {output}")


def check_cpu_image(container):
    packages = container.output("/opt/redpoll/bin/pip", "freeze").lower().splitlines()
    assert not [package for package in packages if package.startswith(("nvidia", "cuda", "triton"))]
    check_refuses(container, service_environment("cpu", REDPOLL_BACKEND="cuda"), reason="built without CUDA")
    check_refuses(container, service_environment("cpu", REDPOLL_THREADS="many"), reason="REDPOLL_THREADS")
    check_answers(container, service_environment("cpu"))


def check_gpu_image(container):
    """No driver is passed in, so this holds on a machine with a card too."""
    check_refuses(container, service_environment("gpu"), reason="NVIDIA driver 580 or later")
    check_answers(container, service_environment("gpu", REDPOLL_BACKEND="cpu"))
    report(container.output("/opt/redpoll/bin/python", "/mnt/support/compile_for_card.py", "90", "smollm2-135m"))
    assert list(container.volume.glob(".triton/**/*.cubin")), "compiled kernels must land in the volume"


def report(finding):
    print(f"==> {finding}", flush=True)


CHECKS = {"cpu": check_cpu_image, "gpu": check_gpu_image}


def main(names):
    if not set(names) <= set(CHECKS) or os.geteuid() != 0:
        sys.exit(__doc__)
    if not (shutil.which("buildah") and shutil.which("debootstrap")):
        sys.exit("First run: apt-get install buildah debootstrap")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # by an exception, so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="redpoll-images-") as folder:
        buildah = Buildah(Path(folder))
        check_no_env_file_is_copied(buildah)
        make_base(buildah)
        for name in names:
            container = build_service(buildah, name)
            check_is_confined(container)
            CHECKS[name](container)
            buildah("rm", container.name)
            buildah("rmi", name)
    report("all checks passed")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHECKS))
