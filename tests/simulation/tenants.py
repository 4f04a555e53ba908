"""Many sources, which are added, removed and damaged between the acts."""

import random
import shutil
from pathlib import Path

from tests.simulation.history import History, Table
from tests.simulation.oracle import Replay
from tests.support.topics import Published


def tenant_history(root: Path, seed: int, writes: int) -> History:
    """In the second act `late` comes, `away` is gone and `hurt` is damaged. The third has them all whole.

    Each tenant is a folder with the table `t`. `versions` is by tenant.
    """
    rng, written = random.Random(seed), root / "written"
    tables = {name: Table(written / name / "t.lance", rng) for name in ("away", "hurt")}
    history = History(root, {}, troubled={1})
    history.end_act(written)
    for table in tables.values():
        for operation in rng.sample(("insert", "upsert", "delete"), writes):
            table.play(operation)
    tables["late"] = Table(written / "late/t.lance", rng)
    history.end_act(written)
    shutil.rmtree(root / "act-1/away")
    min((root / "act-1/hurt/t.lance/_versions").glob("*.manifest")).write_bytes(b"damaged")
    history.end_act(written)
    history.versions = {name: table.versions for name, table in tables.items()}
    return history


def check_tenants(published: Published, history: History) -> None:
    published.check(interleaved=True)
    assert published.data.keys() == {f"{name}.table.t" for name in history.versions}
    for name, versions in history.versions.items():
        assert {event["source"]["db"] for event in published.events(f"{name}.table.t")} == {name}
        Replay(versions).judge(published.data[f"{name}.table.t"])
