"""Writes tests/fixtures/tables/ with pyarrow: each Parquet file, and beside it the same rows as JSONL.

pip install pyarrow && python tests/reference/make_table_fixtures.py
"""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet

FOLDER = Path(__file__).parent.parent / "fixtures" / "tables"
PAIRS = [('Say "a, b"', "a,\nb"), ("007", ""), ("café?", "NULL")]


def write(name, rows, **extra_columns):
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = pyarrow.Table.from_pylist(rows)
    for key, column in extra_columns.items():
        table = table.append_column(key, column)
    pyarrow.parquet.write_table(table, FOLDER / f"{name}.parquet", row_group_size=2)


def chat(question, answer):
    first = [{"role": "user", "content": question}, {"role": "assistant", "content": "[{ }]", "weight": 0}]
    return {"messages": [*first, {"role": "user", "content": "Again"}, {"role": "assistant", "content": answer}]}


def main():
    FOLDER.mkdir(exist_ok=True)
    write(
        "pairs",
        [{"question": question, "answer": answer} for question, answer in PAIRS],
        image=pyarrow.array([b"\xff", None, b""]),
        time=pyarrow.array([0, 86_400, None], pyarrow.timestamp("s")),
        score=pyarrow.array([0.5, float("inf"), float("nan")]),
        tags=pyarrow.array([[("a", 1)], [], None], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    )
    write("chats", [chat(*pair) for pair in PAIRS])
    write("ids", [{"input_ids": [i, 7, 200, i + 3], "loss_mask": [False, i > 0, True, True]} for i in range(3)])


if __name__ == "__main__":
    main()
