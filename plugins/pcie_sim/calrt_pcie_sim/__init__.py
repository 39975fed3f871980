"""`pcie_sim`: the simulated NPU as a PCIe card."""

from calrt_async.backend import AsyncNpuBackend
from calrt_pcie_sim.link import PcieLink, PcieSettings


class PcieBackend(AsyncNpuBackend):
    name = "pcie_sim"
    device_type = "pcie"
    settings_class = PcieSettings
    link_class = PcieLink

    def describe(self, settings: PcieSettings) -> str:
        return f"Simulated NPU on PCIe Gen {settings.generation} x{settings.lanes}"


backend = PcieBackend()
