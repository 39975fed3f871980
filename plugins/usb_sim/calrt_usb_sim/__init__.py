"""`usb_sim`: the simulated NPU as a USB stick."""

from calrt_async.backend import AsyncNpuBackend
from calrt_usb_sim.link import MODES, UsbLink, UsbSettings


class UsbBackend(AsyncNpuBackend):
    name = "usb_sim"
    device_type = "usb"
    settings_class = UsbSettings
    link_class = UsbLink

    def describe(self, settings: UsbSettings) -> str:
        return f"Simulated NPU on {MODES[settings.mode].label}"


backend = UsbBackend()
