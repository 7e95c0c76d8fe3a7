"""Turns a script and its arguments into a job that carries no credentials."""

import os
import re
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oncemap.deploy.credentials import is_secret_name, without_secrets
from oncemap.deploy.errors import CommandError

# Where credentials are usually kept. Ray adds .git, virtual environments, and what .gitignore and .rayignore name.
_NEVER_UPLOADED = (
    *(".env", ".env.*", ".envrc", ".git-credentials", ".netrc", ".pypirc"),
    *(".aws", ".cache", ".config", ".docker", ".kube", ".ray", ".ssh"),
)
_KEEP_ON_NODES = "Whoever can list jobs would see it. Give it to the nodes instead, as a variable, a file or a role."


@dataclass(frozen=True)
class Submission:
    id: str
    entrypoint: str
    runtime_env: dict[str, Any]

    @classmethod
    def of(
        cls,
        script: Path,
        arguments: Sequence[str] = (),
        *,
        folder: Path | None = None,
        variables: Sequence[str] = (),
        excludes: Sequence[str] = (),
    ) -> "Submission":
        if not script.is_file():
            raise CommandError(f"There is no script at {script}.")
        script = script.parent.resolve() / script.name
        folder = (folder or script.parent).resolve()
        if not script.is_relative_to(folder):
            raise CommandError(
                f"The script must be inside the folder that is uploaded, and {script} is not in {folder}."
            )
        for position, argument in enumerate(arguments, 1):
            if without_secrets(argument) != argument:
                raise CommandError(f"Argument {position} of the script holds a credential.", _KEEP_ON_NODES)
        name = re.sub(r"[^A-Za-z0-9]+", "-", script.stem)[:40].strip("-") or "job"
        return cls(
            f"{name}-{secrets.token_hex(4)}",
            # Ray gives the entrypoint to a shell.
            shlex.join(["python", f"./{script.relative_to(folder)}", *arguments]),
            {
                "working_dir": str(folder),
                "excludes": [*_NEVER_UPLOADED, *excludes],
                "env_vars": dict(map(_variable, variables)),
            },
        )


def _variable(assignment: str) -> tuple[str, str]:
    name, has_value, value = assignment.partition("=")
    if not name.isidentifier():
        raise CommandError("--env takes NAME=VALUE, or the NAME of a variable of this shell.")
    if not has_value:
        if name not in os.environ:
            raise CommandError(f"--env {name} has no value, and this shell has no such variable.")
        value = os.environ[name]
    if is_secret_name(name) or without_secrets(value) != value:
        raise CommandError(f"--env {name} looks like a credential.", _KEEP_ON_NODES)
    return name, value
