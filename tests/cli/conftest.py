import json

import pytest

from mmaemu.cli import main


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert len(err.splitlines()) == 1
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in command else out

    return run
