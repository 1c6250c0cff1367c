"""Reads the runs that W&B wrote to disk. Call `wandb.finish()` first: until then the file holds only its header."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

# A .wandb file is a LevelDB log behind a file header: records are cut into chunks that never cross a block.
FILE_HEADER = 7
BLOCK = 32768
CHUNK_HEADER = struct.Struct("<4xHB")
ENDS_A_RECORD = {1, 4}


@dataclass
class Run:
    folder: Path
    id: str = ""
    name: str = ""
    group: str = ""
    project: str = ""
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)  # only what was set on it; W&B derives the rest from the rows
    rows: list = field(default_factory=list)  # a histogram is {"_type": "histogram", "values": ..., "bins": ...}
    axes: dict = field(default_factory=dict)  # metric name or pattern -> its x axis

    @property
    def keys(self):
        return {key for row in self.rows for key in row}

    def series(self, key):
        return [row[key] for row in self.rows if key in row]

    def table(self, key):
        """The last table logged under `key`, as one dict a row."""
        stored = json.loads((self.folder / "files" / self.series(key)[-1]["path"]).read_text())
        return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def read_runs(root="."):
    """Every run under `root`, offline or streamed, oldest first."""
    files = {path.resolve() for path in Path(root).rglob("*.wandb")}
    return [_read(path) for path in sorted(files, key=lambda path: path.parent.name)]


def read_run(root="."):
    runs = read_runs(root)
    assert len(runs) == 1, f"expected one W&B run under {root}, found {len(runs)}"
    return runs[0]


def _read(path):
    run = Run(path.parent)
    for record in _records(path.read_bytes()):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            start = record.run
            run.id, run.name, run.group, run.project = start.run_id, start.display_name, start.run_group, start.project
            _merge(run.config, start.config.update)
        elif kind == "config":
            _merge(run.config, record.config.update)
        elif kind == "summary":
            _merge(run.summary, record.summary.update)
        elif kind == "history":
            run.rows.append(_merge({}, record.history.item))
        elif kind == "metric":
            run.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
    return run


def _merge(target, items):
    for item in items:
        *parents, leaf = item.nested_key or [item.key]
        inner = target
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[leaf] = json.loads(item.value_json)
    return target


def _records(data):
    pieces = []
    for start in range(0, len(data), BLOCK):
        block = data[start : start + BLOCK]
        offset = FILE_HEADER if start == 0 else 0
        while len(block) - offset >= CHUNK_HEADER.size:
            length, kind = CHUNK_HEADER.unpack_from(block, offset)
            offset += CHUNK_HEADER.size + length
            pieces.append(block[offset - length : offset])
            if kind in ENDS_A_RECORD:
                yield Record.FromString(b"".join(pieces))
                pieces = []
