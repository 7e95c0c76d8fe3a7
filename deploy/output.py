"""How commands speak: text or JSON, one message for an error, and never a secret."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from oncemap.deploy.credentials import without_secrets
from oncemap.deploy.errors import CommandError

INTERRUPTED = 130  # the exit code that shells give for Ctrl-C


@dataclass(frozen=True)
class Output:
    """With `--json`, stdout gets exactly one JSON document, and everything else goes to stderr."""

    as_json: bool

    def result(self, value: Any, text: str = "") -> None:
        if self.as_json:
            click.echo(json.dumps(_cleaned(value), indent=2))
        elif text:
            click.echo(without_secrets(text))

    def stream(self, text: str) -> None:
        click.echo(without_secrets(text), nl=False, err=self.as_json)

    def note(self, text: str) -> None:
        click.echo(without_secrets(text), err=True)


def with_output(command: Callable[..., int | None]) -> Callable[..., None]:
    """Adds `--json`, and passes an `Output` as the first argument. The command may return an exit code."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result, or the error, as JSON.")
    @functools.wraps(command)
    def run(as_json: bool, **arguments: Any) -> None:
        output = Output(as_json)
        try:
            exit_code = command(output, **arguments)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has seen enough.
        except (CommandError, OSError, ValueError, ImportError) as error:
            output.result({"error": str(error)})
            output.note(f"Error: {error}")
            exit_code = 1
        except KeyboardInterrupt:
            output.result({"error": "Interrupted."})
            exit_code = INTERRUPTED
        raise SystemExit(exit_code or 0)

    return run


def table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    lines = [[name.replace("_", " ").upper() for name in columns]]
    lines += [["-" if row[name] is None else str(row[name]) for name in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cleaned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
