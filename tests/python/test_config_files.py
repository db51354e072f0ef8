"""Config files as people save them train a model."""

import warnings
from pathlib import Path

import pytest
import torch

import overspill
from overspill.config import load_config
from overspill.utils import safe_get_full_fp32_param

SHARED = Path(__file__).parents[3] / "shared"
PUBLIC_FILES = sorted(p for p in SHARED.glob("configs/*") if p.suffix != ".txt")

# Each is named for its faults, and has the warnings that they call for.
LOOK_ALIKES = {
    "auto_everywhere.json": (
        """{"bf16": {"enabled": "auto"}, "train_batch_size": "AUTO", "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto",
            "warmup_num_steps": "auto", "total_num_steps": "auto"}},
        "zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto"}}""",
        [],
    ),
    "typed_by_hand.json": (
        """\ufeff{ // for the small machine\r
        "_comment": "小さいマシン用", # and again\r
        "gradient_accumulation_steps": "2", "train_micro_batch_size_per_gpu": 4.0,\r
        "fp16": {"enabled": "true", "min_loss_scale": 0,},\r
        "optimizer": {"type": "FusedAdam", "params": {"lr": "1e-2",},},\r
        "zero_optimization": {"sub_group_size": 0, "stage3_max_reuse_distance": -1,\r
            "stage3_prefetch_bucket_size": 3686.4, "stage3_max_live_parameters": 1e14},}""",
        [],
    ),
    "old_and_misplaced.json": (
        """{"bfloat16": {"enabled": true}, "zero_optimization": {"stage": 2, "cpu_offload": true,
        "offload_param": {"device": "nvme", "nvme_path": "/no/such/drive"},
        "stage3_gather_fp16_weights_on_model_save": true, "overlap_com": true,
        "aio": {"thread_count": 1}}}""",
        ["nearest is zero_optimization.overlap_comm", "nearest is aio"],
    ),
    "accelerate.yaml": (
        "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nmixed_precision: 'no'\n"
        "deepspeed_config:\n  zero_stage: 3\n  offload_param_device: nvme\nnum_processes: 8\n",
        [],
    ),
    "neox.yml": (
        """# a small model
        {"pipe-parallel-size": 0, "hidden-size": 64, "train-iters": 10, "gradient_clipping": 1.0,
         "optimizer": {"type": "Adam", "params": {"lr": 0.01, "max_grad_norm": 1.0}},
         "fp16": {"fp16": true, "enabled": true},}""",
        [],
    ),
}


def assert_trains(file: Path, scratch: Path) -> None:
    config = load_config(file, overrides={"overspill": {"paths": [scratch]}})
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))
    optimizer = None if config.optimizer else torch.optim.AdamW(model.parameters(), lr=1e-2)
    # Only a trainer could fill in the length of the run.
    engine, *_ = overspill.initialize(
        model=model, optimizer=optimizer, config=config, total_steps=10
    )
    # A long warm-up begins with steps that only the masters can show.
    before = list(map(safe_get_full_fp32_param, model[1].parameters()))
    tokens = torch.arange(16)
    # DeepSpeed's warm-ups give the first two updates a rate of 0.
    updates = 3 if config.schedule else 2
    for _ in range(updates * engine.gradient_accumulation_steps()):
        engine.backward(torch.nn.functional.cross_entropy(engine(tokens).float(), tokens))
        engine.step()
    assert (engine.global_steps, engine.skipped_steps) == (updates, 0)
    for old, new in zip(before, map(safe_get_full_fp32_param, model[1].parameters()), strict=True):
        assert torch.isfinite(new).all()
        assert not torch.equal(old, new)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_each_kind_of_fault_trains(name: str, tmp_path: Path) -> None:
    text, expected = LOOK_ALIKES[name]
    file = tmp_path / name
    file.write_bytes(text.encode())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains(file, tmp_path)
    messages = [str(each.message) for each in caught if name in str(each.message)]
    for part, message in zip(expected, messages, strict=True):
        assert part in message


@pytest.mark.skipif(not PUBLIC_FILES, reason="../shared/configs is not there")
@pytest.mark.filterwarnings("ignore:.*not a known key")
@pytest.mark.parametrize("file", PUBLIC_FILES, ids=lambda file: file.name)
def test_each_public_file_trains(file: Path, tmp_path: Path) -> None:
    assert_trains(file, tmp_path)


def test_a_block_indented_halfway_is_named_by_its_line(tmp_path: Path) -> None:
    file = tmp_path / "ds.yaml"
    file.write_text(
        "zero_optimization:\n  offload_param:\n      device: cpu\n"
        "    offload_optimizer:\n      device: cpu\n"
    )
    with pytest.raises(overspill.ConfigError, match=r"ds\.yaml, line 4: .* wrongly indented"):
        overspill.initialize(model=torch.nn.Linear(1, 1), config=file)


def test_a_dtype_given_to_zero_init_is_not_reached_through_the_configs(tmp_path: Path) -> None:
    model = torch.nn.Linear(8, 8)
    expected = model.weight.detach().half()
    config = {"bf16": {"enabled": True}, "overspill": {"paths": [tmp_path]}}
    overspill.zero.Init(model, config=config, dtype=torch.float16)
    assert torch.equal(model.weight, expected)
