"""`hfpad prepare`: a file to a prepared dataset on disk."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import re
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from hfpad.cli.console import say
from hfpad.cli.job import Job
from hfpad.data.ray_cluster import connected
from hfpad.errors import HfpadError, cite
from hfpad.ledger import Ledger
from hfpad.packing.counts import Packing
from hfpad.packing.datasets import pack
from hfpad.storage import drafted

_ARROW_INFO, _PARQUET_INFO = "dataset_info.json", "dataset_infos.json"  # for `load_from_disk`; for `load_dataset`
_WRITTEN = {  # By its info file, the other files of a result.
    _ARROW_INFO: re.compile(r"state\.json|data-\d{5}-of-\d{5}\.arrow"),
    _PARQUET_INFO: re.compile(r"train-\d{5}-of-\d{5}\.parquet"),
}
_BLOCK_BYTES = 32_000_000
_LEAST_BLOCKS = 8


def check_out(out: Path, overwrite: bool) -> None:
    """Refuse a folder before any work is done. Only an earlier result of `prepare` is ever replaced."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    infos = (name for name in _WRITTEN if (out / name).is_file() and b"hfpad record: " in (out / name).read_bytes())
    if (info := next(infos, None)) is None:
        raise HfpadError(f"{out} exists, and is no prepared dataset, so it is not replaced. Choose another --out.")
    others = [path for path in out.iterdir() if path.name != info]
    if foreign := sorted(path.name for path in others if not (path.is_file() and _WRITTEN[info].fullmatch(path.name))):
        raise HfpadError(
            f"{out} also holds {cite(foreign)}, which hfpad did not write, so it is not replaced. "
            "Move them away, or choose another --out."
        )
    if not overwrite:
        raise HfpadError(f"{out} exists. To replace it, pass --overwrite.")


def check_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise HfpadError("--ray needs Ray. Install hfpad[ray].")


def run_prepare(job: Job, out: Path, *, overwrite: bool, num_proc: int | None, ray_address: str | None) -> None:
    config: Any = job.config
    task = job.task.settled([job.dataset])
    if (names := getattr(task, "label_names", None)) != getattr(job.task, "label_names", None):
        say(
            f"the label ids follow these rows alone: {cite(names)}. For the same ids in another file or split, "
            "give the task label_names, as hfpad inspect --save-config does"
        )
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.nullcontext() if ray_address is None else connected(ray_address, **quiet):
        source = job.dataset if ray_address is None else _to_ray(job)
        task = job.task if ray_address is None else task.for_split(job.dataset)
        rows = job.tok.prepare(
            source, task, num_proc=num_proc, on_invalid=config.on_invalid, keep_columns=config.keep_columns
        )
        if config.packing:
            rows = pack(rows, **config.packing.to_dict())
        try:
            with drafted(out.resolve(), overwrite=overwrite) as draft:
                if ray_address is None:
                    rows.save_to_disk(str(draft))
                else:
                    _write_shards(rows, draft)
                check_out(out, overwrite)  # It may have appeared since.
        except OSError as error:
            raise HfpadError(f"Cannot write {out}: {error}. It is as it was before.") from error
    typer.echo(Ledger.of(rows))
    if config.packing:
        typer.echo(Packing.of(rows))


def _to_ray(job: Job) -> Any:
    """The rows, which were read here as without Ray, in blocks for the workers."""
    import ray

    dataset = job.dataset
    blocks = max(dataset.data.nbytes // _BLOCK_BYTES, _LEAST_BLOCKS)
    tables = dataset.with_format("arrow").iter(-(-len(dataset) // blocks))
    return ray.data.from_arrow_refs([ray.put(table) for table in tables])


def _write_shards(rows: Any, folder: Path) -> None:
    """From the driver, a block at a time, so that workers need no shared disk."""
    import ray

    blocks = rows.to_arrow_refs()
    for number, block in enumerate(blocks):
        table: pa.Table = ray.get(block)
        pq.write_table(table, folder / f"train-{number:05}-of-{len(blocks):05}.parquet", row_group_size=10_000)
    info = {
        "description": rows.info.description,
        "features": datasets.Features.from_arrow_schema(table.schema).to_dict(),
    }
    (folder / _PARQUET_INFO).write_text(json.dumps({"default": info}), encoding="utf-8")
