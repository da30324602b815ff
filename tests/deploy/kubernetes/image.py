"""Stands in for a container engine: a fresh Debian in a folder, entered by chroot. Needs root."""

import os
import re
import shlex
import shutil
import ssl
import subprocess

from tests.deploy.kubernetes import dockerfile

_CERTIFICATES = "/tmp/certificates.pem"


class Image:
    def __init__(self, folder, **build_args):
        self.file, self.root = dockerfile.read(**build_args), folder / "root"
        suite = re.fullmatch(r"debian:(\w+)-slim", self.file.base)[1]
        # The folder is thrown away, so dpkg need not wait for the disk.
        flags = ["--quiet", "--mode=root", "--variant=minbase", "--dpkgopt=force-unsafe-io"]
        subprocess.run(["mmdebstrap", *flags, suite, self.root], check=True)
        dockerfile.copy_context(context := folder / "context")
        network = self._lend_network()
        for step in self.file.steps:
            here = self.root / step.folder.lstrip("/")
            here.mkdir(parents=True, exist_ok=True)
            if step.verb == "RUN":
                command = self._entering(["sh", "-c", step.text], step.folder, network | step.env)
                subprocess.run(command, check=True)
            else:
                *sources, target = step.text.split()
                subprocess.run(["cp", "-r", *sources, here / target], cwd=context, check=True)

    def command_of(self, pod, volumes, words=None, **env):
        """What runs the pod's container, or other words in it. `volumes` has a folder for each."""
        user, mounts = pod.spec["securityContext"], []
        if pod.container["securityContext"]["readOnlyRootFilesystem"]:
            mounts.append(["-o", "bind,ro", self.root, self.root])
        for mount in pod.container["volumeMounts"]:
            # As the kubelet leaves a volume: root's, and open to the pod's group.
            (volume := volumes / mount["name"]).mkdir(exist_ok=True)
            os.chown(volume, 0, user["fsGroup"])
            volume.chmod(0o2775)
            mounts.append(["--bind", volume, f"{self.root}{mount['mountPath']}"])
        ids = f"--reuid={user['runAsUser']} --regid={user['runAsGroup']} --groups={user['fsGroup']}"
        setpriv = f"setpriv {ids} --bounding-set=-all --no-new-privs --pdeathsig=keep".split()
        words = words or [*self.file.entrypoint, *pod.args]
        return self._entering([*setpriv, *words], self.file.folder, pod.env | env, mounts)

    def _entering(self, words, folder, env, mounts=()):
        """The mounts are in a namespace of their own, so none outlives the command."""
        mounts = [
            *mounts,
            ["-t", "proc", "proc", self.root / "proc"],
            ["-t", "tmpfs", "shm", self.root / "dev/shm"],
        ]
        variables = [f"{name}={value}" for name, value in env.items()]
        enter = ["exec", "chroot", self.root, "env", "-i", "-C", folder, *variables, *words]
        lines = [*(["mount", *mount] for mount in mounts), enter]
        script = "\n".join(shlex.join(map(str, line)) for line in lines)
        return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script]

    def _lend_network(self):
        """This machine's names, proxies and certificates, for the build's downloads."""
        for name in ("etc/hosts", "etc/resolv.conf"):
            shutil.copy(f"/{name}", self.root / name)
        passed = r".*_PROXY|(PIP|UV)_(INDEX_URL|DEFAULT_INDEX|.*TIMEOUT)"
        env = {name: x for name, x in os.environ.items() if re.fullmatch(passed, name, re.I)}
        if bundle := ssl.get_default_verify_paths().cafile:
            shutil.copy(bundle, f"{self.root}{_CERTIFICATES}")
            env |= {"SSL_CERT_FILE": _CERTIFICATES, "PIP_CERT": _CERTIFICATES}
        return env
