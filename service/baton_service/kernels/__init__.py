"""The few operations that every family's transformer is made of, in two sets with the same signatures.

`plain` defines them in PyTorch, and is what torch.compile fuses on a CPU. `fused` is their Triton form for a GPU,
where it needs no tracing: a CUDA graph replays the launches.
"""
