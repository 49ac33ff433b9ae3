"""Reads the job, trainer and layout that a row of a layouts file describes. No measured column is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, get_args

from hpsearch.config.catalog import choose_precision, find_device, find_profile
from hpsearch.config.files import options
from hpsearch.config.row_layout import layout_of
from hpsearch.config.row_model import model_of
from hpsearch.config.spreadsheet import Row
from hpsearch.core.errors import InputError
from hpsearch.core.hardware import Device, Hardware
from hpsearch.core.job import Job
from hpsearch.core.layout import Layout
from hpsearch.core.limits import MOST_GPUS
from hpsearch.core.numerics import Balance, Fp8Recipe, Numerics, Routing, Width
from hpsearch.core.profile import Profile
from hpsearch.core.units import Precision

T = TypeVar("T")

REQUIRED_COLUMNS = ("gpu", "gpus_per_node", "num_nodes", "seq_length", "global_batch_size", "mbs")
LAYOUT_COLUMNS = ("tp", "pp", "zero_stage", "act_ckpt")  # optional, but seldom left out on purpose
_PRECISIONS: dict[str, Precision] = {name: name for name in get_args(Precision)}
_PRECISIONS |= {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_BALANCES: dict[str, Balance] = {name: name for name in get_args(Balance)}
_BALANCES |= {"forced_balance": "forced", "capacity_drop": "balanced"}
_WIDTHS: dict[str, Width] = {name: name for name in get_args(Width)}
_RECIPES: dict[str, Fp8Recipe] = {name: name for name in get_args(Fp8Recipe)}
_HAS_ADAPTERS = {"pretrain": False, "sft": False, "lora": True}


@dataclass(frozen=True)
class Case:
    job: Job
    profile: Profile
    layout: Layout
    caveat: str = ""


def read_case(row: Row, folder: Path = Path()) -> Case:
    """Raises InputError, naming the cell, if the row is not a valid run. `folder` is where the CSV lies."""
    refuse_stray_cells(row)
    profile, device = find_profile(row.text("framework"), row.text("version")), device_of(row)
    hardware = Hardware(device, row.required("num_nodes", MOST_GPUS), row.required("gpus_per_node", MOST_GPUS))
    if (gpus := row.whole("num_gpus", most=MOST_GPUS)) and gpus < hardware.world_size:  # the job uses part of a node
        hardware = replace(hardware, gpus_per_node=gpus) if hardware.num_nodes == 1 else hardware
    (model, caveat), flash = model_of(row, folder, row.required("seq_length")), row.flag("flash_attention")
    profile = replace(profile, usual=profile.usual | profile.usual_with_experts) if model.num_experts else profile
    asked = _choice(row, profile, "precision", _PRECISIONS)
    asked = asked if row.text("precision") or asked in device.peak_tflops else None
    drops = (row.text("routing") or "").lower() == "capacity_drop"
    job = Job(
        model=model,
        hardware=hardware,
        global_batch_size=row.required("global_batch_size"),
        precision=choose_precision(asked, device, profile, "precision"),
        flash_attention=device.flash_attention if flash is None else flash,
        numerics=Numerics(
            fp8_recipe=_choice(row, profile, "fp8_recipe", _RECIPES),
            gradient_precision=_choice(row, profile, "gradient_precision", _WIDTHS),
            optimizer_precision=_choice(row, profile, "optimizer_precision", _WIDTHS),
            precision_aware_optimizer=bool(row.flag("precision_aware_optimizer")),
            expert_capacity=row.positive("expert_capacity") or (1 if drops else None),
        ),
        routing=Routing(_choice(row, profile, "routing", _BALANCES) or "natural", row.positive("routing_imbalance")),
        adapters_only=bool(_choice(row, profile, "task", _HAS_ADAPTERS)),
    )
    return Case(job, profile, layout_of(row, job, profile), caveat)


def refuse_stray_cells(row: Row) -> None:
    if any(cell.strip() for cell in row.cells[max(row.columns.values()) + 1 :]):
        raise InputError("the row has more cells than the header")


def device_of(row: Row) -> Device:
    name, memory_gb = row.text("gpu"), row.positive("gpu_memory_gb")
    if name is None:
        raise InputError("gpu is empty")
    device = find_device(name, memory_gb)
    if device is None:
        raise InputError(
            f"gpu={name} is not known: add it to conf/hardware/, which has {', '.join(options('hardware'))}"
        )
    network = row.positive("inter_node_gbps_per_node") or device.network_gbps_per_node
    return replace(device, memory_gb=memory_gb or device.memory_gb, network_gbps_per_node=network)


def _choice(row: Row, profile: Profile, column: str, allowed: Mapping[str, T]) -> T | None:
    text = row.text(column) or str(profile.usual.get(column, ""))
    if text and text.lower() not in allowed:
        raise InputError(f"{column}={text} is not allowed: it must be one of {', '.join(allowed)}")
    return allowed.get(text.lower())
