# GPU schedules on any device, which tests them where there is no GPU.
version: 1
extends: default
device_class: gpu
