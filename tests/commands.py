import contextlib
import io
import json

import pytest

from rayrec.cli import main


def cli(*arguments, code=0):
    """In this process. Returns standard output, or for a user's mistake its message."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.raises(SystemExit) as stop, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        main(list(map(str, arguments)))
    assert stop.value.code == code, err.getvalue()
    return (err if code == 2 else out).getvalue()


def cli_json(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code))
