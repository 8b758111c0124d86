# What `device = "auto"` means on the compute nodes. A login node has no GPU to ask.
device: cuda
