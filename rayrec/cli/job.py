"""What a submitted job runs. It needs only the standard library until it knows that the rest is there."""

import io
import json
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from rayrec.cli import main

PACKAGES_BY_MODULE = {
    "cloudpickle": "cloudpickle",
    "jinja2": "jinja2",
    "numba": "numba",
    "numpy": "numpy",
    "pandas": "ray[data]",
    "psutil": "psutil",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "rich": "rich",
    "safetensors": "safetensors",
    "tensorboardX": "tensorboardX",
    "torch": "torch",
    "typer": "typer",
    "xxhash": "xxhash",
    "yaml": "pyyaml",
}
_PIECE_CHARACTERS = 2000  # Ray sends whole lines of a log, and the client refuses a huge message


def run(arguments: list[str]) -> None:
    """Run a command, or exit with advice if this node lacks a package that rayrec needs."""
    if missing := [package for module, package in PACKAGES_BY_MODULE.items() if find_spec(module) is None]:
        pip = ", ".join(f'"{package}"' for package in missing)
        print(
            f"Error: The cluster lacks {', '.join(missing)}. Install that on every node, or have Ray do it for this "
            f"job: --runtime-env '{{\"pip\": [{pip}]}}'",
            file=sys.stderr,
        )
        sys.exit(2)
    main(arguments)


def run_with_default(verb: str, config: str) -> None:
    """Run a command for a script in jobs/, with `config` where the command line names none."""
    arguments = sys.argv[1:]
    names_config = arguments and "=" not in arguments[0] and not arguments[0].startswith("-")
    if not names_config:
        arguments = [config, *arguments]
    run([verb, *arguments])


def run_submitted(command_file: str) -> None:
    """Run the command that `rayrec submit` wrote to a file.

    If that names a mark, standard output is written as lines of the mark and a JSON string, which `submit` picks out.
    """
    command = json.loads(Path(command_file).read_text())
    if not command["stdout_mark"]:
        return run(command["arguments"])
    captured = io.StringIO()
    try:
        with redirect_stdout(captured):
            run(command["arguments"])
    finally:
        text = captured.getvalue()
        for start in range(0, len(text), _PIECE_CHARACTERS):
            sys.stdout.write(f"{command['stdout_mark']}{json.dumps(text[start : start + _PIECE_CHARACTERS])}\n")
            sys.stdout.flush()


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[2].startswith("@"):  # the verb before it is for Ray's list of jobs
        run_submitted(sys.argv[2][1:])
    else:
        run(sys.argv[1:])
