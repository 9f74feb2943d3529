"""What a submitted job runs. It needs only the standard library until it knows that the rest is there."""

import sys
from importlib.util import find_spec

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


if __name__ == "__main__":
    run(sys.argv[1:])
