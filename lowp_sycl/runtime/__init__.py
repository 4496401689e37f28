"""Devices and the probe, the module cache, and the one function that submits a kernel."""
