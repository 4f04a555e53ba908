"""Keeps a LanceDB table of vectors in step with a table of `id` and `text`, and embeds only text that has changed.

    vectors = lancedb.connect("search").create_table("vectors", schema=schema(384), exist_ok=True)
    reembed("db/docs.lance", vectors, model.encode, state="vectors.state")

After a crash the last batch comes again. Applying it twice does no harm, so a state file is enough. Each vector is kept
with its text. After a cleanup of the source, `read_back` shows those texts, and only the rows that differ come again.
"""

from collections.abc import Callable, Sequence

import pyarrow as pa
from lancedb.table import Table

from omnifeed.connector import subscribe

Embed = Callable[[list[str]], Sequence[Sequence[float]]]


def schema(dimensions: int) -> pa.Schema:
    return pa.schema({"id": pa.int64(), "text": pa.string(), "vector": pa.list_(pa.float32(), dimensions)})


def reembed(source: str, vectors: Table, embed: Embed, *, state: str, follow: bool = True) -> None:
    def read_back(_: str) -> pa.RecordBatchReader:
        return vectors.search().select(["id", "text"]).limit(None).to_batches()

    settings = {"source": {"key": ["id"]}, "on_gap": "diff"}
    with subscribe(source, state=state, follow=follow, settings=settings, read_back=read_back) as batches:
        for batch in batches:
            if batch.truncate:
                vectors.delete("true")
            texts = {}  # By id, each text that is not what it was. A row that is gone has none.
            for change in batch.to_table().to_pylist():
                before, after = (row and row["text"] for row in (change["before"], change["after"]))
                if before != after:
                    texts[change["key"]["id"]] = after
            if gone := [id for id, text in texts.items() if text is None]:
                vectors.delete(f"id IN ({', '.join(str(int(id)) for id in gone)})")
            if new := {id: text for id, text in texts.items() if text is not None}:
                changed = list(new.values())
                rows = pa.table(
                    {"id": list(new), "text": changed, "vector": list(embed(changed))}, vectors.schema
                )
                vectors.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(
                    rows
                )
            batch.ack()
