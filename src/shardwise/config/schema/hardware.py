"""The device to plan for. A sheet in `conf/hardware/`, or the user's own, is a file of these keys."""

from typing import Annotated

from pydantic import AfterValidator, Field

from shardwise.config.schema.types import MOST_DEVICES_PER_NODE, Section


def _plausible(figure: float) -> float:
    if figure and not 1e-9 <= figure <= 1e12:  # the planner's products and quotients stay finite
        raise ValueError("expected a number from 1e-9 to 1e12")
    return figure


Figure = Annotated[float, Field(gt=0), AfterValidator(_plausible)]
FigureOrZero = Annotated[float, Field(ge=0), AfterValidator(_plausible)]


class Hardware(Section):
    name: str = Field("auto", description="`auto`, `cpu`, a shipped sheet, or your own sheet's YAML file.")
    memory_gib: Figure | None = Field(None, description="Memory of one device, as torch reports it.")
    peak_tflops: Figure | None = Field(None, description="Dense 16-bit peak; MFU is a share of this.")
    matmul_tflops: Figure | None = Field(None, description="The best measured 16-bit matrix product.")
    fp32_tflops: Figure | None = Field(None, description="Peak in fp32.")
    bf16: bool | None = Field(None, description="Whether the device computes in bf16.")
    memory_gb_s: Figure | None = Field(None, description="Bandwidth of the device's memory.")
    link_gb_s: FigureOrZero | None = Field(None, description="NVLink or xGMI, one way. With `null` or 0, PCIe is used.")
    pcie_gb_s: Figure | None = Field(None, description="Between a device and its host, one way.")
    network_gb_s: Figure | None = Field(None, description="Between nodes, one way, for a whole node.")
    nvme_gb_s: Figure | None = Field(None, description="A node's disk under `offload.path`.")
    host_gib: Figure | None = Field(None, description="RAM of one node.")
    devices_per_node: int | None = Field(
        None, ge=1, le=MOST_DEVICES_PER_NODE, description="What `cluster.devices=auto` means elsewhere."
    )
    must_fit: bool = Field(True, description="Refuse a run that is predicted not to fit; `false` starts it anyway.")

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"
