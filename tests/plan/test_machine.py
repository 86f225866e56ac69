import pytest
import yaml

from shardwise.assets import asset_folder
from shardwise.config import Config, compose
from shardwise.config.schema.hardware import Hardware
from shardwise.errors import UserError
from shardwise.plan import machine
from shardwise.plan.resolve import resolve
from shardwise.plan.target import with_target

A100 = "NVIDIA A100-SXM4-80GB, 81920, 8.0, GPU-{}\n"


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    """A CUDA build of torch, and an nvidia-smi that prints the given table."""

    def install(table):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\nprintf '{table}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(machine, "torch_backend", lambda: "cuda")
        machine._installed_gpus.cache_clear()

    yield install
    machine._installed_gpus.cache_clear()


@pytest.mark.parametrize(
    ("name", "sheet"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100_80gb"),
        ("a100", "a100_40gb"),
        ("a100_80g", "a100_80gb"),
        ("a100-80", "a100_80gb"),
        ("nvidia_h100_80gb_hbm3", "h100_80gb"),
        ("h100", "h100_80gb"),
        ("NVIDIA H100 PCIe", "h100_pcie"),
        ("Tesla V100-SXM2-32GB", "v100_32gb"),
        ("rtx4090", "rtx_4090"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA L40", None),
        ("a100_3g.40gb", None),
    ],
)
def test_names_and_gres_types_find_their_sheet(name, sheet):
    assert getattr(machine.sheet_for(name), "name", None) == sheet


def test_every_sheet_is_found_by_its_name_and_sets_every_key():
    assert len(machine.sheets()) == 16
    assert all(machine.sheet_for(name) is sheet for name, sheet in machine.sheets().items())
    for path in (asset_folder("conf") / "hardware").glob("*.yaml"):
        assert yaml.safe_load(path.read_text()).keys() == Hardware.model_fields.keys() - {"must_fit"}, path


@pytest.mark.parametrize(("visible", "count"), [("2,0", 2), ("", 0), ("-1", 0), ("0,7,1", 1), ("GPU-b", 1)])
def test_only_visible_gpus_count(install_gpus, monkeypatch, visible, count):
    install_gpus("".join(map(A100.format, "abc")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert len(machine.gpus()) == count


def test_auto_plans_for_the_gpus_that_are_here(install_gpus):
    install_gpus("".join(map(A100.format, "abc")))
    config = resolve(compose(), None).config
    assert (config.hardware.name, config.cluster.devices, config.compute.precision) == ("a100_80gb", 3, "bf16")
    assert config.hardware.host_gib == pytest.approx(machine.host_gib(), abs=0.1)


def test_a_cpu_build_of_torch_has_no_gpus(install_gpus, monkeypatch):
    install_gpus(A100.format("a"))
    monkeypatch.setattr(machine, "torch_backend", lambda: None)
    config = resolve(compose(None, ["data.max_length=64"]), None).config
    assert (config.hardware.name, config.cluster.devices, config.compute.precision) == ("cpu", 1, "fp32")


def test_a_gpu_without_a_sheet_is_planned_by_its_memory(install_gpus):
    install_gpus("Tesla T4, 15360, 7.5, GPU-a\n")
    config = resolve(compose(), None).config
    assert (config.hardware.name, config.compute.precision) == ("tesla_t4", "fp32")
    assert 14 < config.hardware.memory_gib < 15
    with pytest.raises(UserError, match="has no bf16"):
        resolve(compose(None, ["compute.precision=bf16"]), None)


def test_a_sheet_of_ones_own_is_one_file(tmp_path):
    sheet = tmp_path / "a6000.yaml"
    sheet.write_text("memory_gib: 47.5\npeak_tflops: 155\ndevices_per_node: 4\n")
    resolved = resolve(compose(None, [f"hardware={sheet}", "model=llama3_3b", "cluster=slurm"]), None)
    assert "4 x a6000" in resolved.summary
    assert resolved.prediction["memory_gib"]["total"] <= 47.5

    sheet.write_text("peak_tflops: 155\n")
    with pytest.raises(UserError, match="memory_gib"):
        resolve(compose(None, [f"hardware={sheet}"]), None)


@pytest.mark.parametrize(
    "settings",
    [
        "hardware=a100_80gb hardware.link_gb_s=null",
        "hardware.name=a100_80gb hardware.link_gb_s=null",
        "cluster.hardware=a100_80gb hardware.link_gb_s=null",
        "hardware.link_gb_s=null",
        "hardware=nulled.yaml",
        "hardware=left_out.yaml",
        "hardware=partial.yaml",
        "cluster.hardware=nulled.yaml",
    ],
)
def test_a_sheet_without_its_link_is_planned_on_pcie_every_time(install_gpus, tmp_path, monkeypatch, settings):
    install_gpus(A100.format("a"))
    monkeypatch.chdir(tmp_path)
    shipped = (asset_folder("conf") / "hardware/a100_80gb.yaml").read_text()
    (tmp_path / "nulled.yaml").write_text(shipped.replace("link_gb_s: 300", "link_gb_s: null"))
    (tmp_path / "left_out.yaml").write_text(shipped.replace("link_gb_s: 300", ""))
    (tmp_path / "partial.yaml").write_text("name: a100_80gb\nlink_gb_s: null")
    asked = compose(None, settings.split())
    config = with_target(asked)
    assert (config.hardware.name, config.hardware.link_gb_s, config.hardware.peak_tflops) == ("a100_80gb", None, 312)

    (tmp_path / "config.yaml").write_text(config.to_yaml())
    submitted = Config.model_validate(asked.model_dump(mode="json", exclude_unset=True))
    assert with_target(config) == with_target(compose("config.yaml")) == with_target(submitted) == config


@pytest.mark.parametrize("settings", ["hardware=auto", "hardware.name=a100_80gb hardware.memory_gib=70"])
def test_what_is_not_written_comes_from_the_sheet(install_gpus, settings):
    install_gpus(A100.format("a"))
    assert with_target(compose(None, settings.split())).hardware.link_gb_s == 300


def test_choosing_a_sheet_leaves_nothing_of_a_runs_earlier_one(tmp_path):
    saved = tmp_path / "earlier.yaml"
    saved.write_text(resolve(compose(None, ["hardware=h100_80gb"]), None).config.to_yaml())
    assert compose(str(saved), ["hardware=cpu"]).hardware == Hardware(name="cpu")
    assert compose(str(saved), ["hardware=l40s"]).hardware == machine.sheets()["l40s"]
