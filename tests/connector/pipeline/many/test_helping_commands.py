"""`init` and `ddl` under a `*`, where several sources have tables of the same names."""

import re

import pytest
import yaml

from tests.support.cli import omnifeed
from tests.support.tenants import folder, graph


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "tenants"
    graph(root, "acme"), folder(root, "shop"), folder(root, "twice", ids=(1, 1))
    return root


def test_init_gives_no_source_the_key_of_another(root, tmp_path):
    graph(root, "bad")
    (root / "bad.omni/_schema.ir.json").write_text("{")
    text = omnifeed("init", root / "*").stdout
    assert yaml.safe_load(text)["source"] == {"uri": str(root / "*")}
    assert re.findall(r"(\S+) has no key", text) == ["twice/users"]
    assert "bad cannot be read" in text


def test_ddl_names_each_table_after_its_source(root):
    text = omnifeed("ddl", "--for", "flink", root / "*").stdout
    assert sorted(re.findall("CREATE TABLE `(.*)`", text)) == [
        "acme/Knows",
        "acme/Person",
        "shop/users",
        "twice/users",
    ]
