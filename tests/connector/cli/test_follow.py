"""`changes --follow` has the watcher and the table holds of `run`."""

import json
import subprocess
import sys

import pytest

from tests.support.tables import write


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of new files.")
def test_a_commit_is_printed_before_the_next_poll_while_another_table_is_held(tmp_path):
    folder = tmp_path / "db"
    for name in ("bad", "good"):
        write(folder / f"{name}.lance", {"id": [1]})
    (data,) = (folder / "bad.lance/data").iterdir()
    data.write_bytes(b"")
    settings = ["source.key=[id]", "poll_interval=1h", "on_halt=hold"]
    command = [sys.executable, "-c", "from omnifeed.connector.cli.main import main; main()"]
    command += ["changes", folder, "--follow", *(f"--set={setting}" for setting in settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert json.loads(process.stdout.readline())["after"] == {"id": 1}
            write(folder / "good.lance", {"id": [2]})
            assert json.loads(process.stdout.readline())["after"] == {"id": 2}
            process.terminate()
            assert "The table bad has halted" in process.communicate(timeout=60)[1]
            assert process.returncode == 0
        finally:
            process.kill()
